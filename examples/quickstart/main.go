// Quickstart trains a character model twice, on one device and on a 2x2 mesh,
// and shows that the losses agree and what was converted and moved.
package main

import (
	"bytes"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"

	mc "github.com/meshcast/meshcast"
)

const (
	vocabulary = 128
	context    = 8
	width      = 16
	hidden     = 128
	batch      = 127 // Shards need not be even.
	steps      = 200
	rate       = 0.3
)

// rowScale is a custom op. Its kernel sees one rank's pieces, and its gradient whole tensors.
var rowScale = mc.NewCustomOp(mc.CustomOpDef{
	Name: "row_scale", Inputs: []string{"x", "gain"}, Signature: "bh,h->bh", Split: "bh",
	Kernel: func(in []*mc.Tensor) []*mc.Tensor {
		x, gain := mc.Values[float32](in[0]), mc.Values[float32](in[1])
		for i := range x {
			x[i] *= gain[i%len(gain)]
		}
		return []*mc.Tensor{mc.FromSlice(x, in[0].Shape()...)}
	},
	Backward: func(grads, in []*mc.Tensor) []*mc.Tensor {
		return []*mc.Tensor{grads[0].Mul(in[1]), grads[0].Mul(in[0]).Sum(mc.WithAxis(0))}
	},
})

type model struct{ table, up, gain, down, bias *mc.Tensor }

func newModel() *model {
	seeded := mc.WithGenerator(mc.NewGenerator(0))
	return &model{
		table: mc.Randn([]int{vocabulary, width}, seeded).RequireGrad(),
		up:    mc.Randn([]int{context * width, hidden}, seeded).Mul(0.1).RequireGrad(),
		gain:  mc.Ones([]int{hidden}).RequireGrad(),
		down:  mc.Randn([]int{hidden, vocabulary}, seeded).Mul(0.01).RequireGrad(),
		bias:  mc.Zeros([]int{vocabulary}).RequireGrad(),
	}
}

// loss is written for one device, and never mentions a mesh.
func (m *model) loss(ids, next *mc.Tensor) *mc.Tensor {
	h := ids.Embedding(m.table).Reshape(batch, -1).MatMul(m.up).GELU()
	return rowScale.Call(h, m.gain).MatMul(m.down).Add(m.bias).CrossEntropy(next)
}

// step takes one step of gradient descent. The scope frees its temporaries.
func (m *model) step(ids, next *mc.Tensor, options ...mc.ScopeOption) float64 {
	scope := mc.NewScope(options...)
	defer scope.Close()
	loss := m.loss(ids.In(scope), next)
	loss.Backward()
	for _, w := range []*mc.Tensor{m.table, m.up, m.gain, m.down, m.bias} {
		w.Update(w.Sub(w.Grad().In(scope).Mul(rate)))
		w.ZeroGrad()
	}
	return loss.Item()
}

func main() { mc.Main(demo) }

func demo() {
	text := readText()
	mesh := mc.NewMesh([]int{2, 2}, "dp", "tp")

	// Two weights and the batch are placed. The other weights stay dense.
	dense, sharded := newModel(), newModel()
	sharded.up = sharded.up.Distribute(mesh, mc.Replicate(), mc.Shard(1))
	sharded.down = sharded.down.Distribute(mesh, mc.Replicate(), mc.Shard(0))

	var trace *mc.Trace
	random := rand.New(rand.NewPCG(0, 0))
	fmt.Println("step   dense   2x2 mesh")
	for step := range steps {
		ids, next := sample(text, random)
		trace = mc.NewTrace()
		want := dense.step(ids, next)
		got := sharded.step(ids.Distribute(mesh, mc.Shard(0), mc.Replicate()), next, mc.Traced(trace))
		if !(math.Abs(got-want) <= 1e-4*want) {
			log.Fatalf("step %d: the sharded loss %v differs from the dense loss %v", step, got, want)
		}
		if step%40 == 0 || step == steps-1 {
			fmt.Printf("%4d  %.4f  %.4f\n", step, want, got)
		}
	}
	fmt.Printf("\nAll %d losses agree. The last step on the mesh:\n%s\n", steps, trace.Summary())
}

// sample returns windows of the text, and the character after each.
func sample(text []byte, random *rand.Rand) (ids, next *mc.Tensor) {
	var windows, following []byte
	for range batch {
		start := random.IntN(len(text) - context)
		windows = append(windows, text[start:start+context]...)
		following = append(following, text[start+context])
	}
	return mc.FromSlice(windows, batch, context), mc.FromSlice(following)
}

// readText returns the ASCII of the fmt package's manual, which comes with Go.
func readText() []byte {
	root, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		log.Fatal(err)
	}
	text, err := os.ReadFile(filepath.Join(string(bytes.TrimSpace(root)), "src", "fmt", "doc.go"))
	if err != nil {
		log.Fatal(err)
	}
	return bytes.Map(func(r rune) rune { return min(r, vocabulary-1) }, text)
}
