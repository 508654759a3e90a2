package goapi

import (
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
)

// twoLayers has a buffer beside its parameters.
type twoLayers struct {
	Norm   *mc.RMSNorm
	Layers []*mc.Linear
	Scale  *mc.Tensor `mc:"gain,buffer"`
}

func newTwoLayers() *twoLayers {
	mc.ManualSeed(0)
	layers := []*mc.Linear{mc.NewLinear(4, 6, true), mc.NewLinear(6, 1, false)}
	return &twoLayers{Norm: mc.NewRMSNorm(4), Layers: layers, Scale: mc.Ones([]int{1})}
}

func (m *twoLayers) loss(x *mc.Tensor) *mc.Tensor {
	hidden := m.Layers[0].Forward(m.Norm.Forward(x)).GELU()
	return m.Layers[1].Forward(hidden).Mul(m.Scale).Square().Mean()
}

// resumable is a training run with random batches.
type resumable struct {
	model     *twoLayers
	optimizer *mc.Optimizer
	step      int
}

// newResumable is dense if it has no mesh shape.
func newResumable(shape ...int) *resumable {
	r := &resumable{model: newTwoLayers()}
	r.optimizer = mc.NewOptimizer(mc.AdamW, mc.Parameters(r.model), mc.AdamW.Defaults())
	if shape != nil {
		mesh := mc.NewMesh(shape, "dp", "tp")
		mc.Parallelize(r.model, mesh, "tp", mc.Plan{"layers.0": mc.ColWiseParallel, "layers.1": mc.RowWiseParallel})
		r.optimizer.Shard(mc.NewShardingStage(1, mesh, "dp"))
	}
	return r
}

func (r *resumable) state() mc.State {
	return mc.State{"model": r.model, "optimizer": r.optimizer, "step": &r.step}
}

func (r *resumable) train(steps int) (losses []float64) {
	for range steps {
		r.optimizer.ZeroGrad()
		loss := r.model.loss(mc.Randn([]int{5, 4}))
		loss.Backward()
		r.optimizer.Step()
		r.step++
		r.optimizer.SetLR(0.1 / float64(r.step))
		losses = append(losses, loss.Item())
	}
	return losses
}

func (r *resumable) values() []any {
	tensors := map[string][]float64{}
	for _, state := range []map[string]*mc.Tensor{mc.StateDict(r.model), r.optimizer.StateDict()} {
		for name, t := range state {
			tensors[name] = mc.Values[float64](t)
		}
	}
	return []any{tensors, r.optimizer.Options(), r.step}
}

func TestARunResumesOnEveryMesh(t *testing.T) {
	shapes := [][]int{nil, {2, 1}, {3, 1}, {2, 2}}
	for saved, shape := range shapes {
		first, folder := newResumable(shape...), t.TempDir()
		first.train(2)
		require.NoError(t, mc.SaveState(first.state(), folder))
		want, losses := first.values(), first.train(3)
		for loaded, shape := range shapes {
			second := newResumable(shape...)
			placements := second.model.Layers[0].Weight.Placements()
			require.NoError(t, mc.LoadState(second.state(), folder))
			require.Equal(t, want, second.values())
			require.Equal(t, placements, second.model.Layers[0].Weight.Placements())
			if got := second.train(3); loaded == saved {
				require.Equal(t, losses, got)
			} else {
				require.InEpsilonSlice(t, losses, got, 1e-4)
			}
		}
	}
}

