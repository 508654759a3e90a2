package autograd

import (
	"encoding/binary"
	"slices"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/launch"
	"github.com/meshcast/meshcast/tensor"
)

// plan is all that Apply needs for one kind of call.
type plan struct {
	*dist.Plan
	// A call expands into other ops, only moves its operand, or else does work.
	expand func(c *Call) []*Tensor
	move   *dist.Spec
	work   launch.Work

	dtypes          []tensor.DType
	constant        []bool
	gradient        gradient
	signatures      []dist.Signature
	noRule, onePass bool
	flops           float64
	// handsOn says that the results are the operands after the first.
	handsOn bool
}

var plans dist.Cache[plan]

// Holds tells the cache what the plan keeps alive.
func (p *plan) Holds() (specs []*dist.Spec, bytes int) {
	const signatureBytes, placementBytes = 48, 16
	specs = []*dist.Spec{p.move}
	if p.Plan != nil {
		specs = slices.Concat(specs, p.In, p.Out)
	}
	for _, s := range p.signatures {
		bytes += signatureBytes + placementBytes*(len(s.In)+len(s.Out))
	}
	return specs, bytes
}

func (f *frame) plan(op *Op, mesh *dist.Mesh) *plan {
	extra := f.call.Key
	for i := range f.call.Operands {
		switch o := &f.call.Operands[i]; {
		case o.Spec == nil:
			extra = append(binary.AppendUvarint(extra, uint64(i)), byte(o.Scalar.DType()), byte(magnitudeOf(o.Scalar)))
		case mesh != nil && f.states[i].pinned != unpinned:
			extra = append(binary.AppendUvarint(extra, uint64(i)), 'p', byte(f.states[i].pinned))
		}
		f.specs = append(f.specs, f.call.Operands[i].Spec)
	}
	f.attributeBytes, f.call.Key = len(f.call.Key), extra
	key := dist.Key{Owner: op.identity(), Specs: f.specs, Extra: extra}
	p := plans.Get(&key)
	if p == nil {
		p = f.define(op, mesh, extra[:f.attributeBytes])
		plans.Put(&key, p)
	}
	return p
}

func (f *frame) define(op *Op, mesh *dist.Mesh, attributes []byte) *plan {
	signature := op.Signature()
	f.call.Validate(&signature)
	n := len(f.specs)
	d := &Def{op: op, call: &f.call, arriving: f.specs, wideAddends: op.hidesLayouts}
	d.plan = &plan{dtypes: make([]tensor.DType, n), constant: make([]bool, n)}
	d.work = launch.Work{Name: op.Name, View: op.View, Elements: -1}
	d.flops = unstated
	d.gradient.each = make([]operandFormula, n)
	problem := &dist.Problem{Mesh: mesh, In: slices.Clone(f.specs), Op: op.Name, Attributes: attributes}
	elements := 0
	for i, o := range f.call.Operands {
		d.dtypes[i] = o.Scalar.DefaultDType()
		if o.Spec != nil {
			d.dtypes[i] = o.Spec.DType
			elements = max(elements, o.Spec.Shape.Size())
		}
		problem.Pinned = append(problem.Pinned, f.states[i].pinned != unpinned)
		if !op.View {
			problem.In[i] = f.states[i].pinned.seen(o.Spec)
			f.call.Operands[i].Spec = problem.In[i]
		}
		d.gradient.labels = append(d.gradient.labels, o.Label())
	}
	d.describe(mesh)
	for _, out := range d.outputs {
		elements = max(elements, out.Shape.Size())
	}
	if d.work.Elements < 0 {
		d.work.Elements, d.onePass = elements, d.work.Kernel != nil && !op.View
	}
	if d.flops == unstated {
		d.flops = d.defaultFLOPs(elements)
	}
	if d.work.Kernel != nil {
		problem.Out, problem.Rule = d.outputs, d.Rule
		problem.Rule.Signatures = slices.DeleteFunc(d.Rule.Signatures, d.castsAddends)
		values.SetPrice(problem, d.price)
		d.Plan = dist.Solve(problem)
		d.StartFrom(f.specs)
		if !d.wideAddends {
			values.RoundAddends(d.Plan)
		}
		if d.ragged {
			values.AllowRagged(d.Plan)
		}
		d.work.Plan, d.signatures = d.Plan, problem.Rule.Signatures
		if mesh != nil && d.revise != nil {
			d.revise(d.Plan)
		}
	} else if d.adaptations == nil {
		d.signatures = d.Rule.Signatures
	}
	return d.plan
}

// castsAddends finds signatures that would round or wrap addends in place of their sum.
func (d *Def) castsAddends(s dist.Signature) bool {
	for i, p := range s.In {
		if in := d.In(i); p.IsPartial() && in != nil && in.DType != d.dtypes[i] {
			return true
		}
	}
	return false
}
