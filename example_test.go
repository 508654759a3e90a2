package meshcast_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	mc "github.com/meshcast/meshcast"
)

func Example() {
	mesh := mc.NewMesh([]int{2}, "dp")
	x := mc.FromSlice([]float32{1, 2, 3, 4, 5, 6}, 3, 2).Distribute(mesh, mc.Shard(0))
	w := mc.FromSlice([]float32{10, 1}).RequireGrad()

	loss := x.MatMul(w).Sum()
	loss.Backward()
	fmt.Println(loss.Item(), mc.Values[float32](w.Grad()), w.Grad().IsDist())
	// Output: 102 [9 12] false
}

func ExampleTensor_LocalShards() {
	shards := mc.Arange(5).Distribute(mc.NewMesh([]int{4}), mc.Shard(0)).LocalShards()
	for rank := range len(shards) {
		fmt.Println(rank, mc.Values[int](shards[rank]))
	}
	// Output:
	// 0 [0 1]
	// 1 [2 3]
	// 2 [4]
	// 3 []
}

func ExampleTraced() {
	trace := mc.NewTrace()
	scope := mc.NewScope(mc.Traced(trace))
	defer scope.Close()

	x := mc.Ones([]int{4}).Distribute(mc.NewMesh([]int{2}, "dp"), mc.Shard(0)).In(scope)
	x.Add(mc.Ones([]int{4})).Sum()
	conversion, collective := trace.Conversions()[0], trace.Collectives()[0]
	fmt.Println(conversion.Op, "converted", conversion.Argument)
	fmt.Println(collective.Op, "ran an", collective.Kind, "on", collective.MeshDim)
	// Output:
	// add converted x2
	// sum ran an all_reduce on dp
}

func ExampleTry() {
	x := mc.Ones([]int{4}).Distribute(mc.NewMesh([]int{2}), mc.Shard(0))
	y := x.Reshard(mc.NewMeshOfRanks([]int{2, 3}, []int{2}), mc.Replicate())
	err := mc.Try(func() { x.Add(y) })
	fmt.Println(errors.Is(err, mc.ErrMesh), err)
	// Output: true Add: x1 is on mesh [0, 1] but x2 is on mesh [2, 3]; move one of them with Reshard
}

func ExampleCheckOp() {
	def := mc.CustomOpDef{
		Name: "center", Inputs: []string{"x"}, Signature: "bh->bh", Split: "b",
		Kernel: func(in []*mc.Tensor) []*mc.Tensor {
			return []*mc.Tensor{in[0].Sub(in[0].Mean(mc.WithAxis(1), mc.WithKeepDims(true)))}
		},
	}
	x := mc.FromSlice([]float32{1, 3}, 1, 2)
	fmt.Println(mc.CheckOp(mc.NewCustomOp(def).CallAll, x))

	def.Split = "bh" // Wrong: a rank needs whole rows.
	fmt.Println(mc.CheckOp(mc.NewCustomOp(def).CallAll, x))
	// Output:
	// <nil>
	// CheckOp: with input 0 as [Shard(1)] on mesh [0, 1], result 0 is 0 at index (0, 0), but the dense run gives -1 (2 of 2 elements differ)
}

func ExampleCompile() {
	w := mc.FromSlice([]float32{1, 2, 3, 4}, 2, 2)
	model := mc.Compile(func(in []*mc.Tensor, _ []*mc.KVCache) []*mc.Tensor {
		x := in[0]
		return []*mc.Tensor{x.MatMul(w.In(x.Scope()).T()).ReLU()}
	})
	model.Call(mc.Ones([]int{1, 2}))
	w.Update(w.Mul(10))
	fmt.Println(mc.Values[float32](model.Call(mc.Ones([]int{1, 2}))[0]), model.OpCounts())
	// Output: [30 70] map[matmul:1 relu:1]
}

func ExampleTensor_Visualize() {
	mesh := mc.NewMesh([]int{2, 2}, "dp", "tp")
	fmt.Println(mc.Ones([]int{5, 4}).Distribute(mesh, mc.Shard(0), mc.Shard(1)).Visualize())
	// Output:
	// float32 (5, 4) as [Shard(0), Shard(1)] on mesh [[0, 1], [2, 3]] with dims ["dp" "tp"]
	//         [:, 0:2]   [:, 2:4]
	//       +----------+----------+
	// [0:3] | rank 0   | rank 1   |
	//       +----------+----------+
	// [3:5] | rank 2   | rank 3   |
	//       +----------+----------+
}

