package meshcast_test

import (
	"fmt"

	mc "github.com/meshcast/meshcast"
)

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
