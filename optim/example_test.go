package optim_test

import (
	"fmt"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/optim"
	"github.com/meshcast/meshcast/tensor"

	_ "github.com/meshcast/meshcast/ops"
)

// Adam's first step moves each weight by the learning rate. The moments are cut, and the weights are not.
func ExampleOptimizer_Shard() {
	s, mesh := autograd.Default, dist.NewMesh([]int{2}, []int{0, 1}, []string{"dp"})
	w := s.NewParameter(s.Op("ones", 4), true)
	adam := optim.New(optim.Adam)
	adam.AddGroup(s, []*autograd.Tensor{w}, optim.Adam.Defaults())
	adam.Shard(s, optim.NewStage(1, mesh, "dp"))

	s.Backward(s.Op("sum", w), nil, autograd.GradOptions{})
	adam.Step(s)
	fmt.Printf("%.3f %v\n", tensor.ToSlice[float32](s.Read("example", w)), w.Spec().Placements)
	for _, entry := range adam.State(s) {
		if entry.Key == "exp_avg" {
			fmt.Println(entry.Name(), entry.Tensor.Spec().Placements)
		}
	}
	// Output:
	// [0.999 0.999 0.999 0.999] [Replicate()]
	// state.0.exp_avg [Shard(0)]
}

func ExampleWarmupCosine() {
	schedule := optim.WarmupCosine{WarmupSteps: 10, TotalSteps: 110, MinRatio: 0.1}
	fmt.Printf("%.2f %.2f %.2f\n", schedule.Factor(10), schedule.Factor(60), schedule.Factor(110))
	// Output: 1.00 0.55 0.10
}
