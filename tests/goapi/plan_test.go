package goapi

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
)

type lookup struct {
	Table *mc.Embedding
	Head  *mc.Linear
}

func newLookup() (*lookup, []*mc.Tensor) {
	mc.ManualSeed(0)
	model := &lookup{mc.NewEmbedding(1<<16, 64), mc.NewLinear(64, 10, true)}
	return model, []*mc.Tensor{mc.RandInt(0, 1<<16, []int{512}), mc.RandInt(0, 10, []int{512})}
}

func (m *lookup) loss(batch []*mc.Tensor) *mc.Tensor {
	return m.Head.Forward(m.Table.Forward(batch[0])).CrossEntropy(batch[1])
}

func (m *lookup) step(optimizer *mc.Optimizer, batch []*mc.Tensor, options ...mc.ScopeOption) *mc.Tensor {
	scope := mc.NewScope(options...)
	defer scope.Close()
	optimizer.ZeroGrad()
	loss := m.loss([]*mc.Tensor{batch[0].In(scope), batch[1].In(scope)})
	loss.Backward()
	optimizer.Step(options...)
	return loss.Keep()
}

func TestAPlanTrainsAsTheDenseModelDoesAndAnEstimateChangesNothing(t *testing.T) {
	cluster, path := mc.ClusterPreset("a100", 1), filepath.Join(t.TempDir(), "plan.json")
	dense, whole := newLookup()
	model, batch := newLookup()
	_, err := mc.AutoPlan(model, model.loss, batch, mc.PlanOptions{Ranks: 2, Cluster: cluster, Memory: 1})
	require.ErrorContains(t, err, "the least that would")
	found, err := mc.AutoPlan(model, model.loss, batch, mc.PlanOptions{Ranks: 6, Cluster: cluster})
	require.NoError(t, err)
	require.NoError(t, found.Save(path))
	plan, err := mc.LoadPlan(path)
	require.NoError(t, err)
	require.ErrorContains(t, plan.Apply(model.Head, nil), "table.weight")

	plain := mc.NewOptimizer(mc.AdamW, mc.Parameters(dense), mc.AdamW.Defaults())
	optimizer := mc.NewOptimizer(mc.AdamW, mc.Parameters(model), mc.AdamW.Defaults())
	require.NoError(t, plan.Apply(model, optimizer))
	batch = plan.ShardBatch(batch...)
	for range 3 {
		estimate := mc.EstimateStep(cluster, func(*mc.Scope) { model.step(optimizer, batch) })
		trace := mc.NewTrace()
		loss := model.step(optimizer, batch, mc.Traced(trace))
		require.InDelta(t, dense.step(plain, whole).Item(), loss.Item(), 1e-4)
		require.Len(t, estimate.Collectives, len(trace.Collectives()))
		for i, real := range trace.Collectives() {
			require.Equal(t, real.Collective, estimate.Collectives[i].Collective)
		}
		require.InEpsilon(t, found.Estimate().Seconds, estimate.Seconds, 0.05)
	}
}

const pipelinedPlan = `{
  "format": "meshcast plan", "version": 2, "mesh": {"shape": [2, 2], "dim_names": ["pp", "dp"]}, "stage": 1,
  "pipeline": {"split_at": ["head"], "microbatches": 3, "schedule": "1f1b"},
  "inputs": [["Replicate()", "Shard(0)"], ["Replicate()", "Shard(0)"]],
  "placements": {
    "table.weight": ["Replicate()", "Replicate()"], "head.weight": ["Replicate()", "Replicate()"], "head.bias": ["Replicate()", "Replicate()"]
  }
}`

func TestAPlanWithAPipelineTrainsAsTheDenseModelDoes(t *testing.T) {
	load := func(text string) *mc.ShardingPlan {
		path := filepath.Join(t.TempDir(), "plan.json")
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		plan, err := mc.LoadPlan(path)
		require.NoError(t, err)
		return plan
	}
	dense, whole := newLookup()
	model, batch := newLookup()
	require.ErrorContains(t, load(strings.Replace(pipelinedPlan, `["head"]`, `["tail"]`, 1)).Apply(model, nil), "tail")
	require.ErrorContains(t, load(strings.Replace(pipelinedPlan, `"stage"`, `"recompute": ["head"], "stage"`, 1)).Apply(model, nil), "no hook")
	plan := load(pipelinedPlan)
	splitAt, options := plan.Pipeline()
	require.Equal(t, []any{[]string{"head"}, mc.PipelineOptions{Microbatches: 3, Schedule: mc.OneFOneB}}, []any{splitAt, options})
	require.Panics(t, func() { plan.Step(model.loss, batch...) })

	plain := mc.NewOptimizer(mc.AdamW, mc.Parameters(dense), mc.AdamW.Defaults())
	optimizer := mc.NewOptimizer(mc.AdamW, mc.Parameters(model), mc.AdamW.Defaults())
	require.NoError(t, plan.Apply(model, optimizer))
	require.Equal(t, []int{2, 3}, model.Head.Weight.Mesh().Ranks())
	for range 3 {
		optimizer.ZeroGrad()
		loss := plan.Step(model.loss, batch...)
		optimizer.Step()
		require.InDelta(t, dense.step(plain, whole).Item(), loss.Item(), 1e-4)
	}
}
