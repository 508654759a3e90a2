package goapi

import (
	"bytes"
	"log"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
)

func logOf(t *testing.T) *bytes.Buffer {
	t.Helper()
	var logged bytes.Buffer
	log.SetOutput(&logged)
	t.Cleanup(func() { log.SetOutput(os.Stderr) })
	return &logged
}

// optimizing returns an optimizer of a weight of 1, and a function that takes steps and reads the weight.
func optimizing(algorithm mc.Algorithm, options mc.OptimizerOptions) (*mc.Optimizer, func(gradients ...float64) float64) {
	w := mc.FromSlice([]float64{1}, 1)
	w.SetRequiresGrad(true)
	optimizer := mc.NewOptimizer(algorithm, []*mc.Tensor{w}, options)
	return optimizer, func(gradients ...float64) float64 {
		for _, gradient := range gradients {
			optimizer.ZeroGrad()
			w.Mul(gradient).Sum().Backward()
			optimizer.Step()
		}
		return w.Item()
	}
}

func TestAFieldThatIsLeftOutGivesNoNaN(t *testing.T) {
	logged := logOf(t)
	optimizer, step := optimizing(mc.Adam, mc.OptimizerOptions{LR: 0.1})
	optimizer.SetLR(0.5)
	require.Equal(t, 1.0, step(0))
	require.InDelta(t, 0.5, step(3), 1e-8)
	require.Equal(t, 1, strings.Count(logged.String(), "as if they were left out"))

	zeros, gain := mc.Zeros([]int{1, 2}), mc.Ones([]int{2})
	require.Equal(t, []float32{0, 0}, mc.Values[float32]((&mc.LayerNorm{Weight: gain}).Forward(zeros)))
	require.Equal(t, []float32{0, 0}, mc.Values[float32]((&mc.RMSNorm{Weight: gain}).Forward(zeros)))
}

func TestAnotherAlgorithmsOptionsGetOneWarning(t *testing.T) {
	logged := logOf(t)
	optimizer, _ := optimizing(mc.SGD, mc.Adam.Defaults())
	optimizer.SetLR(1)
	options := mc.Adam.Defaults()
	options.Momentum = 0.9
	optimizing(mc.Adam, options)
	require.Equal(t, 1, strings.Count(logged.String(), "serve only Adam"))
	require.Equal(t, 1, strings.Count(logged.String(), "serve only SGD"))
}

func TestACheckpointKnowsItsKindOfDecay(t *testing.T) {
	options := mc.Adam.Defaults()
	options.LR, options.WeightDecay = 0.1, 0.5
	for saver, loader := range map[mc.Algorithm]mc.Algorithm{mc.AdamW: mc.Adam, mc.Adam: mc.AdamW} {
		logged, folder := logOf(t), t.TempDir()
		saved, _ := optimizing(saver, options)
		loaded, step := optimizing(loader, loader.Defaults())
		require.NoError(t, mc.SaveState(mc.State{"optimizer": saved}, folder))
		require.NoError(t, mc.LoadState(mc.State{"optimizer": loaded}, folder))
		require.Contains(t, logged.String(), "the state is "+string(saver)+"'s")
		// PyTorch's AdamW gives this.
		require.InDelta(t, 0.7109817989781663, step(1, 2), 1e-12)
	}
}

func TestOptionsThatWereSavedWithoutDecayAsLoad(t *testing.T) {
	folder, options := t.TempDir(), mc.OptimizerOptions{}
	require.NoError(t, mc.SaveState(mc.State{"options": mc.State{
		"lr": 0.5, "weight_decay": 0.0, "maximize": false, "momentum": 0.0, "dampening": 0.0, "nesterov": false,
		"betas": [2]float64{}, "eps": 0.0, "amsgrad": false,
	}}, folder))
	require.NoError(t, mc.LoadState(mc.State{"options": &options}, folder))
	require.Equal(t, mc.OptimizerOptions{LR: 0.5}, options)
}

type residual struct {
	Norm     *mc.RMSNorm
	Up, Down *mc.Linear
}

type tower struct{ Layers []*residual }

// trainTower returns three losses, and the collectives of the last step by kind. With no mesh, it is the dense run.
func trainTower(mesh *mc.Mesh) (losses []float64, moved map[string]int) {
	mc.ManualSeed(0)
	model := &tower{}
	for range 5 {
		model.Layers = append(model.Layers, &residual{mc.NewRMSNorm(4), mc.NewLinear(4, 7, true), mc.NewLinear(7, 4, true)})
	}
	optimizer, batch := mc.NewOptimizer(mc.SGD, mc.Parameters(model), mc.OptimizerOptions{LR: 0.1}), mc.Randn([]int{5, 4})
	// Listing a part of the model does not make the parameters forget the whole.
	mc.Parameters(model.Layers[1].Up)
	if mesh != nil {
		stage := mc.NewShardingStage(3, mesh, "dp")
		stage.BucketMB = 1e-6
		optimizer.Shard(stage)
		batch = batch.Distribute(mesh, mc.Shard(0))
	}
	for range 3 {
		trace := mc.NewTrace()
		scope := mc.NewScope(mc.Traced(trace))
		x := batch.In(scope)
		for _, layer := range model.Layers {
			x = x.Add(layer.Down.Forward(layer.Up.Forward(layer.Norm.Forward(x)).GELU()))
		}
		loss := x.Square().Mean()
		loss.Backward()
		optimizer.Step(mc.Traced(trace))
		optimizer.ZeroGrad()
		losses, moved = append(losses, loss.Item()), map[string]int{}
		scope.Close()
		for _, c := range trace.Collectives() {
			moved[string(c.Kind)]++
		}
	}
	return losses, moved
}

func TestStage3GathersEachLayerInOneCollective(t *testing.T) {
	want, _ := trainTower(nil)
	got, moved := trainTower(mc.NewMesh([]int{3}, "dp"))
	assert.InEpsilonSlice(t, want, got, 1e-5)
	// Backward finds the last two layers still whole.
	assert.Equal(t, map[string]int{"all_gather": 5 + 3, "reduce_scatter": 5, "all_reduce": 1}, moved)
}
