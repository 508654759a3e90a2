package dist_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	kit "github.com/meshcast/meshcast/internal/testkit"
)

type on = dist.Placements

// placed stands for a tensor of small integers, whose sums are exact in any order.
type placed struct {
	shape      []int
	placements on
	dtype      mc.DType
}

func at(placements on, shape ...int) placed { return placed{shape, placements, mc.Float32} }

type planCase struct {
	name, op string
	mesh     *mc.Mesh
	args     []any
	want     on
	moves    []string
}

// parameter marks an argument that requires a gradient.
type parameter placed

func (c planCase) check(t *testing.T) {
	var dense, sharded []any
	for _, arg := range c.args {
		p, isTensor := arg.(placed)
		weight, isParameter := arg.(parameter)
		if isParameter {
			p = placed(weight)
		} else if !isTensor {
			dense, sharded = append(dense, arg), append(sharded, arg)
			continue
		}
		x := mc.RandInt(0, 8, p.shape, mc.WithGenerator(mc.NewGenerator(uint64(len(dense))))).AsType(p.dtype)
		moved := x.Distribute(c.mesh, p.placements...)
		moved.SetRequiresGrad(isParameter)
		dense, sharded = append(dense, kit.Inner(x)), append(sharded, kit.Inner(moved))
	}
	scope, trace := kit.Traced(t)
	got := (*mc.Tensor)(kit.InnerScope(scope).Op(c.op, sharded...))
	require.Equal(t, c.moves, kit.Moves(trace))
	kit.Holds(t, got, kit.Floats((*mc.Tensor)(autograd.Default.Op(c.op, dense...))), c.want...)
}

func checkPlans(t *testing.T, cases []planCase) {
	for _, c := range cases {
		t.Run(c.op+" "+c.name, c.check)
	}
}

var (
	r, p, s0, s1, s2 = kit.R, kit.P, kit.S0, kit.S1, kit.S2
	m2, m4, m2x3     *dist.Mesh
)

// Under mpiexec only the conformance tests run, and the job may be too small for these.
func init() {
	if dist.ProcessCount() == 1 {
		m2, m4, m2x3 = kit.Mesh(2), kit.Mesh(4), kit.Mesh(2, 3)
	}
}

func TestLayoutsThatNeedNoCollective(t *testing.T) {
	checkPlans(t, []planCase{
		{"both cut", "matmul", m2x3, []any{at(on{s1, s0}, 64, 32), at(on{s0, r}, 32, 48)}, on{p, s0}, nil},
		{"columns", "matmul", m2x3, []any{at(on{r, r}, 64, 32), at(on{s1, r}, 32, 48)}, on{s1, r}, nil},
		{"slices a replica", "matmul", m2x3, []any{at(on{s1, s0}, 64, 32), at(on{r, r}, 32, 48)}, on{p, s0}, nil},
		{"batch", "matmul", m2x3, []any{at(on{s0, s1}, 8, 6, 64, 32), at(on{r, r}, 32, 48)}, on{s0, s1}, nil},
		{"replicated", "matmul", m2x3, []any{at(on{r, r}, 4, 6), at(on{r, r}, 6, 6)}, on{r, r}, nil},
		{"first cut", "add", m4, []any{at(on{s2}, 64, 36, 12), at(on{r}, 12)}, on{s2}, nil},
		{"second cut", "add", m4, []any{at(on{r}, 64, 36, 12), at(on{s0}, 12)}, on{s2}, nil},
		{"one axis", "sum", m4, []any{at(on{s0}, 64, 32), 0}, on{p}, nil},
		{"two axes", "sum", m2x3, []any{at(on{s0, s1}, 96, 24, 48), []int{1, 2}, true}, on{s0, p}, nil},
		{"merge and split", "reshape", m2x3, []any{at(on{s0, s2}, 6, 12, 48, 24), []int{1, 72, 48, 4, 6}}, on{s1, s2}, nil},
		{"", "matrix_transpose", m4, []any{at(on{s0}, 64, 36)}, on{s1}, nil},
		{"vocabulary", "embedding", kit.Mesh(2, 4), []any{placed{[]int{4, 128}, on{r, s0}, mc.Int64}, at(on{s0, r}, 12, 96)}, on{p, s0}, nil},
		{"sequence", "linear", m2, []any{at(on{s1}, 2, 12, 3), at(on{r}, 4, 3)}, on{s1}, nil},
		{"on four mesh dims", "add", kit.Mesh(2, 2, 2, 2), []any{at(on{s0, s0, s1, r}, 5, 3, 2, 2), at(on{s0, r, r, s2}, 5, 3, 2, 2)}, on{s0, s0, s1, s2}, nil},
		{"on a mesh dim of size 1", "add", kit.Mesh(1), []any{at(on{s0}, 4, 4), at(on{s1}, 4, 4)}, on{s0}, nil},
	})
}