func TestPlainValuesKeepTheirGoTypes(t *testing.T) {
	type record struct {
		BestLoss float32 `json:"best"`
		Seen     uint64
		Window   [2]int8
		Raw      []byte
		ByEpoch  map[int]string
		Next     *record
		Anything any
	}
	want := record{0.1, math.MaxUint64, [2]int8{-128, 127}, []byte{0, 255}, map[int]string{-1: "é"}, nil, []any{true, 1, 1.5, "a", nil, mc.State{"k": 2}}}
	want.Next = &record{BestLoss: float32(math.Inf(1)), Raw: []byte{}, ByEpoch: map[int]string{}}
	folder := t.TempDir()
	require.NoError(t, mc.SaveState(mc.State{"record": want, "count": 3, "log": []map[string]int{{"a": 1}, {"b": 2}}}, folder))

	var got record
	placeholder := map[string]int{"stale": 1}
	state := mc.State{"record": &got, "count": uint8(0), "log": []map[string]int{placeholder, placeholder, placeholder}}
	require.NoError(t, mc.LoadState(state, folder))
	require.Equal(t, mc.State{"record": &want, "count": uint8(3), "log": []map[string]int{{"a": 1}, {"b": 2}}}, state)
}

func TestAFailedLoadChangesNothing(t *testing.T) {
	type entry struct{ Loss, Accuracy float64 }
	saved, folder := newResumable(2, 1), t.TempDir()
	saved.train(2)
	state := saved.state()
	state["x"], state["count"], state["log"] = mc.Ones([]int{2}), 300, []mc.State{{"loss": 1.0}}
	require.NoError(t, mc.SaveState(state, folder))

	r := newResumable()
	before := r.values()
	regrouped := mc.NewOptimizer(mc.AdamW, mc.Parameters(r.model)[:1], mc.AdamW.Defaults())
	regrouped.AddGroup(mc.Parameters(r.model)[1:], mc.AdamW.Defaults())
	refused := func(key string, value any, cause string) {
		t.Helper()
		state := r.state()
		state[key] = value
		mc.ManualSeed(5)
		err := mc.LoadState(state, folder, mc.RestoreRandom(true))
		require.ErrorIs(t, err, mc.ErrCheckpoint)
		require.NotErrorIs(t, err, fs.ErrNotExist)
		require.ErrorContains(t, err, cause)
		require.Equal(t, before, r.values())
		require.Equal(t, mc.Randn([]int{1}, mc.WithGenerator(mc.NewGenerator(5))).Item(), mc.Randn([]int{1}).Item())
	}
	refused("x", mc.Ones([]int{3}), `state["x"] has shape`)
	refused("x", (*mc.Tensor)(nil), "tensor")
	refused("count", int8(0), "int8, which cannot take the checkpoint's int 300")
	refused("count", "", "string")
	refused("count", new(*mc.Generator), "Generator")
	refused("epoch", 0, `state["epoch"] is missing`)
	refused("log", []entry{}, `state["log"][0].Accuracy is missing`)
	refused("optimizer", regrouped, "as many groups")
	refused("optimizer", mc.NewOptimizer(mc.SGD, mc.Parameters(r.model), mc.SGD.Defaults()), "exp_avg")

	files, err := filepath.Glob(filepath.Join(folder, "rank-*"))
	require.NoError(t, err)
	require.NoError(t, os.Truncate(files[1], 100))
	refused("count", 0, filepath.Base(files[1])+": it is truncated")
	for _, path := range []string{files[0], filepath.Join(folder, "meshcast-index.json")} {
		require.NoError(t, os.Remove(path))
		refused("count", 0, filepath.Base(path)+": it is missing")
	}
	require.ErrorIs(t, mc.LoadState(r.state(), filepath.Join(folder, "absent")), fs.ErrNotExist)
}

func TestWhatCannotBeSavedIsRefusedBeforeAnyWrite(t *testing.T) {
	type trainer struct {
		Model     *twoLayers
		Optimizer *mc.Optimizer
	}
	r, loop, ring, folder := newResumable(), mc.State{}, []any{nil}, t.TempDir()
	loop["again"], ring[0] = loop, ring
	for _, c := range []struct {
		value any
		cause string
	}{
		{make(chan int), "chan int"},
		{time.Time{}, "not exported"},
		{map[float64]int{1.5: 1}, "key"},
		{"\xff", "not a valid str"},
		{loop, "holds itself"},
		{ring, "holds itself"},
		{&mc.State{"inner": &loop}, "holds itself"},
		{&trainer{r.model, r.optimizer}, "optimizer would be lost"},
	} {
		err := mc.SaveState(mc.State{"a": c.value}, filepath.Join(folder, "new"))
		require.ErrorIs(t, err, mc.ErrType)
		require.ErrorContains(t, err, `state["a"]`)
		require.ErrorContains(t, err, c.cause)
	}
	require.NoDirExists(t, filepath.Join(folder, "new"))
}

