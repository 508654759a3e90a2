package nn_test

import (
	"fmt"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/nn"
	"github.com/meshcast/meshcast/tensor"

	_ "github.com/meshcast/meshcast/ops"
)

func ExampleParallelize() {
	s, mesh := autograd.Default, dist.NewMesh([]int{2}, []int{0, 1}, []string{"tp"})
	weight, bias := nn.LinearWeights(s, 4, 6, true, tensor.Float32)
	down := nn.Module{Name: "mlp.down", Kind: nn.KindLinear, Parameters: []nn.Named{{Name: "weight", Tensor: weight}, {Name: "bias", Tensor: bias}}}
	nn.Parallelize(s, []nn.Module{down}, mesh, "tp", map[string]nn.Style{"*.down": nn.RowWise})
	fmt.Println(weight.Spec().Placements, bias.Spec().Placements)
	// Output: [Shard(1)] [Replicate()]
}

func ExampleClipGradNorm() {
	s := autograd.Default
	w := s.NewParameter(s.Op("zeros", 4), true)
	s.SetGrad(w, s.Op("full", 4, 3.0))
	norm := nn.ClipGradNorm(s, []*autograd.Tensor{w}, 1, 2, false)
	fmt.Printf("%.2f %.2f\n", norm, tensor.ToSlice[float32](s.Read("example", w.Grad())))
	// Output: 6.00 [0.50 0.50 0.50 0.50]
}
