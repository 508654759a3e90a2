//go:build h100

package main

import (
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/internal/testkit"
)

var tiny = config{vocabulary: 16, length: 16, width: 32, heads: 2, layers: 1, dropout: 0.05}

var onFourDevices = os.Getenv("MESHCAST_DEVICE_COUNT") == "4"

// rig is a tiny GPT on XLA. With four devices, it is on a 2x2 mesh.
type rig struct {
	*gpt
	mesh *mc.Mesh
}

func newRig(t *testing.T, dtype mc.DType, options mc.GPUOptions) rig {
	device, before := mc.DefaultDevice(), mc.ReadGPUOptions()
	t.Cleanup(func() {
		mc.SetDefaultDevice(device)
		mc.SetGPUOptions(before)
	})
	// Weights that are made on the host need no program.
	mc.SetDefaultDevice(mc.CPU)
	r := rig{gpt: newGPT(tiny)}
	mc.CastModule(r.gpt, dtype)
	if onFourDevices {
		r.mesh = mc.NewMesh([]int{2, 2}, "dp", "tp")
		mc.Parallelize(r.gpt, r.mesh, "tp", plan(false))
	}
	mc.MoveModule(r.gpt, testkit.XLA())
	mc.SetDefaultDevice(testkit.XLA())
	mc.SetGPUOptions(options)
	return r
}

// ids returns two rows of tokens.
func (r rig) ids(scope *mc.Scope, tokens int) *mc.Tensor {
	ids := mc.FromSlice(slices.Repeat([]int64{3, 5}, tokens), 2, tokens).In(scope)
	if r.mesh != nil {
		return ids.ShardBatch(r.mesh, "dp")
	}
	return ids
}

func (r rig) train(t *testing.T) {
	optimizer, scope := newOptimizer(r.gpt), mc.NewScope()
	defer scope.Close()
	step := mc.CompileStep(func(batch []*mc.Tensor) []*mc.Tensor { return trainStep(r.gpt, optimizer, batch) }).Strict()
	loss := step.Call(r.ids(scope, tiny.length), r.ids(scope, tiny.length))[0].Item()
	require.InDelta(t, math.Log(float64(tiny.vocabulary)), loss, 2)
}

// nextLogits is the model's forward pass for a token that follows those in the cache.
func (r rig) nextLogits(inputs []*mc.Tensor, caches []*mc.KVCache) []*mc.Tensor {
	ids, b := inputs[0], r.Blocks[0]
	x := r.Tokens.Forward(ids).Add(r.Positions.Forward(caches[0].Positions(ids.Scope(), 1, tiny.length)))
	at, normed := b.Attention, b.Norm1.Forward(x)
	byHead := func(l *mc.Linear) *mc.Tensor {
		return l.Forward(normed).Reshape(2, 1, at.heads, -1).PermuteDims(0, 2, 1, 3)
	}
	mixed := caches[0].Attend(byHead(at.Q), byHead(at.K), byHead(at.V))
	x = x.Add(at.Out.Forward(mixed.PermuteDims(0, 2, 1, 3).Reshape(x.Shape()...)))
	x = x.Add(b.Down.Forward(b.Up.Forward(b.Norm2.Forward(x)).GELU()))
	return []*mc.Tensor{r.Head.Forward(r.Norm.Forward(x))}
}

// decode captures a step, and replays it on a cache that has a token.
func (r rig) decode(t *testing.T) {
	step, cache := mc.Compile(r.nextLogits).Strict(), new(mc.KVCache)
	for range 2 {
		scope := mc.NewScope()
		logits := mc.Values[float64](step.CallWithCaches([]*mc.KVCache{cache}, r.ids(scope, 1))[0])
		scope.Close()
		require.Less(t, slices.Max(logits), 10.0)
	}
	require.Equal(t, 2, cache.Len())
	require.Equal(t, 1, step.OpCounts()["fused_multi_transformer"], step.Explain())
}

func TestTheGPTCompilesForAnH100(t *testing.T) {
	const (
		exact, fast = "precision HIGHEST", "precision DEFAULT"
		donation    = "tf.aliasing_output"
		cuDNN       = "__cudnn$fmhaSoftmax"
	)
	type variant struct {
		name       string
		run        func(rig, *testing.T)
		dtype      mc.DType
		options    mc.GPUOptions
		has, lacks []string
	}
	variants := []variant{
		{"training in float32", rig.train, mc.Float32, mc.GPUOptions{}, []string{exact}, []string{fast}},
		{"training in bf16", rig.train, mc.BFloat16, mc.GPUOptions{}, []string{fast}, []string{exact, cuDNN}},
		{"decoding in float32", rig.decode, mc.Float32, mc.GPUOptions{}, []string{exact, donation}, []string{fast}},
		{"decoding in bf16", rig.decode, mc.BFloat16, mc.GPUOptions{}, []string{fast, donation}, []string{exact}},
	}
	// The options change only what one rank does.
	if !onFourDevices {
		variants = append(variants,
			variant{"TF32", rig.decode, mc.Float32, mc.GPUOptions{TF32: true}, []string{fast}, []string{exact}},
			variant{
				"flash attention", rig.train, mc.BFloat16, mc.GPUOptions{FlashAttention: true},
				[]string{cuDNN + `"`, cuDNN + `Backward"`}, []string{exact},
			})
	}
	var seen strings.Builder
	for _, c := range variants {
		t.Run(c.name, func(t *testing.T) {
			text := testkit.CompileForH100(t)
			c.run(newRig(t, c.dtype, c.options), t)
			// Sums across devices are float32 in any variant, so the earlier ones have already loaded some of those programs.
			seen.WriteString(text())
			require.Equal(t, onFourDevices, strings.Contains(seen.String(), "all_reduce"))
			for _, word := range slices.Concat(c.has, c.lacks) {
				require.Equal(t, slices.Contains(c.has, word), strings.Contains(text(), word), word)
			}
		})
	}
}