func TestTheVersion1FixtureOpens(t *testing.T) {
	model, generator := mc.NewLinear(3, 5, true), mc.NewGenerator(0)
	options := mc.SGD.Defaults()
	options.Momentum = 0.9
	optimizer := mc.NewOptimizer(mc.SGD, mc.Parameters(model), options)
	wide, half := mc.Zeros([]int{2, 35_000}, mc.WithDType(mc.Uint8)), mc.Zeros(nil, mc.WithDType(mc.BFloat16))
	state := mc.State{"model": model, "optimizer": optimizer, "wide": wide, "half": half, "generator": generator}
	require.NoError(t, mc.LoadState(state, filepath.Join("..", "..", "checkpoint", "testdata", "version-1")))

	for i, value := range mc.Values[float64](model.Weight) {
		require.Equal(t, float64(i)-0.5, value)
	}
	for i, value := range mc.Values[uint8](wide) {
		require.Equal(t, uint8(i%251), value)
	}
	require.Equal(t, []float32{-0.5, -0.5, -0.5, -0.5, -0.5}, mc.Values[float32](model.Bias))
	require.Equal(t, []float32{1, 1, 1, 1, 1}, mc.Values[float32](optimizer.StateDict()["state.1.momentum_buffer"]))
	require.Equal(t, []mc.OptimizerOptions{{LR: 0.5, Momentum: 0.5}}, optimizer.Options())
	require.Equal(t, 1.5, half.Item())
	draw := func(options ...mc.Option) float64 { return mc.Randn([]int{1}, options...).Item() }
	require.Equal(t, draw(mc.WithGenerator(mc.NewGenerator(11))), draw())
	require.Equal(t, draw(mc.WithGenerator(mc.NewGenerator(7))), draw(mc.WithGenerator(generator)))
}

func TestAModelFolderIsWrittenInShardsAndReadBack(t *testing.T) {
	want, folder := mc.StateDict(newResumable(1, 2).model), t.TempDir()
	require.NoError(t, mc.Save(want, folder, mc.MaxShardBytes(100)))
	require.FileExists(t, filepath.Join(folder, "model.safetensors.index.json"))
	require.ErrorIs(t, mc.Save(want, folder, mc.MaxShardBytes(0)), mc.ErrValue)
	require.ErrorIs(t, mc.Save(map[string]*mc.Tensor{"w": nil}, folder), mc.ErrType)
	got, err := mc.Load(folder)
	require.NoError(t, err)
	require.Len(t, got, len(want))
	for name, tensor := range want {
		require.Equal(t, mc.Values[float32](tensor), mc.Values[float32](got[name]), name)
	}
	_, err = mc.Load(filepath.Join(folder, "absent"))
	require.ErrorIs(t, err, fs.ErrNotExist)
}

func TestAStateThatExpandsWithoutEndIsRefused(t *testing.T) {
	doubled, circle := []any{0}, make([]any, 20000)
	for range 40 {
		doubled = []any{doubled, doubled}
	}
	for i := range circle {
		circle[i] = circle
	}
	for _, value := range []any{doubled, circle, make([]struct{}, 1<<40)} {
		state := mc.State{"value": value}
		require.ErrorIs(t, mc.SaveState(state, t.TempDir()), mc.ErrType)
		require.ErrorIs(t, mc.LoadState(state, t.TempDir()), mc.ErrType)
	}
}
