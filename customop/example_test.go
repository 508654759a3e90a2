package customop_test

import (
	"fmt"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/customop"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"

	_ "github.com/meshcast/meshcast/ops"
)

// A summed label may be sharded, and the ranks' results are then added.
func ExampleDeclare() {
	total := customop.Declare(customop.Declaration{Name: "total", Inputs: []string{"x"}, Signature: "n->", Summed: "n"})
	code := customop.Implementation{Fill: func(in, out []tensor.Dense) {
		for _, x := range tensor.Data[int64](in[0]) {
			tensor.Data[int64](out[0])[0] += x
		}
	}}

	s, mesh := autograd.Default, dist.NewMesh([]int{2}, []int{0, 1}, nil)
	x := s.Op("shard_tensor", s.Op("arange", 5), mesh, []dist.Placement{dist.Shard(0)})
	fmt.Println(s.Item("example", total.Apply(s, code, bridge.PackAll([]any{x}))[0]))
	// Output: 10
}
