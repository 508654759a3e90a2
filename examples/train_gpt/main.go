// Train_gpt trains a small GPT on the bytes of a text, on one device or on a mesh.
//
//	go run ./examples/train_gpt -text book.txt -mesh 2x2 -checkpoint runs/gpt
package main

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	mc "github.com/meshcast/meshcast"
)

const (
	padding     = -100 // The target that cross entropy ignores.
	rate        = 6e-3
	temperature = 0.7
)

type settings struct {
	text, mesh, checkpoint, device         string
	stage, steps, batch, sample, saveEvery int
	sequenceParallel, compile              bool
}

func main() { mc.Main(train) }

func train() {
	var s settings
	flag.StringVar(&s.text, "text", "", "a file to learn (default: the go command's manual)")
	flag.StringVar(&s.mesh, "mesh", "", "data-parallel x tensor-parallel ranks, such as 2x2")
	flag.IntVar(&s.stage, "stage", 1, "how far to shard the optimizer: 1, 2 or 3")
	flag.BoolVar(&s.sequenceParallel, "sequence-parallel", false, "shard the norms along the sequence")
	flag.BoolVar(&s.compile, "compile", false, "run each step as one program")
	flag.StringVar(&s.device, "device", "", "cpu, xla_cpu or cuda (default: MESHCAST_DEVICE, or cpu)")
	flag.IntVar(&s.steps, "steps", 600, "how many steps to take")
	flag.IntVar(&s.batch, "batch", 15, "how many windows of the text make a batch")
	flag.IntVar(&s.sample, "sample", 300, "how many bytes to write at the end")
	flag.StringVar(&s.checkpoint, "checkpoint", "", "a folder to save to, and to resume from on any mesh")
	flag.IntVar(&s.saveEvery, "save-every", 50, "how many steps lie between saves")
	flag.Parse()
	out := io.Discard
	if mc.ProcessIndex() == 0 {
		out = os.Stdout
	}
	var err error
	if raised := mc.Try(func() { _, err = run(s, out) }); raised != nil {
		err = raised
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "train_gpt:", err)
		mc.Exit(1)
	}
}

