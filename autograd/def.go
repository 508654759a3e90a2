package autograd

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// Def is where an op's Define describes one kind of call. Operands are numbered
// in parameter order, with lists spread out. The kernel and the formulas are
// cached, so they may keep what they read from the Def, but not the Def itself.
type Def struct {
	// Rule is the sharding rule. Left empty, it makes the op gather its inputs.
	Rule dist.Rule
	// Mesh is nil if every operand is dense.
	Mesh *dist.Mesh

	op      *Op
	call    *bridge.Call
	outputs []*dist.Spec
	revise  func(p *dist.Plan)
	price   func(in, out []*dist.Spec) (bytes int, direct bool)
	// arriving has the operands' real layouts, which for a stored parameter are not those that In shows.
	arriving      []*dist.Spec
	adaptations   []func(d *Def)
	layoutsHidden bool
	wideAddends   bool
	ragged        bool
	*plan
}

// Operands returns the number of operands.
func (d *Def) Operands() int { return len(d.call.Operands) }

// In returns an operand's metadata. A scalar looks like a dense 0-d tensor, and None is nil.
func (d *Def) In(i int) *dist.Spec {
	switch spec := d.call.Operands[i].Spec; {
	case spec == nil && d.IsScalar(i):
		return dist.DenseSpec(d.dtypes[i], tensor.Shape{})
	case spec != nil && d.layoutsHidden:
		return spec.On(nil, nil)
	default:
		return spec
	}
}

// Label names an operand for an error message.
func (d *Def) Label(i int) string { return d.call.Operands[i].Label() }

// IsScalar reports whether an operand is a bool or a number in place of a tensor.
func (d *Def) IsScalar(i int) bool { return d.call.Operands[i].Scalar.DType() != 0 }

// IsFiniteScalar reports whether an operand is a scalar that is finite in its
// dtype, and with nonZero set, safe to divide by as well.
func (d *Def) IsFiniteScalar(i int, nonZero bool) bool {
	if !d.IsScalar(i) {
		return false
	}
	size, limit := magnitudeOf(d.call.Operands[i].Scalar), withinFloat64
	switch d.dtypes[i] {
	case tensor.Float16:
		limit = withinFloat16
	case tensor.BFloat16, tensor.Float32:
		limit = withinFloat32
	}
	return size <= limit && (size != zero || !nonZero)
}

// magnitude is all that a plan may depend on about a scalar operand, besides its dtype.
type magnitude byte

const (
	zero magnitude = iota
	withinFloat16
	withinFloat32
	withinFloat64
	nonFinite
)

func magnitudeOf(v tensor.Scalar) magnitude {
	switch size := math.Abs(v.Float()); {
	case size == 0:
		return zero
	case size >= 0x1p-14 && size <= 0x1p14:
		return withinFloat16
	case size >= 0x1p-126 && size <= 0x1p126:
		return withinFloat32
	case size >= 0x1p-1022 && size <= math.MaxFloat64:
		return withinFloat64
	default:
		return nonFinite
	}
}

// Attr returns the attribute with the given name, which has its parameter's type.
func (d *Def) Attr(name string) bridge.Arg {
	signature := d.op.Signature()
	return d.call.Args[signature.Find(name)]
}

// Bool returns a bool attribute.
func (d *Def) Bool(name string) bool { return d.Attr(name).Scalar.Bits() != 0 }

// Int returns an integer attribute.
func (d *Def) Int(name string) int { return d.Attr(name).Scalar.Int() }

// Float returns a number attribute.
func (d *Def) Float(name string) float64 { return d.Attr(name).Scalar.Float() }

// Choice returns a string attribute, which must be one of the options.
func (d *Def) Choice(name string, options ...string) string {
	choice := d.Attr(name).Object.(string)
	if !slices.Contains(options, choice) {
		fault.Raise(fault.Value, "%s must be one of %q, got %v", name, options, d.Attr(name))
	}
	return choice
}

// DType returns a dtype attribute, or fallback if it is None.
func (d *Def) DType(name string, fallback tensor.DType) tensor.DType {
	if dtype, ok := d.Attr(name).Object.(tensor.DType); ok {
		return dtype
	}
	return fallback
}

// Shape returns an attribute that must be a legal shape.
func (d *Def) Shape(name string) tensor.Shape {
	shape := tensor.Shape(d.Attr(name).Ints())
	shape.Check(name)
	return shape
}

// Axes returns an attribute as distinct, non-negative axes of a tensor with ndim dimensions. None means all.
func (d *Def) Axes(name string, ndim int) []int {
	attr := d.Attr(name)
	if attr.IsNone() {
		return Sequence(ndim)
	}
	axes := attr.Ints()
	for i, axis := range axes {
		if axis < -ndim || axis >= ndim {
			fault.Raise(fault.Index, "%s %d is out of range for %d dimensions", name, axis, ndim)
		}
		axes[i] = (axis + ndim) % ndim
		if slices.Contains(axes[:i], axes[i]) {
			fault.Raise(fault.Value, "%s must name each axis once, got %v", name, attr)
		}
	}
	return axes
}

// Axis is Axes for an attribute that is one integer.
func (d *Def) Axis(name string, ndim int) int { return d.Axes(name, ndim)[0] }

