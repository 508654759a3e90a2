package estimate

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/optim"
	"github.com/meshcast/meshcast/tensor"
)

type (
	scope = autograd.Scope
	value = autograd.Tensor
	step  = func(s *scope)
)

// noise leaves the default generator alone.
func noise(s *scope, shape ...int) *value { return op.Randn(s, shape, op.WithGenerator(random.New(1))) }

// trained is the workload that takes a function of some tensors forward and backward.
func trained(rate string, forward func(s *scope, x []*value) *value, shapes ...[]int) workload {
	return workload{rate, func(s *scope) step {
		var leaves []*value
		for _, shape := range shapes {
			leaves = append(leaves, noise(s, shape...))
			leaves[len(leaves)-1].SetRequiresGrad(true)
		}
		return differentiated(s, leaves, forward)
	}}
}

func differentiated(s *scope, leaves []*value, forward func(s *scope, x []*value) *value) step {
	y := forward(s, leaves)
	seed := s.MoveLike(noise(s, y.Spec().Shape...), y.Spec().On(y.Spec().Mesh, y.Spec().Placements.Reduced()))
	return func(s *scope) { s.Grad([]*value{forward(s, leaves)}, leaves, []*value{seed}, autograd.GradOptions{}) }
}

func adding(rate string, elements int) workload {
	return workload{rate, func(s *scope) step {
		a, b := noise(s, elements), noise(s, elements)
		return func(s *scope) { op.Add(s, a, b) }
	}}
}

// localMesh has ranks of this process, or nil if it has only one.
func localMesh() *dist.Mesh {
	ranks := make([]int, min(job.Here.RanksPerProcess, 4))
	for i := range ranks {
		ranks[i] = job.Here.Index*job.Here.RanksPerProcess + i
	}
	return dist.NewMesh([]int{len(ranks)}, ranks, nil)
}

func tinyLayers(s *scope, x []*value) *value {
	y := x[0]
	for range 8 {
		y = op.Add(s, op.Reshape(s, op.Tanh(s, op.Linear(s, y, x[1])), y.Spec().Shape), y)
	}
	return y
}

// narrowLayers has a weight for each layer, so that operands leave the cache before backward, as a model's do.
func narrowLayers(s *scope, x []*value) *value {
	y := x[0]
	for _, weight := range x[1:] {
		y = op.Add(s, y, op.Linear(s, op.LayerNorm(s, y, y.Spec().Shape[1:]), weight))
	}
	return y
}

func summing(rate string, mesh *dist.Mesh, elements int) workload {
	return workload{rate, func(s *scope) step {
		parts := op.ShardTensor(s, noise(s, mesh.Size(), elements), mesh, dist.Placements{dist.Shard(0)})
		return func(s *scope) {
			op.Reshard(s, op.Sum(s, parts, op.WithAxis(0)), mesh, dist.Placements{dist.Replicate()})
		}
	}}
}

// workloads come in the order in which their rates depend on each other. One uses the caller's empty optimizer.
func workloads(optimizer *optim.Optimizer) []workload {
	rows, images, heads := []int{1024, 512}, []int{8, 32, 32, 32}, []int{4, 8, 128, 64}
	narrow := []int{256, 256}
	ids := func(s *scope, limit int) *value {
		return op.RandInt(s, 0, limit, rows[:1], op.WithGenerator(random.New(1)))
	}
	all := []workload{
		trained(perOp, tinyLayers, []int{4, 8}, []int{8, 8}),
		adding(cacheBandwidth, 128<<10),
		adding(memoryBandwidth, 8<<20),
		trained(product, func(s *scope, x []*value) *value {
			return op.Linear(s, x[0], x[1])
		}, []int{1024, 1024}, []int{768, 1024}),
		trained(packing, narrowLayers, []int{1024, 256}, narrow, narrow, narrow, narrow, narrow, narrow),
		trained(attention, func(s *scope, x []*value) *value {
			return op.ScaledDotProductAttention(s, x[0], x[1], x[2], op.WithIsCausal(true))
		}, heads, heads, heads),
		trained(convolution, func(s *scope, x []*value) *value {
			return op.Conv2D(s, x[0], x[1], op.WithPaddingAny("same"))
		}, images, []int{64, 32, 3, 3}),
		trained("curve", func(s *scope, x []*value) *value { return op.GELU(s, x[0]) }, rows),
		trained("norm", func(s *scope, x []*value) *value {
			return op.LayerNorm(s, x[0], rows[1:], op.WithWeight(x[1]))
		}, rows, rows[1:]),
		trained("loss",
			func(s *scope, x []*value) *value { return op.CrossEntropy(s, x[0], ids(s, 2048)) }, []int{1024, 2048}),
		trained("draw",
			func(s *scope, x []*value) *value { return op.Dropout(s, x[0], op.WithGenerator(random.New(1))) }, rows),
		trained("window", func(s *scope, x []*value) *value { return op.MaxPool2D(s, x[0], []int{2, 2}) }, images),
		trained(lookup,
			func(s *scope, x []*value) *value { return op.Embedding(s, ids(s, 4096), x[0]) }, []int{4096, 512}),
		trained("checksum", func(s *scope, x []*value) *value {
			square := autograd.Func(func(x []*value) []*value { return []*value{op.Square(s, x[0])} })
			return s.Recompute(square, x)[0]
		}, rows),
		{"update", func(s *scope) step {
			weights := s.Own([]*value{s.NewParameter(noise(s, 4<<20), true)})[0]
			optimizer.AddGroup(s, []*value{weights}, optim.AdamW.Defaults())
			s.SetGrad(weights, noise(s, 4<<20))
			return optimizer.Step
		}},
	}
	if mesh := localMesh(); mesh.Size() > 1 {
		all = append(all, summing(perCopy, mesh, 8), workload{perKernel, func(s *scope) step {
			x := op.ShardTensor(s, noise(s, 4, 8), mesh, dist.Placements{dist.Shard(0)})
			x.SetRequiresGrad(true)
			return differentiated(s, []*value{x}, func(s *scope, x []*value) *value {
				return tinyLayers(s, []*value{x[0], op.Ones(s, []int{8, 8}, op.WithDType(tensor.Float32))})
			})
		}})
	}
	if job.Here.Count > 1 {
		ranks := make([]int, job.Here.Count)
		for i := range ranks {
			ranks[i] = i * job.Here.RanksPerProcess
		}
		mesh := dist.NewMesh([]int{len(ranks)}, ranks, nil)
		all = append(all, summing(latency, mesh, 8), summing(linkBandwidth, mesh, 2<<20))
	}
	return all
}