// run trains, writes a sample, and returns the losses of the steps that it took.
func run(s settings, out io.Writer) (losses []float64, err error) {
	text, err := readText(s.text)
	if err != nil {
		return nil, err
	}
	alphabet := slices.Compact(slices.Sorted(slices.Values(text)))
	c := config{vocabulary: len(alphabet), length: 64, width: 96, heads: 4, layers: 2, dropout: 0.05}
	if len(text) <= c.length || s.batch < 1 {
		return nil, fmt.Errorf("the text must have more than %d bytes and the batch at least 1 window, got %d and %d", c.length, len(text), s.batch)
	}
	if s.checkpoint != "" && s.saveEvery < 1 {
		return nil, fmt.Errorf("-save-every must be at least 1, got %d", s.saveEvery)
	}
	tokens := make([]int64, len(text))
	for i, b := range text {
		tokens[i] = int64(bytes.IndexByte(alphabet, b))
	}
	device := mc.DefaultDevice()
	defer mc.SetDefaultDevice(device)
	if s.device != "" {
		if device, err = mc.ParseDevice(s.device); err != nil {
			return nil, err
		}
	}
	mc.ManualSeed(0)
	// The weights are built only once they are placed, so no process ever holds the whole model.
	mc.SetDefaultDevice(mc.Meta)
	model := newGPT(c)
	mc.SetDefaultDevice(device)
	optimizer, schedule := newOptimizer(model), mc.WarmupCosine{WarmupSteps: s.steps / 20, TotalSteps: s.steps, MinRatio: 0.1}

	place := func(batch *mc.Tensor) *mc.Tensor { return batch }
	if s.mesh != "" {
		var dp, tp int
		if _, err := fmt.Sscanf(s.mesh+"x1", "%dx%d", &dp, &tp); err != nil {
			return nil, fmt.Errorf("the mesh must look like 2 or 2x2, got %q", s.mesh)
		}
		mesh := mc.NewMesh([]int{dp, tp}, "dp", "tp")
		mc.Parallelize(model, mesh, "tp", plan(s.sequenceParallel))
		optimizer.Shard(mc.NewShardingStage(s.stage, mesh, "dp"))
		place = func(batch *mc.Tensor) *mc.Tensor { return batch.ShardBatch(mesh, "dp") }
	}

	mc.Materialize(model, device)
	train := func(batch ...*mc.Tensor) []*mc.Tensor { return trainStep(model, optimizer, batch) }
	if s.compile {
		train = mc.CompileStep(func(batch []*mc.Tensor) []*mc.Tensor { return trainStep(model, optimizer, batch) }).Strict().Call
	}
	step := 0
	state := mc.State{"model": model, "optimizer": optimizer, "step": &step}
	if s.checkpoint != "" {
		if err := mc.LoadState(state, s.checkpoint); err == nil {
			_, _ = fmt.Fprintf(out, "resumed from %s after step %d\n", s.checkpoint, step)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	for step < s.steps {
		ids, targets := batchAt(step, tokens, s.batch, c.length)
		optimizer.SetLR(rate * schedule.Factor(step))
		scope := mc.NewScope()
		loss := train(place(ids.In(scope)), place(targets.In(scope)))[0].Item()
		scope.Close()
		losses, step = append(losses, loss), step+1
		_, _ = fmt.Fprintf(out, "\r[%-24s] %d/%d  loss %.4f", strings.Repeat("#", 24*step/s.steps), step, s.steps, loss)
		if s.checkpoint != "" && (step%s.saveEvery == 0 || step == s.steps) {
			if err := mc.SaveState(state, s.checkpoint); err != nil {
				return nil, err
			}
		}
	}
	var written []byte
	for _, token := range sample(model, slices.Clone(tokens[:16]), s.sample, c.length) {
		written = append(written, alphabet[token])
	}
	_, err = fmt.Fprintf(out, "\n\n%s\n", bytes.ToValidUTF8(written, []byte("?")))
	return losses, err
}

// newOptimizer decays the matrices, and not the gains and biases.
func newOptimizer(model *gpt) *mc.Optimizer {
	byNDim := map[int][]*mc.Tensor{}
	for _, p := range mc.Parameters(model) {
		byNDim[p.NDim()] = append(byNDim[p.NDim()], p)
	}
	options := mc.AdamW.Defaults()
	options.Betas[1], options.WeightDecay = 0.95, 0.1
	optimizer := mc.NewOptimizer(mc.AdamW, byNDim[2], options)
	options.WeightDecay = 0
	optimizer.AddGroup(byNDim[1], options)
	return optimizer
}

// trainStep takes ids and targets, and returns the loss. It reads no value, so that it can be compiled.
func trainStep(model *gpt, optimizer *mc.Optimizer, batch []*mc.Tensor) []*mc.Tensor {
	optimizer.ZeroGrad()
	loss := model.forward(batch[0].Scope(), batch[0]).CrossEntropy(batch[1], mc.WithIgnoreIndex(padding))
	loss.Backward()
	mc.ClipGrads(mc.Parameters(model), 1)
	optimizer.Step()
	return []*mc.Tensor{loss}
}

// batchAt returns windows of the text and the token after each of theirs. Short ones are padded.
func batchAt(step int, tokens []int64, size, length int) (ids, targets *mc.Tensor) {
	random := rand.New(rand.NewPCG(0, uint64(step)))
	windows, next := make([]int64, size*length), slices.Repeat([]int64{padding}, size*length)
	for row := range size {
		start, used := random.IntN(len(tokens)-length), length-random.IntN(length/4+1)
		copy(windows[row*length:], tokens[start:][:used])
		copy(next[row*length:], tokens[start+1:][:used])
	}
	return mc.FromSlice(windows, size, length), mc.FromSlice(next, size, length)
}

// sample continues the tokens. Every process takes part, because logits are gathered.
func sample(model *gpt, tokens []int64, count, length int) []int64 {
	mc.SetTraining(model, false)
	random := rand.New(rand.NewPCG(0, 0))
	for range count {
		scope, recent := mc.NewScope(mc.NoGrad()), tokens[max(len(tokens)-length, 0):]
		// Padding at the end changes no earlier logit, and one shape needs one compilation.
		padded := slices.Concat(recent, make([]int64, length-len(recent)))
		logits := mc.Values[float64](model.forward(scope, mc.FromSlice(padded, 1, length)))
		scope.Close()
		scores := logits[len(logits)/length*(len(recent)-1):][:len(logits)/length]
		for i := range scores {
			scores[i] = scores[i]/temperature - math.Log(random.ExpFloat64())
		}
		tokens = append(tokens, int64(slices.Index(scores, slices.Max(scores))))
	}
	return tokens
}

// readText reads a file, or with no path, the manual that comes with Go.
func readText(path string) ([]byte, error) {
	if path != "" {
		return os.ReadFile(path)
	}
	root, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		return nil, fmt.Errorf("finding Go's manual: %w; pass -text", err)
	}
	manual, err := os.ReadFile(filepath.Join(string(bytes.TrimSpace(root)), "src", "cmd", "go", "alldocs.go"))
	return bytes.Join(bytes.Fields(bytes.ReplaceAll(manual, []byte("//"), nil)), []byte(" ")), err
}