func ExampleTrace_Save() {
	trace := mc.NewTrace()
	scope := mc.NewScope(mc.Traced(trace))
	defer scope.Close()
	mc.Arange(4).Distribute(mc.NewMesh([]int{2}), mc.Shard(0)).In(scope).Sum()

	folder, _ := os.MkdirTemp("", "timeline")
	defer func() { _ = os.RemoveAll(folder) }()
	fmt.Println(trace.Save(filepath.Join(folder, "step.json")))
	// Output: <nil>
}

func ExampleEinsum() {
	x := mc.Arange(6).Reshape(2, 3).Distribute(mc.NewMesh([]int{2}), mc.Shard(1))
	gram := mc.Einsum("ik,jk->ij", x, x)
	fmt.Println(mc.Values[int](gram), gram.Placements())
	// Output: [5 14 14 50] [Partial()]
}

func ExampleTensor_TopK() {
	x := mc.FromSlice([]float32{3, 9, 1, 9, 4}).Distribute(mc.NewMesh([]int{2}), mc.Shard(0))
	values, indices := x.TopK(3)
	fmt.Println(mc.Values[float32](values), mc.Values[int](indices), x.ArgMax().Item())
	// Output: [9 9 4] [1 3 4] 1
}

func ExampleTensor_CumulativeSum() {
	sums := mc.Arange(5).Distribute(mc.NewMesh([]int{3}), mc.Shard(0)).CumulativeSum()
	fmt.Println(mc.Values[int](sums), sums.Placements())
	// Output: [0 1 3 6 10] [Shard(0)]
}

func ExampleResultType() {
	fmt.Println(mc.ResultType(mc.Int8, mc.Scalar[uint8](1), 300), mc.Int8.CanCast(mc.Uint64), mc.Float16.Limits().Max)
	// Output: int16 false 65504
}

func ExampleBroadcastShapes() {
	fmt.Println(mc.BroadcastShapes([]int{5, 1}, []int{2, 1, 3}))
	// Output: [2 5 3]
}

func ExampleTensor_At() {
	x := mc.Arange(12).Reshape(4, 3).Distribute(mc.NewMesh([]int{2}), mc.Shard(0))
	corner := x.At(mc.From(1), mc.All().Step(-2))
	fmt.Println(mc.Values[int64](corner), corner.Placements())
	fmt.Println(mc.Values[int64](x.At([]int{3, 0}, -1)), x.At(mc.Ellipsis, mc.NewAxis).Shape())
	// Output:
	// [5 3 8 6 11 9] [Shard(0)]
	// [11 2] [4 3 1]
}

func ExampleTensor_Set() {
	x := mc.Zeros([]int{2, 3}, mc.On(mc.NewMesh([]int{2}), mc.Shard(1)))
	x.Set(7, 0, mc.To(2)).Set(-1, 1, []bool{true, false, true})
	for i, row := range x.Rows() {
		fmt.Println(i, mc.Values[float32](row), row.Placements())
	}
	// Output:
	// 0 [7 7 0] [Shard(0)]
	// 1 [-1 0 -1] [Shard(0)]
}

func ExampleFromLocal() {
	pieces := mc.Arange(7).SplitAt([]int{4})
	x := mc.FromLocal(map[int]*mc.Tensor{0: pieces[0], 1: pieces[1]}, mc.NewMesh([]int{2}), mc.Shard(0))
	fmt.Println(x.Shape(), mc.Values[int64](x))
	// Output: [7] [0 1 2 3 4 5 6]
}

func ExampleLocalMap() {
	x := mc.Arange(12.0, mc.On(mc.NewMesh([]int{2}), mc.Shard(0)))
	w := mc.Ones([]int{1})
	w.SetRequiresGrad(true)
	weightedSum := mc.LocalMap{
		Fn:  func(pieces []*mc.Tensor) []*mc.Tensor { return []*mc.Tensor{pieces[0].Mul(pieces[1]).Sum()} },
		Out: [][]mc.Placement{{mc.Partial()}},
	}
	total := weightedSum.Apply(x, w)[0]
	total.Backward()
	fmt.Println(total.Item(), w.Grad().Item())
	// Output: 66 66
}

func ExampleRecompute() {
	w := mc.Ones([]int{4})
	w.SetRequiresGrad(true)
	noisy := mc.Recompute(func([]*mc.Tensor) []*mc.Tensor { return []*mc.Tensor{w.Mul(mc.Rand([]int{4}))} })[0]
	noisy.Sum().Backward()
	fmt.Println(mc.Values[bool](w.Grad().Equal(noisy)))
	// Output: [true true true true]
}
