package pipeline

import (
	"errors"
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

// role says how a micro-batch's value is related to the whole batch's.
type role uint8

const (
	// fixed is the same value. Or it is real, and then a micro-batch can be given the whole batch's.
	fixed role = iota
	// byRow is the micro-batch's own rows of it.
	byRow
	// summed is one addend of it.
	summed
	// mixed is no part of it, which matters only if the loss depends on it.
	mixed
)

// fact is what a rehearsal knows of a value.
type fact struct {
	role
	rowAxis
	isAbsent bool
	mixer    *mixer
	// cue is that of the call that made it, or nil.
	cue *cue
	// constant is the real value that an absent one stands for, until it is written.
	constant *autograd.Tensor
}

// mixer is the call that an error blames.
type mixer struct {
	op   string
	site bridge.Site
}

func (m *mixer) String() string {
	if m.site.File == "" {
		return m.op
	}
	return fmt.Sprintf("%s (at %v)", m.op, m.site)
}

// call is one of the rehearsal.
type call struct {
	*script
	op       *autograd.Op
	args     []bridge.Arg
	site     bridge.Site
	operands []*autograd.Tensor
	facts    []fact
	results  []*autograd.Tensor
	isAbsent bool
	// isForeign says that another library will find the gradient, and so would not know of any change to the call.
	isForeign bool
	// numbersRows says that the first index is each row's own number.
	numbersRows bool
}

// imagined returns a call like another, on meta tensors of other shapes.
func (sc *script) imagined(
	s *autograd.Scope, o *autograd.Op, args []bridge.Arg, shapes []tensor.Shape, facts []fact,
) *call {
	unseen(func() {
		args = mapTensors(args, func(i int, t *autograd.Tensor) *autograd.Tensor {
			return s.Wrap(values.Absent(dist.DenseSpec(t.Spec().DType, shapes[i]), nil))
		})
	})
	return &call{script: sc, op: o, args: args, operands: tensorsIn(args), facts: facts}
}

func (c *call) mixer() *mixer { return &mixer{c.op.Name, c.site} }

// withDefaults returns an argument for each parameter.
func withDefaults(o *autograd.Op, args []bridge.Arg) []bridge.Arg {
	all := make([]bridge.Arg, len(o.Params))
	for i, p := range o.Params {
		all[i] = p.Default
		if i < len(args) {
			if _, isUnset := args[i].Object.(bridge.Default); !isUnset {
				all[i] = args[i]
			}
		}
	}
	return all
}

func parameterAt(o *autograd.Op, name string) int {
	return slices.IndexFunc(o.Params, func(p bridge.Param) bool { return p.Name == name })
}

// argument returns None if the op has no such parameter.
func (c *call) argument(name string) bridge.Arg {
	if i := parameterAt(c.op, name); i >= 0 {
		return withDefaults(c.op, c.args)[i]
	}
	return bridge.Arg{}
}

func withArgument(o *autograd.Op, args []bridge.Arg, name string, value any) []bridge.Arg {
	args = withDefaults(o, args)
	args[parameterAt(o, name)] = bridge.Pack(value)
	return args
}

// effects has none for a call that is about to be refused.
func (c *call) effects() (effects autograd.Effects) {
	if c.op.Effects != nil {
		_ = fault.Try(func() { effects = c.op.EffectsOf(withDefaults(c.op, c.args)) })
	}
	return effects
}

func (c *call) writesState() bool {
	for _, a := range c.args {
		if _, keeps := a.Object.(interface{ KeepsState() }); keeps {
			fault.Raise(fault.Value, "%v uses a KVCache, which micro-batches cannot share", c.mixer())
		}
	}
	return c.effects()&autograd.WritesState != 0
}

func (c *call) has(r role) bool {
	return slices.ContainsFunc(c.facts, func(f fact) bool { return f.role == r })
}

func (c *call) is(ops ...*autograd.Op) bool { return slices.Contains(ops, c.op) }

// change is what a micro-batch does in place of a call. Its scope owns the results.
type change func(m *microbatch, s *autograd.Scope, args []bridge.Arg) []*autograd.Tensor

// classify returns a fact for each result, and any change that makes it true.
func (c *call) classify(s *autograd.Scope) (facts []fact, instead change) {
	all := func(f fact) []fact { return slices.Repeat([]fact{f}, len(c.results)) }
	if i := slices.IndexFunc(c.facts, func(f fact) bool { return f.role == mixed }); i >= 0 {
		return all(fact{role: mixed, mixer: c.facts[i].mixer}), nil
	}
	var isSum bool
	switch {
	case !c.has(byRow) && !c.has(summed):
		return all(fact{}), nil
	case moves(c.op):
		return all(fact{role: c.facts[0].role, rowAxis: c.facts[0].rowAxis}), nil
	case c.has(summed):
		instead, isSum = c.asLinear()
	default:
		if axes := c.rowAxes(s, c.args); axes != nil && c.drawsByRow(axes[0]) {
			for _, axis := range axes {
				facts = append(facts, fact{role: byRow, rowAxis: axis})
			}
			return facts, nil
		}
		if !c.isAbsent {
			return all(fact{}), c.asKnown()
		}
		instead, isSum = c.asSum(s)
	}
	if !isSum || instead != nil && c.isForeign {
		return all(fact{role: mixed, mixer: c.mixer()}), nil
	}
	return all(fact{role: summed}), instead
}

// drawsByRow has a micro-batch take its own rows of the call's draws, or reports that those do not lie together.
func (c *call) drawsByRow(rows rowAxis) bool {
	if c.drawn != nil && (!rows.isEven(c.rows) || c.results[0].Spec().Shape[:rows.axis].Size() != 1) {
		return false
	}
	for _, draw := range c.drawn {
		c.isByRow[draw] = true
	}
	return true
}

// asKnown gives a micro-batch the whole batch's results of a real call, such as a count, wherever their shapes agree.
func (c *call) asKnown() change {
	known, o := aliases(c.held, c.results), c.op
	return func(m *microbatch, s *autograd.Scope, args []bridge.Arg) []*autograd.Tensor {
		var results []*autograd.Tensor
		// An index that was found on the whole batch may lie outside the micro-batch.
		if err := fault.Try(func() { results = m.run(s, o, args, nil) }); errors.Is(err, fault.Index) {
			return known
		} else if err != nil {
			panic(err)
		}
		for i, t := range results {
			if i < len(known) && t.Spec().Shape.Equal(known[i].Spec().Shape) {
				results[i] = known[i]
			}
		}
		return results
	}
}

// asLinear reports whether a call with summed operands gives a sum.
// Whatever it adds to those counts by the share of the rows.
func (c *call) asLinear() (instead change, isSum bool) {
	sums, o := 0, c.op
	for _, f := range c.facts {
		if f.role == summed {
			sums++
		}
	}
	isFirst := c.facts[0].role == summed && c.args[0].Object == any(c.operands[0])
	switch {
	case c.has(byRow):
		return nil, false
	case o.View ||
		c.is(ref.Negative, ref.Positive, ref.Clone, ref.Sum, ref.Mean, ref.GetItem, ref.Divide, ref.AsType, ref.Reshape, ref.Flatten):
		return nil, sums == 1 && isFirst && (!c.is(ref.AsType) || c.results[0].Spec().DType.IsFloat())
	case c.is(ref.Copy):
		return nil, len(c.facts) == 2 && c.facts[1].role == summed && c.results[0].Spec().DType.IsFloat()
	case c.is(ref.Multiply, ref.MatMul, ref.VecDot):
		return nil, sums == 1
	case !c.is(ref.Add, ref.Subtract, ref.Stack, ref.Concat):
		return nil, false
	case sums == len(c.facts) && (sums > 1 || c.is(ref.Stack, ref.Concat)):
		return nil, true
	}
	facts := c.facts
	return func(m *microbatch, s *autograd.Scope, args []bridge.Arg) []*autograd.Tensor {
		args = mapTensors(args, func(i int, t *autograd.Tensor) *autograd.Tensor {
			if facts[i].role == summed {
				return t
			}
			return m.apply(s, ref.Multiply, t, m.share())
		})
		for i, a := range args {
			if o.Params[i].Kind == bridge.KindOperand && a.Scalar.DType() != 0 {
				args[i] = bridge.Pack(a.Scalar.Float() * m.share())
			}
		}
		return m.run(s, o, args, nil)
	}, true
}

func (m *microbatch) apply(s *autograd.Scope, o *autograd.Op, args ...any) *autograd.Tensor {
	return m.run(s, o, bridge.PackAll(args), nil)[0]
}

// asSum reports whether a call adds up the rows, and returns what divides by the whole batch's count if it is a mean.
func (c *call) asSum(s *autograd.Scope) (instead change, isSum bool) {
	o := c.op
	switch reduction, _ := c.argument("reduction").Object.(string); {
	case reduction != "" && reduction != "none":
		return c.asLoss(s, reduction)
	case c.is(ref.Sum):
		return nil, true
	case c.is(ref.Mean):
		size, axis, keep := c.operands[0].Spec().Shape.Size(), c.argument("axis"), c.argument("keepdims")
		return func(m *microbatch, s *autograd.Scope, args []bridge.Arg) []*autograd.Tensor {
			x := tensorsIn(args)[0]
			if own := x.Spec().Shape.Size(); own > 0 {
				return []*autograd.Tensor{
					m.apply(s, ref.Multiply, m.run(s, o, args, nil)[0], float64(own)/float64(size)),
				}
			}
			sum := withArgument(ref.Sum, withArgument(ref.Sum, bridge.PackAll([]any{x}), "axis", axis),
				"keepdims", keep)
			return m.run(s, ref.Sum, sum, nil)
		}, true
	default:
		// Each micro-batch would add the bias.
		return nil, c.is(ref.MatMul, ref.VecDot, ref.Einsum, ref.TensorDot, ref.Linear) &&
			c.argument("bias").IsNone() && c.probe(s, c.args).sumsRows
	}
}

func (c *call) asLoss(s *autograd.Scope, reduction string) (instead change, isSum bool) {
	each := c.probe(s, withArgument(c.op, c.args, "reduction", "none"))
	if each.axes == nil || reduction == "sum" {
		return nil, each.axes != nil
	}
	var total any = each.shapes[0].Size()
	target, _ := c.argument("target").Object.(*autograd.Tensor)
	if reduction == "batchmean" {
		total = each.shapes[0][0]
	} else if parameterAt(c.op, "ignore_index") >= 0 && !target.Spec().DType.IsFloat() {
		weight, _ := c.argument("weight").Object.(*autograd.Tensor)
		if c.script.isAbsent(target) || weight != nil && c.script.isAbsent(weight) {
			return nil, false
		}
		total = c.weightOfTargets(s, target, weight)
	}
	o, dtype := c.op, c.results[0].Spec().DType
	return func(m *microbatch, s *autograd.Scope, args []bridge.Arg) []*autograd.Tensor {
		var sum *autograd.Tensor
		if dtype == tensor.Float16 {
			// The sum itself might overflow.
			losses := m.run(s, o, withArgument(o, args, "reduction", "none"), nil)[0]
			sum = m.apply(s, ref.Sum, m.apply(s, ref.AsType, losses, tensor.Float32))
		} else {
			sum = m.apply(s, ref.AsType, m.run(s, o, withArgument(o, args, "reduction", "sum"), nil)[0],
				dtype.Compute())
		}
		return []*autograd.Tensor{m.apply(s, ref.AsType, m.apply(s, ref.Divide, sum, total), dtype)}
	}, true
}

// weightOfTargets returns what a mean over class ids divides by. The loss itself raises for an id that is out of range.
func (c *call) weightOfTargets(outer *autograd.Scope, target, weight *autograd.Tensor) *autograd.Tensor {
	s := untracked(outer)
	defer s.Close()
	ignored, ids := c.argument("ignore_index"), op.AsType(s, target, tensor.Int64)
	if ignored.IsNone() {
		ignored = bridge.Pack(-100)
	}
	counts, dtype := op.NotEqual(s, ids, ignored.Scalar), c.results[0].Spec().DType.Compute()
	if weight == nil {
		return c.held.Alias(op.AsType(s, op.Sum(s, op.AsType(s, counts, tensor.Int64)), dtype))
	}
	ids = op.Minimum(s, op.Maximum(s, ids, 0), weight.Spec().Shape.Size()-1)
	return c.held.Alias(op.Sum(s, op.Where(s, counts, op.Take(s, op.AsType(s, weight, dtype), ids, op.WithAxis(0)), 0)))
}
