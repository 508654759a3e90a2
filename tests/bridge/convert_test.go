// These tests of package bridge use the Go API. Beside its own tests, they would have that compiled again.
package bridge_test

import (
	"bytes"
	"log"
	"path/filepath"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	kit "github.com/meshcast/meshcast/internal/testkit"
	"github.com/meshcast/meshcast/tensor"
)

var left, right = kit.Mesh(2), mc.NewMeshOfRanks([]int{2, 3}, []int{2})

func TestEveryDenseArgumentIsConverted(t *testing.T) {
	scope, trace := kit.Traced(t)
	x, dense := kit.Count(2).Distribute(left, kit.R).In(scope), kit.Vector(5, 7)
	kit.Holds(t, dense.Sub(x), []float64{5, 6}, kit.R)
	kit.Holds(t, mc.Concat([]*mc.Tensor{dense, x, dense}), []float64{5, 7, 0, 1, 5, 7}, kit.R)
	kit.Holds(t, x.Linear(kit.Count(2, 2), mc.WithBias(dense)), []float64{6, 10}, kit.R)
	kit.Holds(t, mc.FromSlice([]int{1}).Embedding(x.Reshape(2, 1)), []float64{1}, kit.R)
	kit.Holds(t, x.Mul(2), []float64{0, 2}, kit.R)
	require.Equal(t, []string{"subtract x1", "concat arrays[0]", "concat arrays[2]", "linear weight", "linear bias", "embedding input"}, kit.Converted(trace))
	require.Empty(t, kit.Moves(trace))
	require.Equal(t, "convert_test.go", filepath.Base(trace.Conversions()[0].Site.File))
	require.Contains(t, trace.Summary(), "convert arrays[2]")
}

func TestConversionSharesStorage(t *testing.T) {
	dense := kit.Inner(kit.Count(4)).Value()
	operands := []bridge.Operand{{Spec: dense.Spec.ReplicatedOn(left)}, {Spec: dense.Spec, Value: dense.Retain()}}
	require.Same(t, left, bridge.Convert(&bridge.Settings{}, "op", operands))
	for position := range left.Size() {
		require.True(t, dense.Shard(0).Pointer() == operands[1].Value.Shard(position).Pointer())
	}
	require.False(t, dense.Spec.IsDist())
}

func TestAMaskServesTwoMeshes(t *testing.T) {
	mask := mc.FromSlice([]bool{true, false, true})
	for _, mesh := range []*mc.Mesh{left, right} {
		y := mask.Where(kit.Count(3).Distribute(mesh, kit.S0), -1)
		kit.Holds(t, y, []float64{0, -1, 2}, kit.S0)
		require.True(t, mesh.Equal(y.Mesh()))
	}
	kit.Holds(t, mask, []float64{1, 0, 1})
}

func TestBorrowedMemoryIsCopiedBeforeItIsKept(t *testing.T) {
	data := []float64{2, 3}
	var s tensor.Stream
	defer s.Close()
	borrowed := (*mc.Tensor)(autograd.Default.FromDense(s.Borrow(unsafe.Pointer(&data[0]), mc.Float64, tensor.Shape{2}, []int{1}, func() {})))
	w, target := kit.Count(2).Distribute(left, kit.S0).RequireGrad(), kit.Count(2)
	loss, placed := w.Mul(borrowed).Sum(), borrowed.Distribute(left, kit.S0)
	target.CopyFrom(borrowed)
	clear(data)
	loss.Backward()
	kit.Holds(t, w.Grad(), []float64{2, 3}, kit.S0)
	kit.Holds(t, placed, []float64{2, 3}, kit.S0)
	kit.Holds(t, target, []float64{2, 3})
}

func TestDifferentMeshesAreRefused(t *testing.T) {
	x, y := kit.Count(2).Distribute(left, kit.S0), kit.Count(2).Distribute(right, kit.R)
	kit.Raises(t, mc.ErrMesh, func() { x.MatMul(y) }, "MatMul: x1 is on mesh [0, 1] but x2 is on mesh [2, 3]", "Reshard")
	kit.Raises(t, mc.ErrMesh, func() { mc.Concat([]*mc.Tensor{kit.Count(2), x, y}) }, "arrays[1] is on", "arrays[2] is on")
	kit.Holds(t, x.Add(kit.Count(2).Distribute(mc.NewMesh([]int{2}, "named"), kit.S0)), []float64{0, 2}, kit.S0)
}

func TestA0DArgumentAdoptsTheOthersMesh(t *testing.T) {
	scope, trace := kit.Traced(t, mc.ConversionPolicy(mc.PolicyError))
	x, y := kit.Count(3).Distribute(left, kit.S0), kit.Count(4).Distribute(right, kit.S0)
	total, other := x.Sum().In(scope), y.Sum()
	kit.Holds(t, total.Mul(y), []float64{0, 3, 6, 9}, kit.S0)
	require.True(t, right.Equal(total.Mul(y).Mesh()))
	require.True(t, left.Equal(total.Add(other).Mesh()))
	require.True(t, right.Equal(other.Add(total).Mesh()))
	require.Equal(t, 9.0, other.Add(total).Item())
	require.Equal(t, []string{"all_gather"}, kit.Moves(trace), "only reading the vector moves data")
}

