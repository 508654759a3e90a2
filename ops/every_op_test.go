package ops_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/customop"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/sample"
	"github.com/meshcast/meshcast/internal/testkit"
	_ "github.com/meshcast/meshcast/ops"
	"github.com/meshcast/meshcast/tensor"
)

// cutsGradient lists the ops that change with their input and yet, by definition, give it no gradient.
var cutsGradient = map[string]bool{"detach": true}

// TestEveryOp checks each op's samples in every layout. Select one with -run 'TestEveryOp/^name$'.
func TestEveryOp(t *testing.T) {
	for _, op := range testkit.Sweep(autograd.Ops(), 12) {
		t.Run(op.Name, func(t *testing.T) {
			cases := sample.Cases(op)
			require.True(t, len(cases) > 0 || sample.TakesMesh(op), "the op's record needs Samples")
			for _, c := range cases {
				checkLayouts(t, c)
				checkSecondDerivatives(t, c)
			}
			for _, c := range otherSizes(t, cases) {
				checkLayouts(t, c)
			}
		})
	}
}

func inputsOf(c sample.Case) []*autograd.Tensor {
	inputs := c.Inputs(autograd.Default)
	for _, in := range inputs {
		in.SetRequiresGrad(in.Spec().DType.IsFloat() && !cutsGradient[c.Op.Name])
	}
	return inputs
}

func checkLayouts(t *testing.T, c sample.Case) {
	t.Helper()
	require.NoError(t, customop.Check(autograd.Default, c.String(), c, inputsOf(c)))
}

// otherSizes varies the first length of the first case, as far as the op allows. The longest is in float32.
func otherSizes(t *testing.T, cases []sample.Case) (varied []sample.Case) {
	t.Helper()
	if len(cases) == 0 || len(cases[0].Samples()) == 0 || len(cases[0].Samples()[0].Shape) == 0 {
		return nil
	}
	from := cases[0].Samples()[0].Shape[0]
	for _, to := range []int{0, 1, 2, 5, 7} {
		c := cases[0].Resized(from, to)
		if to == 7 {
			c = c.As(tensor.Float32)
		} else if to == from {
			continue
		}
		if err := fault.Try(func() { c.Call(autograd.Default, inputsOf(c)) }); err == nil {
			varied = append(varied, c)
		} else {
			require.True(t, errors.Is(err, fault.Value) || errors.Is(err, fault.Index) || errors.Is(err, fault.Type), "%v: %v", c, err)
		}
	}
	return varied
}

func differentiable(tensors []*autograd.Tensor) []*autograd.Tensor {
	return slices.DeleteFunc(slices.Clone(tensors), func(t *autograd.Tensor) bool { return !t.RequiresGrad() })
}

// checkSecondDerivatives checks the gradient of backward, as a function of the inputs and the seeds.
func checkSecondDerivatives(t *testing.T, c sample.Case) {
	t.Helper()
	s, inputs := autograd.Default, inputsOf(c)
	count, source := len(inputs), rand.New(rand.NewPCG(1, 1))
	for _, result := range differentiable(s.Apply(nil, c.Op, c.Args(inputs))) {
		seed := sample.Draw(s, autograd.Sample{Shape: result.Spec().Shape, DType: result.Spec().DType}, source)
		seed.SetRequiresGrad(true)
		inputs = append(inputs, seed)
	}
	if len(inputs) == count {
		return
	}
	backward := autograd.Func(func(args []*autograd.Tensor) []*autograd.Tensor {
		outputs, wanted := differentiable(s.Apply(nil, c.Op, c.Args(args[:count]))), differentiable(args[:count])
		grads := s.Grad(outputs, wanted, args[count:], autograd.GradOptions{CreateGraph: true, RetainGraph: true, AllowUnused: true})
		for i, g := range grads {
			// The checker leaves out a result that is cut off from the graph, so tie each one to it.
			grads[i] = s.Op("multiply", wanted[i], 0)
			if g != nil {
				grads[i] = s.Op("add", grads[i], g)
			}
		}
		return grads
	})
	require.NoError(t, customop.CheckGradient(s, "the gradient of "+c.String(), backward, inputs))
}
