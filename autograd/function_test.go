package autograd_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	kit "github.com/meshcast/meshcast/internal/testkit"
)

// scaledExp is w * exp(x). It saves an input and its result.
var scaledExp = mc.Function{
	Name: "scaled_exp",
	Forward: func(in tensors) (results, saved tensors) {
		y := in[0].Exp().Mul(in[1])
		return tensors{y}, tensors{in[0], y}
	},
	Backward: func(g, saved tensors) tensors { return tensors{g[0].Mul(saved[1]), g[0].Mul(saved[0].Exp())} },
}

func TestFunctionHasFirstAndSecondDerivativesInEveryLayout(t *testing.T) {
	x, w := kit.Vector(0.5, -1, 2), kit.Vector(3, 1, -2)
	require.NoError(t, mc.CheckOp(scaledExp.Apply, x, w))
	require.NoError(t, mc.CheckOp(func(in ...*mc.Tensor) tensors {
		return mc.Grad(tensors{scaledExp.Apply(in...)[0].Square().Sum()}, in, mc.CreateGraph())
	}, x, w))
}

func TestFunctionConvertsInBothDirections(t *testing.T) {
	scope, trace := kit.Traced(t)
	x, w := kit.Count(2).Distribute(m2, kit.S0).RequireGrad(), kit.Count(2).RequireGrad()
	results := mc.Function{
		Name: "mixed",
		Forward: func(in tensors) (results, saved tensors) {
			require.Equal(t, []mc.Placement{kit.R}, in[1].Placements())
			require.False(t, in[0].Exp().RequiresGrad())
			return tensors{kit.Vector(7), in[0], mc.Arange(2)}, nil
		},
		Backward: func(g, _ tensors) tensors {
			require.Equal(t, []float64{0, 0}, kit.Floats(g[1]), "an unused result has a zero gradient")
			return tensors{kit.Vector(1, 2), kit.Pending(kit.Vector(5, -1), kit.Vector(-2, 5))}
		},
	}.Apply(x.In(scope), w)
	kit.Holds(t, results[0], []float64{7}, kit.R)
	require.False(t, results[2].RequiresGrad())
	results[0].Backward()
	kit.Holds(t, x.Grad(), []float64{1, 2}, kit.S0)
	kit.Holds(t, w.Grad(), []float64{3, 4})
	require.Subset(t, kit.Converted(trace), []string{"mixed inputs[1]", "mixed result", "mixed_backward the gradient of inputs[0]"})
}

func TestFunctionThatSavesAndReturnsItsInput(t *testing.T) {
	// The gradient g * x depends on the input, not on the result that shares its value.
	f := mc.Function{
		Name:     "pass",
		Forward:  func(in tensors) (results, saved tensors) { return in, in },
		Backward: func(g, saved tensors) tensors { return tensors{g[0].Mul(saved[0])} },
	}
	x := kit.Vector(3).RequireGrad()
	slope := mc.Grad(f.Apply(x), tensors{x}, mc.CreateGraph())
	kit.Holds(t, slope[0], []float64{3})
	kit.Holds(t, mc.Grad(slope, tensors{x})[0], []float64{1})
}

func TestFunctionErrors(t *testing.T) {
	x := kit.Vector(1).RequireGrad()
	f := scaledExp
	kit.Raises(t, mc.ErrType, func() { f.Apply(x, nil) }, "scaled_exp: inputs[1] must be a tensor")
	f.Backward = func(g, _ tensors) tensors { return g }
	kit.Raises(t, mc.ErrValue, func() { f.Apply(x, x)[0].Backward() }, "scaled_exp_backward: ", "each of the 2 tensor inputs")
	f.Forward = func(in tensors) (results, saved tensors) { return tensors{in[0], nil}, nil }
	kit.Raises(t, mc.ErrType, func() { f.Apply(x, x) }, "scaled_exp: forward must return tensors")
	require.Nil(t, x.Grad())
}