func TestPolicies(t *testing.T) {
	x, dense := kit.Count(2).Distribute(left, kit.S0).RequireGrad(), kit.Count(2)
	strict, _ := kit.Traced(t, mc.ConversionPolicy(mc.PolicyError))
	kit.Raises(t, mc.ErrConversion, func() { x.In(strict).Add(dense) }, "Add: x2 is dense but x1 is on mesh [0, 1]", "Distribute")
	kit.Raises(t, mc.ErrConversion, func() { x.In(strict).Backward(mc.Seeds(dense)) }, "Backward: Seeds is dense")
	x.In(strict).Pow(2).Mean().Backward()
	kit.Holds(t, x.Grad(), []float64{0, 1}, kit.S0)

	var logged bytes.Buffer
	defer log.SetOutput(log.Writer())
	log.SetOutput(&logged)
	warned, _ := kit.Traced(t, mc.ConversionPolicy(mc.PolicyWarn))
	kit.Holds(t, x.In(warned).Add(dense), []float64{0, 2}, kit.S0)
	require.Regexp(t, `convert_test.go:\d+: Add: x2 is dense`, logged.String())
}

func TestValidationComesBeforeAnyWork(t *testing.T) {
	scope, trace := kit.Traced(t)
	x := kit.Count(4, 2).Distribute(left, kit.P).In(scope)
	byName := func(name string, args ...any) func() { return func() { kit.InnerScope(scope).Op(name, args...) } }
	for _, c := range []struct {
		kind    mc.ErrorKind
		call    func()
		message string
	}{
		{mc.ErrType, func() { x.Add("one") }, `Add: x2 must be a tensor or a number, got "one"`},
		{mc.ErrType, func() { x.MatMul(nil) }, "MatMul: x2 must be a tensor, got nil"},
		{mc.ErrType, func() { mc.Concat([]*mc.Tensor{x, nil}) }, "Concat: arrays[1] must be a tensor"},
		{mc.ErrType, func() { x.Embedding(x) }, "Embedding: input must have an integer dtype, got float64"},
		{mc.ErrType, func() { x.AsType(99) }, "AsType: dtype must be a dtype"},
		{mc.ErrType, func() { x.Sum(mc.WithStep(1)) }, "Sum: takes no option WithStep"},
		{mc.ErrType, func() { x.Reshard(nil) }, "Reshard: mesh must be a mesh"},
		{mc.ErrType, byName("sum", kit.Inner(x), 0.5), "Sum: WithAxis must be an integer or a slice of integers, got 0.5"},
		{mc.ErrType, byName("exp", []int{1}), "Exp: x must be a tensor, got [1]; make one with FromSlice"},
		{mc.ErrType, byName("exp"), "Exp: x is missing"},
		{mc.ErrType, byName("exp", kit.Inner(x), 1), "Exp: takes at most 1 arguments"},
		{mc.ErrValue, func() { x.Add(kit.Count(3)) }, "Add: x1 has shape (4, 2) and x2 has shape (3,)"},
		{mc.ErrValue, func() { x.MatMul(x) }, "MatMul: x1 has shape (4, 2) and x2 has shape (4, 2)"},
		{mc.ErrValue, func() { x.Linear(x, mc.WithBias(x)) }, "Linear: WithBias must have shape (4,)"},
		{mc.ErrValue, func() { x.Reshape(3, -1) }, "Reshape: shape [3, -1] does not hold the 8 elements"},
		{mc.ErrValue, func() { x.Reshard(left, kit.S2) }, "Reshard: placements has Shard(2)"},
		{mc.ErrValue, func() { x.Distribute(left) }, "Distribute: placements must have one entry"},
		{mc.ErrValue, func() { x.GELU(mc.WithApproximate("fast")) }, "GELU: WithApproximate must be one of"},
		{mc.ErrIndex, func() { x.Sum(mc.WithAxis(2)) }, "Sum: WithAxis(2) is out of range"},
		{mc.ErrOverflow, func() { mc.FromSlice([]int8{1}).In(scope).Add(300) }, "Add: x2 must fit in int8, got 300"},
	} {
		kit.Raises(t, c.kind, c.call, c.message)
	}
	require.Empty(t, kit.Moves(trace))
	require.Zero(t, trace.Launches())
	kit.Holds(t, x, kit.Floats(kit.Count(8)), kit.P)
}

func TestPlacementsByMeshDimName(t *testing.T) {
	mesh, x := mc.NewMesh([]int{2, 2}, "dp", "tp"), kit.Inner(kit.Count(2))
	named := func(name string) bridge.Dict { return bridge.Dict{bridge.Pack(name), bridge.Pack(kit.S0)} }
	kit.Holds(t, (*mc.Tensor)(autograd.Default.Op("reshard", x, mesh, named("tp"))), []float64{0, 1}, kit.R, kit.S0)
	kit.Raises(t, mc.ErrValue, func() { autograd.Default.Op("reshard", x, mesh, named("pp")) }, "Reshard: ", `"pp"`)
}
