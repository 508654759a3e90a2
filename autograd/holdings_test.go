package autograd

import (
	"runtime/debug"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/tensor"
)

type countedCallback struct{ holders int }

func (c *countedCallback) Retain()                                 { c.holders++ }
func (c *countedCallback) Release()                                { c.holders-- }
func (c *countedCallback) Holders() int                            { return c.holders }
func (c *countedCallback) Call(_ *Scope, args []*Tensor) []*Tensor { return args }

func scalarLeaf() *Tensor {
	w := Default.FromDense(tensor.IntScalar(1).Dense(tensor.Float32))
	w.SetRequiresGrad(true)
	return w
}

func TestHoldingsListsOnlyWhatNothingElseHolds(t *testing.T) {
	w, callback := scalarLeaf(), &countedCallback{}
	w.RegisterHook(callback)
	y := Default.Op("add_gradients", w, w)
	lists := func(tensors ...*Tensor) bool {
		holdings, _ := Holdings(tensors)
		return slices.ContainsFunc(holdings, func(h Holding) bool { return h.Object == any(callback) })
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
	Func
	other *Tensor
}

func (f saving) Call(s *Scope, args []*Tensor) []*Tensor {
	return []*Tensor{args[0], nil, s.Alias(f.other)}
}

func TestAChainOfSavedTensorsIsFreedWithoutRecursion(t *testing.T) {
	w, backward := scalarLeaf(), &countedCallback{}
	y := Default.Alias(w)
	for range 20_000 {
		earlier := y
		y = Default.ApplyFunction(Function{Name: "f", Inputs: []string{"w"}, Forward: saving{other: y}, Backward: backward}, []*Tensor{w})[0]
		earlier.Release()
	}
	require.Equal(t, 20_000, backward.holders)
	defer debug.SetMaxStack(debug.SetMaxStack(1 << 20))
	y.Release()
	require.Zero(t, backward.holders)
}
