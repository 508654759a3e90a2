package meshcast_test

import (
	"fmt"
	"os"
	"path/filepath"

	mc "github.com/meshcast/meshcast"
)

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
