package dist_test

import (
	"fmt"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

func ExampleContext_Reshard() {
	var c dist.Context
	defer c.Stream.Close()
	mesh := dist.NewMesh([]int{2}, []int{0, 1}, []string{"dp"})
	whole := dist.FromDense(tensor.FromSlice(&c.Stream, []int64{0, 1, 2, 3, 4}, tensor.Shape{5})).Replicate(mesh)
	cut := c.Reshard(whole, whole.Spec.On(mesh, dist.Placements{dist.Shard(0)}))
	fmt.Println(tensor.ToSlice[int64](cut.Shard(0)), tensor.ToSlice[int64](cut.Shard(1)))
	// Output: [0 1 2] [3 4]
}

// In a matrix product whose left factor is cut along the summed axis, the right one follows it.
func ExampleSolve() {
	const row, column, summed = 0, 1, 2
	mesh := dist.NewMesh([]int{2}, []int{0, 1}, []string{"tp"})
	matrix := dist.DenseSpec(tensor.Float32, tensor.Shape{8, 8})
	product := dist.Problem{
		Mesh:   mesh,
		In:     []*dist.Spec{matrix.On(mesh, dist.Placements{dist.Shard(1)}), matrix.ReplicatedOn(mesh)},
		Pinned: []bool{false, false},
		Out:    []*dist.Spec{matrix},
	}
	product.Rule.AddLabels([][]int{{row, summed}, {summed, column}}, [][]int{{row, column}})
	plan := dist.Solve(&product)
	fmt.Println(plan.In[0].Placements, plan.In[1].Placements, plan.Out[0].Placements)
	// Output: [Shard(1)] [Shard(0)] [Partial()]
}
