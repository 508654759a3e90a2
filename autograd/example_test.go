package autograd_test

import (
	"fmt"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"

	_ "github.com/meshcast/meshcast/ops"
)

// One record gives an op its validation, its sharding rule, its kernel and its gradient.
func ExampleOp() {
	cube := &autograd.Op{
		Name:   "cube",
		Params: []bridge.Param{{Name: "x", Kind: bridge.KindTensor}},
		Define: func(d *autograd.Def) {
			axes := autograd.Sequence(d.In(0).NDim())
			d.Out(tensor.Float64, d.In(0).Shape)
			d.Labels([][]int{axes}, axes)
			d.Kernel(func(l *dist.Local) {
				out := tensor.Data[float64](l.NewOut(0))
				for i, x := range tensor.ToSlice[float64](l.In[0]) {
					out[i] = x * x * x
				}
			})
			d.Grad(0, autograd.UsesIn(0), func(c *autograd.Call) *autograd.Tensor {
				return c.Mul(c.Mul(c.Grad, 3), c.Mul(c.In(0), c.In(0)))
			})
		},
	}

	s, mesh := autograd.Default, dist.NewMesh([]int{2}, []int{0, 1}, nil)
	x := s.Op("shard_tensor", s.Op("arange", 4.0), mesh, []dist.Placement{dist.Shard(0)})
	x.SetRequiresGrad(true)
	y := s.Apply(nil, cube, bridge.PackAll([]any{x}))[0]
	s.Backward(s.Op("sum", y), nil, autograd.GradOptions{})
	fmt.Println(tensor.ToSlice[int](s.Read("example", y)), y.Spec().Placements)
	fmt.Println(tensor.ToSlice[int](s.Read("example", x.Grad())))
	// Output:
	// [0 1 8 27] [Shard(0)]
	// [0 3 12 27]
}
