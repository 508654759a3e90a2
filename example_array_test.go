package meshcast_test

import (
	"fmt"

	mc "github.com/meshcast/meshcast"
)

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
