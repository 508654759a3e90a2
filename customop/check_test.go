package customop_test

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/customop"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/sample"
	kit "github.com/meshcast/meshcast/internal/testkit"
	"github.com/meshcast/meshcast/tensor"
)

type tensors = []*mc.Tensor

var floatDTypes = []mc.DType{mc.Float64, mc.Float32, mc.Float16, mc.BFloat16}

func normal(dtype mc.DType, shape ...int) *mc.Tensor {
	return mc.Randn(shape, mc.WithDType(dtype), mc.WithGenerator(mc.NewGenerator(uint64(len(shape)))))
}

func one(fn func(x *mc.Tensor) *mc.Tensor) func(...*mc.Tensor) tensors {
	return func(in ...*mc.Tensor) tensors { return tensors{fn(in[0])} }
}

func requireMismatch(t *testing.T, err error, parts ...string) {
	t.Helper()
	var mismatch *mc.Mismatch
	require.ErrorAs(t, err, &mismatch)
	for _, part := range parts {
		require.ErrorContains(t, err, part)
	}
}

func TestCheckPassesRightOpsInEveryFloatDType(t *testing.T) {
	for _, dtype := range floatDTypes {
		x, w := normal(dtype, 5, 7), normal(dtype, 7)
		require.NoError(t, mc.CheckOp(mc.NewCustomOp(rowScale()).CallAll, x, w), dtype)
		require.NoError(t, mc.CheckOp(mc.NewCustomOp(rowDot()).CallAll, x, w), dtype)
	}
}

func TestCheckCatchesAWrongSplit(t *testing.T) {
	for _, dtype := range floatDTypes {
		softmax := mc.NewCustomOp(mc.CustomOpDef{
			Name: "softmax", Inputs: []string{"x"}, Signature: "bh->bh", Split: "bh",
			Kernel: func(in tensors) tensors { return tensors{in[0].Softmax()} },
		})
		requireMismatch(t, mc.CheckOp(softmax.CallAll, normal(dtype, 5, 7)), "input 0 as [Shard(1)] on mesh [0, 1]", "result 0 is", "at index (0, ")
	}
}

func TestCheckCatchesAMeanDeclaredAsASum(t *testing.T) {
	def := rowDot()
	def.Kernel, def.Backward = func(in tensors) tensors { return tensors{in[0].Mul(in[1]).Mean(mc.WithAxis(1))} }, nil
	requireMismatch(t, mc.CheckOp(mc.NewCustomOp(def).CallAll, normal(mc.Float32, 5, 7), normal(mc.Float32, 7)), "result 0 is")
}

func TestCheckReportsAKernelThatFailsOnEmptyPieces(t *testing.T) {
	op := mc.NewCustomOp(mc.CustomOpDef{
		Name: "fussy", Inputs: []string{"x"}, Signature: "b->b", Split: "b",
		Kernel: func(in tensors) tensors { return tensors{in[0].Add(in[0].Max().Mul(0))} },
	})
	err := mc.CheckOp(op.CallAll, kit.Vector(1, 2))
	requireMismatch(t, err, "[Shard(0)] on mesh [0, 1, 2]", "no largest element")
	require.ErrorIs(t, err, mc.ErrValue)
}

// checkPlanted checks an op of one vector, whose only signature is the given one.
func checkPlanted(x autograd.Sample, length int, in, out dist.Placement, kernel func(x []float64) []float64) error {
	c := sample.Case{Values: []any{x}, Op: &autograd.Op{Name: "planted", Params: []bridge.Param{{Name: "x"}}, Define: func(d *autograd.Def) {
		d.Out(d.In(0).DType, tensor.Shape{length})
		d.Rule.Signatures = []dist.Signature{{In: dist.Placements{in}, Out: dist.Placements{out}}}
		d.Kernel(func(l *dist.Local) {
			l.Copy(l.NewOut(0), tensor.FromSlice(l.Stream, kernel(tensor.ToSlice[float64](l.In[0])), tensor.Shape{length}))
		})
		d.Constant()
	}}}
	return customop.Check(autograd.Default, "planted", c, c.Inputs(autograd.Default))
}

