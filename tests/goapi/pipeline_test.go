package goapi

import (
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
)

// skipper's first layer also gives its last, and its first activation crosses every cut.
type skipper struct{ First, Second, Third, Fourth *mc.Linear }

func newSkipper() *skipper {
	mc.ManualSeed(0)
	return &skipper{mc.NewLinear(6, 6, true), mc.NewLinear(6, 6, true), mc.NewLinear(6, 6, true), mc.NewLinear(6, 6, true)}
}

func (m *skipper) loss(batch []*mc.Tensor) *mc.Tensor {
	early := m.First.Forward(batch[0]).Tanh()
	late := m.Fourth.Forward(m.Third.Forward(m.Second.Forward(early).Tanh()).Tanh())
	return m.First.Forward(late.Add(early)).CrossEntropy(batch[1])
}

// paddedBatch ends in a micro-batch with no target.
func paddedBatch() []*mc.Tensor {
	return []*mc.Tensor{mc.Arange(42).AsType(mc.Float32).Sin().Reshape(7, 6), mc.FromSlice([]int64{1, -100, 5, 0, 3, -100, -100})}
}

func gradientsOf(model mc.Module) (all []float32) {
	for _, p := range mc.Parameters(model) {
		all = append(all, mc.Values[float32](p.Grad())...)
	}
	return all
}

func TestEveryScheduleGivesTheDenseGradients(t *testing.T) {
	dense := newSkipper()
	want := dense.loss(paddedBatch())
	want.Backward()
	for _, schedule := range []mc.PipelineSchedule{mc.GPipe, mc.OneFOneB, mc.Interleaved, mc.ZeroBubble} {
		model, cuts, mesh := newSkipper(), []string{"third"}, mc.NewMesh([]int{2, 2}, "pp", "tp")
		if schedule == mc.Interleaved {
			cuts = []string{"second", "third", "fourth"}
		}
		mc.Parallelize(model, mesh, "tp", mc.Plan{"second": mc.ColWiseParallel, "third": mc.RowWiseParallel})
		pipe := mc.NewPipeline(model, mesh, cuts, mc.PipelineOptions{Microbatches: 3, Schedule: schedule})
		require.InEpsilon(t, want.Item(), pipe.Step(model.loss, paddedBatch()...).Item(), 1e-5, schedule)
		require.InDeltaSlice(t, gradientsOf(dense), gradientsOf(model), 1e-6, schedule)
	}
}

func TestAStepThatFailsChangesNoGradient(t *testing.T) {
	model, calls := newSkipper(), 0
	pipe := mc.NewPipeline(model, mc.NewMesh([]int{2}, "pp"), []string{"third"}, mc.PipelineOptions{Microbatches: 3})
	pipe.Step(model.loss, paddedBatch()...)
	before := gradientsOf(model)
	require.ErrorContains(t, mc.Try(func() {
		pipe.Step(func(batch []*mc.Tensor) *mc.Tensor {
			if calls++; calls == 4 {
				return model.loss(batch).Reshape(5)
			}
			return model.loss(batch)
		}, paddedBatch()...)
	}), "Reshape")
	require.ErrorContains(t, mc.Try(func() {
		pipe.Step(func(batch []*mc.Tensor) *mc.Tensor { return model.loss(batch).Sqrt() }, paddedBatch()...)
	}), "mixes the rows")
	require.Equal(t, before, gradientsOf(model))
	require.ErrorContains(t, mc.Try(func() { mc.NewPipeline(newSkipper(), nil, []string{"fifth"}, mc.PipelineOptions{}) }), `"fifth"`)
}

// A user's kernel writes no state, so micro-batches may each run it.
func TestAPipelineCutsTheRowsOfACustomOp(t *testing.T) {
	double := mc.NewCustomOp(mc.CustomOpDef{
		Name: "double", Inputs: []string{"x"}, Signature: "bh->bh", Split: "b",
		Kernel:   func(in []*mc.Tensor) []*mc.Tensor { return []*mc.Tensor{in[0].Mul(2)} },
		Backward: func(grads, _ []*mc.Tensor) []*mc.Tensor { return []*mc.Tensor{grads[0].Mul(2)} },
	})
	dense, model, batch := newSkipper(), newSkipper(), paddedBatch()
	dense.loss([]*mc.Tensor{dense.First.Forward(batch[0]).Mul(2), batch[1]}).Backward()
	pipe := mc.NewPipeline(model, mc.NewMesh([]int{2}, "pp"), []string{"third"}, mc.PipelineOptions{Microbatches: 3})
	pipe.Step(func(piece []*mc.Tensor) *mc.Tensor {
		return model.loss([]*mc.Tensor{double.Call(model.First.Forward(piece[0])), piece[1]})
	}, batch...)
	require.InDeltaSlice(t, gradientsOf(dense), gradientsOf(model), 1e-6)
}
