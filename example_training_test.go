package meshcast_test

import (
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"

	mc "github.com/meshcast/meshcast"
)

type perceptron struct {
	InputNorm *mc.RMSNorm
	Layers    []*mc.Linear
	Scale     *mc.Tensor `mc:"gain,buffer"`
}

func newPerceptron() *perceptron {
	mc.ManualSeed(0)
	return &perceptron{mc.NewRMSNorm(4), []*mc.Linear{mc.NewLinear(4, 6, true), mc.NewLinear(6, 1, false)}, mc.Ones([]int{1})}
}

func (p *perceptron) loss(x *mc.Tensor) *mc.Tensor {
	return p.Layers[1].Forward(p.Layers[0].Forward(p.InputNorm.Forward(x)).GELU()).Mul(p.Scale).Square().Mean()
}

func ExampleParallelize() {
	model, mesh := newPerceptron(), mc.NewMesh([]int{2}, "tp")
	mc.Parallelize(model, mesh, "tp", mc.Plan{"layers.0": mc.ColWiseParallel, "layers.1": mc.RowWiseParallel})
	for _, p := range mc.NamedParameters(model) {
		fmt.Println(p.Name, p.Tensor.Placements())
	}
	// Output:
	// input_norm.weight []
	// layers.0.weight [Shard(0)]
	// layers.0.bias [Shard(0)]
	// layers.1.weight [Shard(1)]
}

func ExampleShardLayer() {
	model := newPerceptron()
	mc.ShardLayer(model, mc.NewMesh([]int{2}), func(_ string, t *mc.Tensor) []mc.Placement {
		if t.NDim() < 2 {
			return nil
		}
		return []mc.Placement{mc.Shard(1)}
	})
	fmt.Println(model.Layers[0].Weight.Placements(), mc.StateDict(model)["gain"].Placements())
	// Output: [Shard(1)] [Replicate()]
}

func ExampleOptimizer_Shard() {
	model, mesh := newPerceptron(), mc.NewMesh([]int{2}, "dp")
	optimizer := mc.NewOptimizer(mc.AdamW, mc.Parameters(model), mc.AdamW.Defaults())
	optimizer.Shard(mc.NewShardingStage(1, mesh, "dp"))

	first, second := model.loss(mc.Randn([]int{5, 4}).ShardBatch(mesh, "dp")), model.loss(mc.Randn([]int{3, 4}).ShardBatch(mesh, "dp"))
	trace := mc.NewTrace()
	scope := mc.NewScope(mc.Traced(trace))
	defer scope.Close()
	optimizer.NoSync(func() { first.In(scope).Backward() })
	second.In(scope).Backward()
	mc.ClipGradNorm(mc.Parameters(model), 1, mc.Traced(trace))
	optimizer.Step(mc.Traced(trace))
	for _, c := range trace.Collectives() {
		fmt.Println(c.Op, c.Kind)
	}
	// Output:
	// backward reduce_scatter
	// clip_grad_norm_ all_reduce
	// AdamW.step all_gather
}

func ExampleLoadStateDict() {
	model := newPerceptron()
	mc.CastModule(model, mc.BFloat16)
	state := mc.StateDict(newPerceptron())
	state["gain"] = mc.Full([]int{1}, 3)
	fmt.Println(mc.LoadStateDict(model, state), model.Scale.Item(), model.Scale.DType())
	delete(state, "gain")
	fmt.Println(mc.LoadStateDict(model, state))
	// Output:
	// <nil> 3 bfloat16
	// LoadStateDict: the keys do not match: missing ["gain"]
}

func ExampleOptimizer_LoadStateDict() {
	w := mc.NewParameter(mc.Zeros([]int{2}))
	old := mc.NewOptimizer(mc.Adam, []*mc.Tensor{w}, mc.Adam.Defaults())
	old.SetLR(0.5)
	w.Sum().Backward()
	old.Step()

	resumed := mc.NewOptimizer(mc.Adam, []*mc.Tensor{w}, mc.Adam.Defaults())
	err := resumed.LoadStateDict(old.Options(), old.StateDict())
	fmt.Println(err, resumed.Options()[0].LR, resumed.StateDict()["state.0.step"].Item())
	// Output: <nil> 0.5 1
}

func ExampleAutoPlan() {
	model := &struct {
		Table *mc.Embedding
		Head  *mc.Linear
	}{mc.NewEmbedding(1<<16, 64), mc.NewLinear(64, 10, true)}
	loss := func(batch []*mc.Tensor) *mc.Tensor {
		return model.Head.Forward(model.Table.Forward(batch[0])).CrossEntropy(batch[1])
	}
	batch := []*mc.Tensor{mc.RandInt(0, 1<<16, []int{512}), mc.RandInt(0, 10, []int{512})}

	plan, err := mc.AutoPlan(model, loss, batch, mc.PlanOptions{Ranks: 2, Cluster: mc.ClusterPreset("h100", 1)})
	fmt.Println(plan.Placements()["table.weight"][0].IsShard(), err)
	// Output: true <nil>
}