func TestCheckCatchesFalseLinearity(t *testing.T) {
	abs := func(x []float64) []float64 { return []float64{math.Abs(x[0])} }
	median := func(x []float64) []float64 { return slices.Sorted(slices.Values(x))[3:4] }
	for _, dtype := range []mc.DType{mc.Float32, mc.Int32} {
		positive := autograd.Sample{Shape: tensor.Shape{7}, DType: dtype, Low: 1, High: 50}
		requireMismatch(t, checkPlanted(positive, 1, kit.P, kit.P, abs), "planted: with input 0 as [Partial()]")
		requireMismatch(t, checkPlanted(positive, 1, kit.P, kit.P, median), "[Partial()]")
		require.NoError(t, checkPlanted(positive, 2, kit.P, kit.P, func(x []float64) []float64 { return x[2:4] }))
	}
}

func TestCheckCatchesARuleThatOnlyRankZeroGetsRight(t *testing.T) {
	first := func(x []float64) []float64 { return x[:1] }
	requireMismatch(t, checkPlanted(autograd.Sample{Shape: tensor.Shape{12}}, 1, kit.S0, kit.R, first), "ranks 0 and 1 compute different replicas")
}

// cube computes in float32 and returns the given dtype, or with none, its input's. Its gradient is off by a factor.
func cube(returns mc.DType, factor float64) *mc.CustomOp {
	return mc.NewCustomOp(mc.CustomOpDef{
		Name: "cube", Inputs: []string{"x"}, Signature: "b->b", Split: "b",
		Kernel: func(in tensors) tensors {
			y := in[0].AsType(mc.Float32).Pow(3).Add(10)
			if returns == 0 {
				y = y.AsType(in[0].DType())
			}
			return tensors{y}
		},
		Backward: func(g, in tensors) tensors { return tensors{g[0].Mul(in[0].Square()).Mul(3 * factor)} },
	})
}

func TestCheckJudgesGradientsOfFloat32Kernels(t *testing.T) {
	for _, returns := range []mc.DType{mc.Float32, 0} {
		x := normal(mc.Float32, 300)
		require.NoError(t, mc.CheckOp(cube(returns, 1).CallAll, x))
		requireMismatch(t, mc.CheckOp(cube(returns, 1.02).CallAll, x), "the gradient of input 0", "finite differences")
	}
}

func TestCheckCatchesWrongGradients(t *testing.T) {
	for name, wrong := range map[string]func(right *mc.Tensor) *mc.Tensor{
		"slightly off": func(right *mc.Tensor) *mc.Tensor { return right.Mul(1.0001) },
		"missing":      func(*mc.Tensor) *mc.Tensor { return nil },
		"NaN":          func(right *mc.Tensor) *mc.Tensor { return right.Mul(math.NaN()) },
		"one element":  func(right *mc.Tensor) *mc.Tensor { return right.Mul(kit.Vector(1, 1, 1, 1, 2, 1, 1)) },
	} {
		t.Run(name, func(t *testing.T) {
			def := rowScale()
			def.Backward = func(g, in tensors) tensors {
				right := rowScale().Backward(g, in)
				return tensors{right[0], wrong(right[1])}
			}
			op, x, w := mc.NewCustomOp(def), normal(mc.Float32, 5, 7), normal(mc.Float32, 7)
			requireMismatch(t, mc.CheckOp(op.CallAll, x, w), "with dense inputs, the gradient of input 1")
			require.NoError(t, mc.CheckOp(op.CallAll, x.RequireGrad(), w), "only the inputs that require a gradient count")
		})
	}
}

func TestCheckCatchesAGradientThatIsWrongOnlyWhenSharded(t *testing.T) {
	def := rowScale()
	def.Backward = func(g, in tensors) tensors {
		right := rowScale().Backward(g, in)
		return tensors{right[0], right[1].Div(len(g[0].LocalShards()))}
	}
	requireMismatch(t, mc.CheckOp(mc.NewCustomOp(def).CallAll, normal(mc.Float32, 5, 7), normal(mc.Float32, 7)),
		"on mesh [0, 1], the gradient of input 1", "the dense run gives")
}

