package autograd_test

import (
	"runtime/debug"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/tensor"
)

type countedCallback struct{ holders int }

func (c *countedCallback) Retain()      { c.holders++ }
func (c *countedCallback) Release()     { c.holders-- }
func (c *countedCallback) Holders() int { return c.holders }
func (c *countedCallback) Call(_ *autograd.Scope, args []*autograd.Tensor) []*autograd.Tensor {
	return args
}

func scalarLeaf() *autograd.Tensor {
	w := autograd.Default.FromDense(tensor.IntScalar(1).Dense(tensor.Float32))
	w.SetRequiresGrad(true)
	return w
}

func TestHoldingsListsOnlyWhatNothingElseHolds(t *testing.T) {
	w, callback := scalarLeaf(), &countedCallback{}
	w.RegisterHook(callback)
	y := autograd.Default.Op("add_gradients", w, w)
	lists := func(tensors ...*autograd.Tensor) bool {
		holdings, _ := autograd.Holdings(tensors)
		return slices.ContainsFunc(holdings, func(h autograd.Holding) bool { return h.Object == any(callback) })
	}
	require.True(t, lists(y, nil, w))
	require.False(t, lists(y))
	require.False(t, lists(w))
	w.Release()
	require.True(t, lists(y))
	require.False(t, lists(y.Retain()))
	require.True(t, lists(y, y))
	callback.Retain()
	require.False(t, lists(y, y))
}

// saving is a Function's forward that returns its input, and saves another tensor.
type saving struct {
	autograd.Func
	other *autograd.Tensor
}

func (f saving) Call(s *autograd.Scope, args []*autograd.Tensor) []*autograd.Tensor {
	return []*autograd.Tensor{args[0], nil, s.Alias(f.other)}
}

func TestAChainOfSavedTensorsIsFreedWithoutRecursion(t *testing.T) {
	w, backward := scalarLeaf(), &countedCallback{}
	y := autograd.Default.Alias(w)
	for range 20_000 {
		earlier := y
		f := autograd.Function{Name: "f", Inputs: []string{"w"}, Forward: saving{other: y}, Backward: backward}
		y = autograd.Default.ApplyFunction(f, []*autograd.Tensor{w})[0]
		earlier.Release()
	}
	require.Equal(t, 20_000, backward.holders)
	defer debug.SetMaxStack(debug.SetMaxStack(1 << 20))
	y.Release()
	require.Zero(t, backward.holders)
}
