package draw_test

import (
	"fmt"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/dist/draw"
	"github.com/meshcast/meshcast/tensor"
)

func ExampleNew() {
	mesh := dist.NewMesh([]int{2}, []int{0, 1}, []string{"dp"})
	fmt.Println(draw.New(dist.DenseSpec(tensor.Float32, tensor.Shape{5, 4}).On(mesh, dist.Placements{dist.Shard(0)})))
	// Output:
	// float32 (5, 4) as [Shard(0)] on mesh [0, 1] with dims ["dp"]
	//         [:, 0:4]
	//       +----------+
	// [0:3] | rank 0   |
	//       +----------+
	// [3:5] | rank 1   |
	//       +----------+
}