func TestPendingSumsPassOnlyThroughLinearOps(t *testing.T) {
	sum, reduced := at(on{p}, 4, 2), []string{"all_reduce"}
	checkPlans(t, []planCase{
		{"two sums", "add", m2, []any{sum, sum}, on{p}, nil},
		{"", "negative", m2, []any{sum}, on{p}, nil},
		{"", "reshape", m2, []any{sum, []int{8}}, on{p}, nil},
		{"", "sum", m2, []any{sum, 0}, on{p}, nil},
		{"by a scalar", "multiply", m2, []any{sum, 3}, on{p}, nil},
		{"by a scalar", "divide", m2, []any{sum, 4}, on{p}, nil},
		{"a scalar", "add", m2, []any{sum, 3}, on{r}, reduced},
		{"a replica", "add", m2, []any{sum, at(on{r}, 4, 2)}, on{r}, reduced},
		{"a shard", "add", m2, []any{sum, at(on{s0}, 4, 2)}, on{s0}, []string{"reduce_scatter"}},
		{"by a tensor", "multiply", m2, []any{sum, at(on{r}, 4, 2)}, on{r}, reduced},
		{"", "matmul", m2, []any{sum, at(on{r}, 2, 2)}, on{r}, reduced},
		{"", "abs", m2, []any{sum}, on{r}, reduced},
		{"", "max", m2, []any{sum, 0}, on{r}, reduced},
		{"", "astype", m2, []any{sum, mc.Int32}, on{r}, reduced},
	})
}

func TestScalingAPendingSumMakesNoNaN(t *testing.T) {
	sum, infinite := kit.Pending(kit.Vector(3), kit.Vector(-1)), []float64{math.Inf(1)}
	kit.Holds(t, sum.Mul(2), []float64{4}, p)
	kit.Holds(t, sum.Mul(math.Inf(1)), infinite, r)
	kit.Holds(t, sum.Div(2), []float64{1}, p)
	kit.Holds(t, sum.Div(0), infinite, r)
}

func TestWhatMovesWhenSomethingMust(t *testing.T) {
	exchange, gather := []string{"all_to_all"}, []string{"all_gather"}
	checkPlans(t, []planCase{
		{"the earliest stays", "add", m2, []any{at(on{s0}, 4, 4), at(on{s1}, 4, 4)}, on{s0}, exchange},
		{"the earliest stays again", "add", m2, []any{at(on{s1}, 4, 4), at(on{s0}, 4, 4)}, on{s1}, exchange},
		{"a parameter stays", "add", m2, []any{at(on{s0}, 4, 4), parameter(at(on{s1}, 4, 4))}, on{s1}, exchange},
		{"the smaller second moves", "matmul", m2, []any{at(on{s0}, 64, 4), at(on{s1}, 4, 2)}, on{s0}, gather},
		{"the smaller first moves", "matmul", m2, []any{at(on{s0}, 2, 4), at(on{s1}, 4, 64)}, on{s1}, gather},
		{"a small parameter stays", "matmul", m2, []any{at(on{s0}, 64, 4), parameter(at(on{s1}, 4, 2))}, on{s1}, gather},
		{"a transposed parameter stays", "linear", m2, []any{at(on{s0}, 64, 4), parameter(at(on{s0}, 2, 4))}, on{s1}, gather},
		{"adds its bias once", "linear", m2, []any{at(on{s1}, 3, 4), at(on{s1}, 2, 4), at(on{r}, 2)}, on{r}, []string{"all_reduce"}},
		{"shards that do not line up", "reshape", m2, []any{at(on{s0}, 5, 2), []int{-1}}, on{s0}, []string{"all_to_all"}},
		{"of everything, with an empty shard", "max", kit.Mesh(3), []any{at(on{s0}, 2)}, on{r}, []string{"all_reduce"}},
		{"of everything", "min", m2x3, []any{at(on{s0, s1}, 5, 2)}, on{r, r}, []string{"all_reduce", "all_reduce"}},
	})
}

func TestASumIsReducedOnceAndKeepsItsPlacements(t *testing.T) {
	scope, trace := kit.Traced(t)
	sum := kit.Pending(kit.Vector(3, -1), kit.Vector(-5, 4)).In(scope)
	kit.Holds(t, sum.Abs(), []float64{2, 3}, r)
	kit.Holds(t, sum.Add(kit.Vector(1, 1).Distribute(m2, s0)).Unshard().Reshard(m2, r), []float64{-1, 4}, r)
	kit.Holds(t, sum, []float64{-2, 3}, p)
	require.Equal(t, []string{"all_reduce", "all_gather"}, kit.Moves(trace))
}

func TestA0DResultIsReadWithoutACollective(t *testing.T) {
	scope, trace := kit.Traced(t)
	total := kit.Count(12).Distribute(m2, s0).In(scope).Sum()
	require.Equal(t, []string{"all_reduce"}, kit.Moves(trace))
	require.Equal(t, []float64{66, 76}, []float64{total.Item(), total.Add(10).Item()})
	require.Len(t, trace.Collectives(), 1)
}

func TestAnOpIsDefinedOnceForEachKindOfCall(t *testing.T) {
	multiply, defined := autograd.Lookup("multiply"), 0
	op := &autograd.Op{Name: "counted", Params: multiply.Params, Define: func(d *autograd.Def) {
		defined++
		multiply.Define(d)
	}}
	x := kit.Count(4)
	for i, args := range [][2]any{{x, 2.0}, {x, 2}, {x, math.Inf(1)}, {kit.Count(5), 2}, {x.Distribute(m2, s0), 2}, {x.Distribute(m4, s0), 2}} {
		for range 2 {
			autograd.Default.Apply(nil, op, bridge.PackAll([]any{kit.Inner(args[0].(*mc.Tensor)), args[1]}))
		}
		require.Equal(t, i+1, defined)
	}
	y := autograd.Default.Apply(nil, op, bridge.PackAll([]any{kit.Inner(kit.Count(4).Distribute(kit.Mesh(2), s0)), 3}))[0]
	kit.Holds(t, (*mc.Tensor)(y), []float64{0, 3, 6, 9}, s0)
	require.Equal(t, 6, defined)
}
