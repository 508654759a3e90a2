package ops_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/sample"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// placeholder stands for a tensor in a graph. Its spec may be nil.
type placeholder struct{ spec *dist.Spec }

func (p placeholder) Spec() *dist.Spec { return p.spec }

var mapArgs = bridge.Internal(friend.Key{}).MapArgs

func withDefaults(op *autograd.Op, args []bridge.Arg) []bridge.Arg {
	for _, p := range op.Params[len(args):] {
		args = append(args, p.Default)
	}
	return args
}

func (s step) effects() autograd.Effects {
	return s.op.EffectsOf(mapArgs(s.Args, func(a bridge.Arg) bridge.Arg {
		if i, ok := a.Object.(tap.Operand); ok {
			a.Object = placeholder{s.operands[i]}
		}
		return a
	}))
}

// effectCases has every sample, and the calls with other effects that no sample makes.
func effectCases() (cases []sample.Case) {
	for _, op := range autograd.Ops() {
		cases = append(cases, sample.Cases(op)...)
	}
	add := func(name string, values ...any) {
		cases = append(cases, sample.Case{Op: autograd.Lookup(name), Values: values})
	}
	x := autograd.Sample{Shape: tensor.Shape{5, 2}}
	id := autograd.Sample{Shape: tensor.Shape{}, DType: tensor.Int64, High: 2}
	ids := autograd.Sample{Shape: tensor.Shape{5}, DType: tensor.Int64, High: 3}
	mask := autograd.Sample{Shape: tensor.Shape{5}, DType: tensor.Bool}
	add("pow", ids, ids)
	add("pow", 2, ids)
	add("pow", ids, 2)
	add("pow", ids, -0.5)
	add("getitem", x, []any{id})
	add("getitem", x, []any{true})
	add("getitem", x, []any{autograd.Sample{Shape: tensor.Shape{}, DType: tensor.Bool}})
	add("setitem", x, 1, []any{mask})
	add("setitem", x, 1, []any{id})
	add("dropout", x, 0.0)
	return cases
}

// raisesOnSomeElements tries integers far outside any range.
func raisesOnSomeElements(c sample.Case) bool {
	return slices.ContainsFunc([]float64{-1000, 1000}, func(low float64) bool {
		wild := sample.Case{Op: c.Op, Values: c.Replace(func(s autograd.Sample) any {
			if s.DType == tensor.Int64 {
				s.Low, s.High = low, low+2
			}
			return s
		})}
		return fault.Try(func() { wild.Call(autograd.Default, wild.Inputs(autograd.Default)) }) != nil
	})
}

func failsOnMeta(t *testing.T, c sample.Case) bool {
	t.Helper()
	s := autograd.Default.Nest()
	s.Device = tensor.Meta
	inputs := c.Inputs(autograd.Default)
	for i, in := range inputs {
		inputs[i] = s.Op("to_device", in, "meta")
	}
	err := fault.Try(func() { c.Call(s, inputs) })
	require.True(t, err == nil || errors.Is(err, fault.Device), "%v", err)
	return err != nil
}

func TestDeclaredEffectsAreThoseObserved(t *testing.T) {
	for _, c := range effectCases() {
		t.Run(c.String(), func(t *testing.T) {
			inputs := c.Inputs(autograd.Default)
			args := withDefaults(c.Op, c.Args(inputs))
			declared, before := c.Op.EffectsOf(args), random.Default.Peek()
			var ofSteps autograd.Effects
			for _, s := range stepsOf(func() { autograd.Default.Apply(nil, c.Op, args) }) {
				if s.op != c.Op {
					ofSteps |= s.effects()
				}
			}
			assert.Zero(t, ofSteps&^declared, "effects of its steps")
			assert.Zero(t, declared&autograd.WritesState)
			assert.Equal(t, random.Default.Peek() != before, declared&autograd.Draws != 0, "Draws")
			assert.Equal(t, raisesOnSomeElements(c) || ofSteps&autograd.MayRaise != 0, declared&autograd.MayRaise != 0, "MayRaise")
			// Its sample asks for the CPU, which no meta tensor can reach.
			if c.Op.Name != "to_device" {
				assert.Equal(t, failsOnMeta(t, c), declared&autograd.ShapeFromValues != 0, "ShapeFromValues")
			}

			unknown := mapArgs(args, func(a bridge.Arg) bridge.Arg {
				if _, ok := a.Object.(bridge.Tensor); ok {
					a.Object = placeholder{}
				}
				return a
			})
			assert.Zero(t, declared&^c.Op.EffectsOf(unknown), "effects that are lost when the specs are unknown")
		})
	}
}
