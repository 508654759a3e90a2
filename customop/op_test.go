package customop_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	kit "github.com/meshcast/meshcast/internal/testkit"
)

func rowScale() mc.CustomOpDef {
	return mc.CustomOpDef{
		Name: "row_scale", Inputs: []string{"x", "w"}, Signature: "bh,h->bh", Split: "bh",
		Kernel:   func(in tensors) tensors { return tensors{in[0].Mul(in[1])} },
		Backward: func(g, in tensors) tensors { return tensors{g[0].Mul(in[1]), g[0].Mul(in[0]).Sum(mc.WithAxis(0))} },
	}
}

func rowDot() mc.CustomOpDef {
	return mc.CustomOpDef{
		Name: "row_dot", Inputs: []string{"x", "w"}, Signature: "bh,h->b", Split: "b", Summed: "h",
		Kernel:   func(in tensors) tensors { return tensors{in[0].MatMul(in[1])} },
		Backward: func(g, in tensors) tensors { return tensors{g[0].Reshape(-1, 1).Mul(in[1]), g[0].MatMul(in[0])} },
	}
}

func TestKernelSeesEachRanksPiece(t *testing.T) {
	var seen [][]int
	def := rowScale()
	def.Kernel = func(in tensors) tensors {
		seen = append(seen, in[0].Shape())
		return rowScale().Kernel(in)
	}
	scope, trace := kit.Traced(t)
	w := kit.Vector(1, 10).RequireGrad()
	y := mc.NewCustomOp(def).Call(kit.Count(3, 2).Distribute(kit.Mesh(4), kit.S0).In(scope), w)
	require.Equal(t, [][]int{{1, 2}, {1, 2}, {1, 2}, {0, 2}}, seen)
	require.Equal(t, []string{"row_scale w"}, kit.Converted(trace))
	require.Empty(t, kit.Moves(trace))
	kit.Holds(t, y, []float64{0, 10, 2, 30, 4, 50}, kit.S0)
	y.Sum().Backward()
	kit.Holds(t, w.Grad(), []float64{6, 9})
}

func TestSummedLabelLeavesAPendingSum(t *testing.T) {
	scope, trace := kit.Traced(t)
	y := mc.NewCustomOp(rowDot()).Call(kit.Count(3, 2).Distribute(kit.Mesh(2), kit.S1).In(scope), kit.Vector(1, 10))
	require.Empty(t, kit.Moves(trace))
	kit.Holds(t, y, []float64{10, 32, 54}, kit.P)
}

func TestPendingInputIsReducedFirst(t *testing.T) {
	scope, trace := kit.Traced(t)
	y := mc.NewCustomOp(rowScale()).Call(kit.Count(1, 2).In(scope), kit.Pending(kit.Vector(3, -1), kit.Vector(-1, 4)))
	require.Equal(t, []string{"all_reduce"}, kit.Moves(trace))
	kit.Holds(t, y, []float64{0, 3}, kit.R)
}

func TestOpWithoutARuleGathersAndSaysSo(t *testing.T) {
	def := rowScale()
	def.Signature, def.Split = "", ""
	op := mc.NewCustomOp(def)
	scope, trace := kit.Traced(t)
	y := op.Call(kit.Count(3, 2).Distribute(kit.Mesh(2), kit.S0).In(scope), kit.Vector(1, 10))
	require.Equal(t, []string{"all_gather"}, kit.Moves(trace))
	require.Contains(t, trace.Summary(), "no sharding rule")
	kit.Holds(t, y, []float64{0, 10, 2, 30, 4, 50}, kit.R)
	require.NoError(t, mc.CheckOp(op.CallAll, kit.Count(3, 2), kit.Vector(1, 10)))
}