// Sequence returns 0 to n-1.
func Sequence(n int) []int {
	all := make([]int, n)
	for i := range all {
		all[i] = i
	}
	return all
}

// Promote returns the dtype that the listed operands combine to. A scalar never
// widens a tensor of its own kind or a higher one.
func (d *Def) Promote(operands ...int) tensor.DType {
	var fromTensors, fromScalars tensor.DType
	last := 0
	for _, i := range operands {
		switch in := d.In(i); {
		case in == nil:
		case d.IsScalar(i):
			fromScalars = max(fromScalars, d.call.Operands[i].Scalar.DefaultDType())
		case fromTensors == 0:
			fromTensors, last = in.DType, i
		default:
			promoted, ok := tensor.Promote(fromTensors, in.DType)
			if !ok {
				fault.Raise(fault.Type, "no dtype holds both %s (%v) and %s (%v); cast one with astype",
					d.Label(last), fromTensors, d.Label(i), in.DType)
			}
			fromTensors, last = promoted, i
		}
	}
	return PromoteScalars(fromTensors, fromScalars)
}

// PromoteScalars combines the dtype of the tensors with the default one of the scalars,
// which wins only with a higher kind.
func PromoteScalars(fromTensors, fromScalars tensor.DType) tensor.DType {
	if kindOf(fromScalars) > kindOf(fromTensors) {
		return fromScalars
	}
	return fromTensors
}

// kindOf orders no dtype, bools, integers and floats.
func kindOf(dtype tensor.DType) int {
	switch {
	case dtype.IsFloat():
		return 3
	case dtype.IsInteger():
		return 2
	default:
		return int(dtype)
	}
}

// ComputeIn says that the kernel treats the listed operands as the given
// dtype. Scalars arrive in it, and a pending sum of another dtype is reduced first.
func (d *Def) ComputeIn(dtype tensor.DType, operands ...int) {
	for _, i := range operands {
		d.dtypes[i] = dtype
	}
}

// Out adds a result.
func (d *Def) Out(dtype tensor.DType, shape tensor.Shape) {
	shape.Check("the result")
	d.outputs = append(d.outputs, dist.DenseSpec(dtype, shape))
}

// Labels adds signatures from a label for each axis of each operand and result; see [dist.Rule.AddLabels].
func (d *Def) Labels(in [][]int, out ...[]int) {
	if d.Mesh != nil || d.layoutsHidden {
		d.Rule.AddLabels(in, out)
	}
}

// Linear says that pending sums in all the listed operands may stay pending. Call it after Out.
func (d *Def) Linear(operands ...int) {
	d.Rule.AddLinear(d.Operands(), len(d.outputs), operands...)
}

// Kernel sets the function that computes one rank's results. If Out was never
// called, the inputs are replicated and the kernel appends results of any shape.
func (d *Def) Kernel(kernel dist.Kernel) {
	d.work.Kernel, d.work.Form, d.work.Deferrable = kernel, nil, false
}

// DeferrableKernel is Kernel for one that cannot raise, and makes its result only
// with MapOut, Compute, Convert, Cast, Reduce and views. On large operands it queues its work.
func (d *Def) DeferrableKernel(kernel dist.Kernel) {
	d.Kernel(kernel)
	d.work.Deferrable = true
}

// Work overrides the estimate of the op's cost, which is the number of elements that it touches.
func (d *Def) Work(elements int) { d.work.Elements = elements }

// Serial keeps the kernel on the calling goroutine, one rank after another.
func (d *Def) Serial() { d.work.Serial = true }

// NoRule marks the collectives of this call as caused by the lack of a sharding rule.
func (d *Def) NoRule() { d.noRule = true }

// Move makes the op return its first operand with another layout, in place of a kernel.
func (d *Def) Move(to *dist.Spec) { d.move = to }

// Expand makes the op run other ops in place of a kernel. Their rules and gradients then serve it.
func (d *Def) Expand(steps func(c *Call) *Tensor) {
	d.expand = func(c *Call) []*Tensor { return []*Tensor{steps(c)} }
}

// ExpandAll is Expand for an op with several results.
func (d *Def) ExpandAll(steps func(c *Call) []*Tensor) { d.expand = steps }

// Grad sets the formula for one operand's gradient, and says what it reads.
// Backward fits the result to the operand's shape, dtype and layout.
func (d *Def) Grad(operand int, uses Uses, formula func(c *Call) *Tensor) {
	d.gradient.each[operand] = operandFormula{uses, formula}
}

// GradAll sets one formula that returns a gradient, or nil, for each operand.
func (d *Def) GradAll(uses Uses, formula func(c *Call) []*Tensor) {
	d.gradient.jointUses, d.gradient.joint = uses, formula
}

// UserGrad is GradAll for a formula that users wrote, whose results are checked and converted.
func (d *Def) UserGrad(uses Uses, formula func(c *Call) []*Tensor) {
	d.GradAll(uses, formula)
	d.gradient.fromUser = true
}

// Constant says that the results do not depend smoothly on the listed operands,
// or with none listed, on any. Other operands without a formula make backward raise.
func (d *Def) Constant(operands ...int) {
	if len(operands) == 0 {
		operands = Sequence(d.Operands())
	}
	for _, i := range operands {
		d.constant[i] = true
	}
}
