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