func TestCheckCatchesOtherDifferences(t *testing.T) {
	for problem, change := range map[string]func(x *mc.Tensor) *mc.Tensor{
		"has shape (1, 2)":  func(x *mc.Tensor) *mc.Tensor { return x.Reshape(1, 2) },
		"has dtype float32": func(x *mc.Tensor) *mc.Tensor { return x.AsType(mc.Float32) },
		"is NaN":            func(x *mc.Tensor) *mc.Tensor { return x.Mul(math.NaN()) },
		"is 1.5":            func(x *mc.Tensor) *mc.Tensor { return x.Add(0.5) },
		"input 0 was changed": func(x *mc.Tensor) *mc.Tensor {
			return x.Update(0)
		},
	} {
		requireMismatch(t, mc.CheckOp(one(func(x *mc.Tensor) *mc.Tensor {
			if x.IsDist() {
				return change(x)
			}
			return x
		}), kit.Vector(1, 1e30)), problem)
	}
}

func TestCheckCatchesAKernelThatWritesToItsPiece(t *testing.T) {
	op := mc.NewCustomOp(mc.CustomOpDef{Name: "scribble", Inputs: []string{"x"}, Kernel: func(in tensors) tensors {
		tensor.Data[float64](kit.Inner(in[0]).Value().Shard(0))[0]++
		return in
	}})
	x := kit.Vector(1, 2)
	requireMismatch(t, mc.CheckOp(op.CallAll, x), "input 0 was changed")
	kit.Holds(t, x, []float64{1, 2})
}

func TestCheckAcceptsKinksStepsAndNonFiniteValues(t *testing.T) {
	x := kit.Vector(0, 1, 1, 1, -2, 0.1)
	for _, fn := range []func(*mc.Tensor) *mc.Tensor{
		(*mc.Tensor).ReLU, (*mc.Tensor).Abs, (*mc.Tensor).Sign,
		func(x *mc.Tensor) *mc.Tensor { return x.Max() },
		func(x *mc.Tensor) *mc.Tensor { return x.Equal(0.1) },
	} {
		require.NoError(t, mc.CheckOp(one(fn), x))
	}
	require.NoError(t, mc.CheckOp(one((*mc.Tensor).Neg), kit.Vector(math.NaN(), math.Inf(1), math.MaxFloat64, 1)))
	require.NoError(t, mc.CheckOp(one((*mc.Tensor).Neg), mc.FromSlice([]int8{127, -128, 0})))
	require.NoError(t, mc.CheckOp(one((*mc.Tensor).Exp), mc.Scalar(0.5)))
}

func TestCheckReplaysTheDefaultGeneratorAndLeavesItInPlace(t *testing.T) {
	mc.ManualSeed(5)
	want := kit.Floats(mc.Rand([]int{3}))
	mc.ManualSeed(5)
	require.NoError(t, mc.CheckOp(one(func(x *mc.Tensor) *mc.Tensor { return x.Mul(mc.Rand(x.Shape())) }), normal(mc.Float32, 5, 2)))
	require.Equal(t, want, kit.Floats(mc.Rand([]int{3})))
}

func TestCheckIgnoresAndKeepsTheCallersState(t *testing.T) {
	scope, trace := kit.Traced(t, mc.NoGrad(), mc.ConversionPolicy(mc.PolicyError))
	x, w := normal(mc.Float32, 2, 512).Distribute(kit.Mesh(2), kit.S0).RequireGrad(), normal(mc.Float32, 512)
	require.NoError(t, mc.CheckOp(mc.NewCustomOp(rowScale()).CallAll, x.In(scope), w))
	requireMismatch(t, mc.CheckOp(cube(0, 2).CallAll, w.In(scope)))
	require.Nil(t, x.Grad())
	require.Zero(t, trace.Launches())
}

func TestCheckReturnsTheDenseRunsOwnError(t *testing.T) {
	require.ErrorIs(t, mc.CheckOp(mc.NewCustomOp(rowScale()).CallAll, kit.Count(2, 3), kit.Count(2)), mc.ErrValue)
	require.ErrorIs(t, mc.CheckOp(one((*mc.Tensor).Neg), nil), mc.ErrType)
	require.ErrorIs(t, mc.CheckOp(nil), mc.ErrType)
	require.ErrorIs(t, mc.CheckOp(func(...*mc.Tensor) tensors { return nil }, kit.Count(2)), mc.ErrType)
}
