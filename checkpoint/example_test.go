package checkpoint_test

import (
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"

	_ "github.com/meshcast/meshcast/ops"
)

// A file holds global values, whatever layout they had.
func ExampleSave() {
	folder, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = os.RemoveAll(folder) }()
	path := filepath.Join(folder, "model.safetensors")

	s, mesh := autograd.Default, dist.NewMesh([]int{2}, []int{0, 1}, nil)
	w := s.Op("shard_tensor", s.Op("arange", 3), mesh, []dist.Placement{dist.Shard(0)})
	checkpoint.Save(s, []checkpoint.Named{{Name: "w", Tensor: w}}, path, checkpoint.Options{})
	for _, each := range checkpoint.Load(s, path) {
		fmt.Println(each.Name, tensor.ToSlice[int](s.Read("example", each.Tensor)), each.Tensor.Spec().IsDist())
	}
	// Output: w [0 1 2] false
}