func TestLeadingAxesSeveralResultsAndInfer(t *testing.T) {
	op := mc.NewCustomOp(mc.CustomOpDef{
		Name: "stats", Inputs: []string{"x", "w"}, Signature: "...h,...h->...,...k", Split: "...",
		Kernel: func(in tensors) tensors {
			total := in[0].Mul(in[1]).Sum(mc.WithAxis(-1))
			return tensors{total, total.Greater(0).Reshape(append(total.Shape(), 1)...)}
		},
		Infer: func(in tensors) []mc.Output {
			return []mc.Output{{Shape: []int{2, 5}, DType: in[0].DType()}, {Shape: []int{2, 5, 1}, DType: mc.Bool}}
		},
		Backward: func(g, in tensors) tensors {
			column := g[0].Reshape(2, 5, 1)
			return tensors{column.Mul(in[1]), column.Mul(in[0]).Sum(mc.WithAxis(0))}
		},
	})
	require.NoError(t, mc.CheckOp(op.CallAll, normal(mc.Float32, 2, 5, 3), normal(mc.Float32, 5, 3)))
}

func TestBadDeclarationsAreRefused(t *testing.T) {
	for message, change := range map[string]func(*mc.CustomOpDef){
		"signature must look like":         func(d *mc.CustomOpDef) { d.Signature = "bh,h" },
		"must label each axis":             func(d *mc.CustomOpDef) { d.Signature = "b2,h->bh" },
		"which no input of the signature":  func(d *mc.CustomOpDef) { d.Split = "z" },
		"list it in summed":                func(d *mc.CustomOpDef) { d.Signature = "bh,h->b" },
		"list it in split":                 func(d *mc.CustomOpDef) { d.Summed = "h" },
		"split and summed need":            func(d *mc.CustomOpDef) { d.Signature = "" },
		"Kernel and Inputs must both be s": func(d *mc.CustomOpDef) { d.Kernel = nil },
	} {
		def := rowScale()
		change(&def)
		kit.Raises(t, mc.ErrValue, func() { mc.NewCustomOp(def) }, "row_scale: ", message)
	}
}

func TestBadCallsAndResultsAreRefused(t *testing.T) {
	x, w := kit.Count(3, 2).Distribute(kit.Mesh(2), kit.S0), kit.Vector(1, 10).RequireGrad()
	op := mc.NewCustomOp(rowScale())
	kit.Raises(t, mc.ErrValue, func() { op.Call(x, kit.Count(3)) }, "row_scale: label 'h' has length 2 in x but 3 in w")
	kit.Raises(t, mc.ErrValue, func() { op.Call(w, w) }, "row_scale: x must have an axis for each label")
	kit.Raises(t, mc.ErrType, func() { op.Call(x) }, "row_scale: takes 2 tensors")
	kit.Raises(t, mc.ErrType, func() { op.Call(x, nil) }, "row_scale: w must be a tensor")

	returning := func(results ...*mc.Tensor) func() {
		def := rowScale()
		def.Kernel = func(tensors) tensors { return results }
		return func() { mc.NewCustomOp(def).Call(x, w) }
	}
	kit.Raises(t, mc.ErrValue, returning(), "row_scale: the kernel must return 1 tensors")
	kit.Raises(t, mc.ErrValue, returning(kit.Count(2, 2)), "must have shape (1, 2) on this rank")
	kit.Raises(t, mc.ErrType, returning(mc.Ones([]int{2, 2})), "must have dtype float64")
	kit.Raises(t, mc.ErrType, returning(x), "must return dense tensors")

	backward := func(fn func(g, in tensors) tensors) func() {
		def := rowScale()
		def.Backward = fn
		return func() { mc.NewCustomOp(def).Call(x, w).Sum().Backward() }
	}
	kit.Raises(t, mc.ErrAutograd, backward(nil), "row_scale has no gradient")
	kit.Raises(t, mc.ErrValue, backward(func(g, _ tensors) tensors { return g }), "row_scale_backward: ", "each of the 2 tensor inputs")
	kit.Raises(t, mc.ErrValue, backward(func(g, _ tensors) tensors { return tensors{nil, g[0]} }), "the gradient of w must have the shape of w")
	require.Nil(t, w.Grad())
}