func ExampleCompileStep() {
	w := mc.Ones([]int{3}).RequireGrad()
	optimizer := mc.NewOptimizer(mc.SGD, []*mc.Tensor{w}, mc.OptimizerOptions{LR: 0.5})
	fast := mc.CompileStep(func(in []*mc.Tensor) []*mc.Tensor {
		optimizer.ZeroGrad()
		loss := w.Take(in[0]).Sum()
		loss.Backward()
		optimizer.Step()
		return []*mc.Tensor{loss}
	})
	fast.Call(mc.FromSlice([]int64{0}, 1))
	optimizer.SetLR(2)
	fast.Call(mc.FromSlice([]int64{2}, 1))
	fmt.Println(mc.Values[float32](w), fast.Captures())
	// Output: [0.5 1 -1] 1
}

func ExampleMoE() {
	moe, x := mc.NewMoE(8, 16, 5, 2), mc.Randn([]int{12, 8})
	dense := moe.Forward(x)

	mesh := mc.NewMesh([]int{3}, "dp")
	mc.Parallelize(moe, mesh, "dp", mc.Plan{"": mc.ExpertParallel})
	y, scores := moe.ForwardWithLogits(x.ShardBatch(mesh, "dp"))
	y.Square().Mean().Add(mc.LoadBalancingLoss([]*mc.Tensor{scores}).Mul(0.01)).Backward()
	fmt.Println(y.Placements(), moe.Experts.DownProj.Grad().Placements(), y.Sub(dense).Abs().Max().Item() < 1e-6)
	// Output: [Shard(0)] [Shard(0)] true
}

func ExamplePipeline() {
	model, x := newPerceptron(), mc.Randn([]int{7, 4})
	dense := model.loss(x).Item()

	pipe := mc.NewPipeline(model, mc.NewMesh([]int{2}, "pp"), []string{"layers.1"}, mc.PipelineOptions{Microbatches: 3})
	loss := pipe.Step(func(batch []*mc.Tensor) *mc.Tensor { return model.loss(batch[0]) }, x)
	fmt.Printf("%v %.4f\n", model.Layers[1].Weight.Mesh().Ranks(), loss.Item()/dense)
	// Output: [1] 1.0000
}

func temporaryFolder() (folder string, remove func()) {
	folder, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	return folder, func() { _ = os.RemoveAll(folder) }
}

func ExampleLoadState() {
	folder, remove := temporaryFolder()
	defer remove()
	// Each run takes up where the one before it stopped, on another number of ranks.
	for _, ranks := range []int{2, 3} {
		model, step := newPerceptron(), 0
		optimizer := mc.NewOptimizer(mc.AdamW, mc.Parameters(model), mc.AdamW.Defaults())
		optimizer.Shard(mc.NewShardingStage(1, mc.NewMesh([]int{ranks}, "dp"), "dp"))
		state := mc.State{"model": model, "optimizer": optimizer, "step": &step}
		if err := mc.LoadState(state, folder); err != nil && !errors.Is(err, fs.ErrNotExist) {
			log.Print(err)
			return
		}
		model.loss(mc.Randn([]int{6, 4})).Backward()
		optimizer.Step()
		step++
		fmt.Println(step, optimizer.StateDict()["state.0.step"].Item(), mc.SaveState(state, folder))
	}
	// Output:
	// 1 1 <nil>
	// 2 2 <nil>
}

func ExampleSaveState() {
	folder, remove := temporaryFolder()
	defer remove()
	x := mc.FromSlice([]float32{1, 2, 3}).Distribute(mc.NewMesh([]int{2}), mc.Shard(0))
	fmt.Println(mc.SaveState(mc.State{"x": x, "losses": []float64{0.5, 0.25}}, folder))

	dense, losses := mc.Zeros([]int{3}), []float64(nil)
	err := mc.LoadState(mc.State{"x": dense, "losses": &losses}, folder)
	fmt.Println(err, mc.Values[float32](dense), losses)
	// Output:
	// <nil>
	// <nil> [1 2 3] [0.5 0.25]
}

func ExampleSave() {
	folder, remove := temporaryFolder()
	defer remove()
	path := filepath.Join(folder, "model.safetensors")
	fmt.Println(mc.Save(mc.StateDict(newPerceptron()), path, mc.Metadata(map[string]string{"format": "pt"})))

	tensors, err := mc.Load(path)
	fmt.Println(err, tensors["layers.0.weight"].Shape(), mc.LoadStateDict(newPerceptron(), tensors))
	// Output:
	// <nil>
	// <nil> [6 4] <nil>
}
