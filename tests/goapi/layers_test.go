package goapi

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	kit "github.com/meshcast/meshcast/internal/testkit"
)

func TestEveryLayerTakesADType(t *testing.T) {
	for _, dtype := range []mc.DType{mc.Float16, mc.BFloat16, mc.Float32, mc.Float64} {
		x, ids, norm := mc.Ones([]int{2, 4, 4}, mc.WithDType(dtype)), mc.FromSlice([]int64{0, 1}), mc.NormOptions{DType: dtype}
		for layer, input := range map[forwarder]*mc.Tensor{
			mc.NewLinearWith(4, 3, mc.LinearOptions{DType: dtype}):                     x,
			mc.NewEmbeddingWith(4, 3, mc.EmbeddingOptions{DType: dtype}):               ids,
			mc.NewPaddedEmbedding(4, 3, 0, mc.EmbeddingOptions{DType: dtype}):          ids,
			mc.NewLayerNormWith([]int{4}, norm):                                        x,
			mc.NewRMSNormWith([]int{4}, norm):                                          x,
			mc.NewGroupNorm(2, 4, norm):                                                x,
			mc.NewBatchNorm(4, mc.BatchNormOptions{NormOptions: norm}):                 x,
			mc.NewMoEWith(4, 3, 2, 1, mc.MoEOptions{DType: dtype}):                     x,
			mc.NewConv(4, 2, []int{3}, mc.ConvOptions{DType: dtype}):                   x,
			mc.NewConvTranspose(4, 2, []int{3}, mc.ConvTransposeOptions{DType: dtype}): x,
		} {
			y := layer.Forward(input)
			assert.Equal(t, dtype, y.DType(), "%T", layer)
			y.Sum().Backward()
			for _, p := range mc.Parameters(layer) {
				assert.Equal(t, dtype, p.Grad().DType(), "%T", layer)
			}
		}
	}
}

func TestAPaddingRowStartsAsZerosAndGetsNoGradient(t *testing.T) {
	model := &struct{ Table *mc.PaddedEmbedding }{mc.NewPaddedEmbedding(3, 1, -1, mc.EmbeddingOptions{})}
	mc.Parallelize(model, mc.NewMesh([]int{2}, "tp"), "tp", mc.Plan{"table": mc.RowWiseParallel})
	weight := model.Table.Weight
	assert.Equal(t, []mc.Placement{mc.Shard(0)}, weight.Placements())
	assert.Equal(t, []bool{false, false, true}, mc.Values[bool](weight.Equal(0)))
	model.Table.Forward(mc.FromSlice([]int64{2, 0, 0, 2})).Sum().Backward()
	assert.Equal(t, []float32{2, 0, 0}, mc.Values[float32](weight.Grad()))
}

func TestNormOptions(t *testing.T) {
	x, bare := mc.FromSlice([]float64{1, 7}, 1, 2), mc.NormOptions{NoAffine: true, Eps: 7}
	// The variance is 9, and the mean square 25.
	assert.InDeltaSlice(t, []float64{-0.75, 0.75}, mc.Values[float64](mc.NewLayerNormWith([]int{2}, bare).Forward(x)), 1e-12)
	assert.InDeltaSlice(t, []float64{-0.75, 0.75}, mc.Values[float64](mc.NewGroupNorm(1, 2, bare).Forward(x)), 1e-12)
	assert.InDeltaSlice(t, []float64{1 / math.Sqrt(32), 7 / math.Sqrt(32)}, mc.Values[float64](mc.NewRMSNormWith([]int{2}, bare).Forward(x)), 1e-12)
	assert.Empty(t, mc.Parameters(mc.NewLayerNormWith([]int{2}, bare)))
	assert.Len(t, mc.Parameters(mc.NewLayerNormWith([]int{2}, mc.NormOptions{NoBias: true})), 1)
	assert.InDelta(t, 0x1p-52, mc.NewRMSNormWith([]int{2}, mc.NormOptions{DType: mc.Float64}).Eps, 0)
}

func TestBatchNormFollowsItsOptionsAndItsMode(t *testing.T) {
	first, second := mc.FromSlice([]float32{1, 3}, 2, 1), mc.FromSlice([]float32{2, 6}, 2, 1)
	for want, options := range map[[2]float64]mc.BatchNormOptions{{0.58, 1.79}: {}, {2.5, 4.75}: {Momentum: 0.5}, {3, 5}: {Cumulative: true}} {
		n := mc.NewBatchNorm(1, options)
		n.Forward(first)
		assert.InDeltaSlice(t, []float64{-1, 1}, mc.Values[float64](n.Forward(second)), 1e-5)
		mc.SetTraining(n, false)
		assert.InDelta(t, (1-want[0])/math.Sqrt(want[1]), mc.Values[float64](n.Forward(first))[0], 1e-5)
		assert.InDelta(t, 2, mc.StateDict(n)["num_batches_tracked"].Item(), 0)
		assert.Len(t, mc.Parameters(n), 2)
	}
	n := mc.NewBatchNorm(1, mc.BatchNormOptions{NoRunningStats: true})
	mc.SetTraining(n, false)
	assert.InDeltaSlice(t, []float64{-1, 1}, mc.Values[float64](n.Forward(second)), 1e-5)
}

func TestConvolutionOptions(t *testing.T) {
	x := mc.FromSlice([]float32{1, 2, 3, 4}, 1, 1, 4)
	for _, c := range []struct {
		options mc.ConvOptions
		want    []float32
	}{
		{mc.ConvOptions{}, []float32{12, 23, 34}},
		{mc.ConvOptions{Stride: []int{2}, Padding: []int{1}}, []float32{1, 23, 40}},
		{mc.ConvOptions{Dilation: []int{2}, SamePadding: true}, []float32{2, 13, 24, 30}},
		{mc.ConvOptions{SamePadding: true, PaddingMode: "circular"}, []float32{12, 23, 34, 41}},
		{mc.ConvOptions{Padding: []int{1}, PaddingMode: "reflect"}, []float32{21, 12, 23, 34, 43}},
	} {
		c.options.NoBias = true
		line := mc.NewConv(1, 1, []int{2}, c.options)
		line.Weight.Update(mc.FromSlice([]float32{10, 1}))
		assert.Equal(t, c.want, mc.Values[float32](line.Forward(x)), c.options)
	}
	image := mc.NewConv(2, 2, []int{1, 2}, mc.ConvOptions{Groups: 2, Padding: []int{0, 1}, PaddingMode: "replicate"})
	image.Weight.Update(mc.FromSlice([]float32{10, 1}))
	image.Bias.Update(mc.FromSlice([]float32{0, 100}))
	assert.Equal(t, []float32{11, 12, 22, 133, 134, 144}, mc.Values[float32](image.Forward(x.Reshape(1, 2, 1, 2))))

	spread := mc.NewConvTranspose(1, 1, []int{2}, mc.ConvTransposeOptions{Stride: []int{2}, Padding: []int{1}, OutputPadding: []int{1}, NoBias: true})
	spread.Weight.Update(mc.FromSlice([]float32{10, 1}))
	assert.Equal(t, []float32{1, 20, 2, 30, 3, 40, 4}, mc.Values[float32](spread.Forward(x)))
	wide := mc.NewConvTranspose(4, 600, []int{2, 3}, mc.ConvTransposeOptions{Groups: 2})
	require.Equal(t, []int{4, 300, 2, 3}, wide.Weight.Shape())
	assert.InEpsilon(t, 1/math.Sqrt(1800), wide.Weight.Abs().Max().Item(), 0.01)
}

func TestAnMoETakesAnActivation(t *testing.T) {
	m := mc.NewMoEWith(1, 1, 1, 1, mc.MoEOptions{Activation: "relu"})
	m.Experts.GateUpProj.Update(2)
	m.Experts.DownProj.Update(3)
	assert.Equal(t, []float32{12, 0}, mc.Values[float32](m.Forward(mc.FromSlice([]float32{1, -1}, 2, 1))))
}

func TestBadLayerOptionsAreRefused(t *testing.T) {
	for want, build := range map[string]func(){
		"NewPaddedEmbedding: paddingIdx": func() { mc.NewPaddedEmbedding(3, 1, 3, mc.EmbeddingOptions{}) },
		"NewLayerNorm: Eps":              func() { mc.NewLayerNormWith([]int{2}, mc.NormOptions{Eps: math.NaN()}) },
		"NewRMSNorm: shape":              func() { mc.NewRMSNormWith([]int{-2}, mc.NormOptions{NoAffine: true}) },
		"NewGroupNorm: channels":         func() { mc.NewGroupNorm(2, 3, mc.NormOptions{}) },
		"NewBatchNorm: channels":         func() { mc.NewBatchNorm(-1, mc.BatchNormOptions{}) },
		"NewMoE: Activation":             func() { mc.NewMoEWith(1, 1, 1, 1, mc.MoEOptions{Activation: "tanh"}) },
		"NewConv: window":                func() { mc.NewConv(1, 1, nil, mc.ConvOptions{}) },
		"NewConv: Stride":                func() { mc.NewConv(1, 1, []int{1}, mc.ConvOptions{Stride: []int{1, 1}}) },
		"NewConv: SamePadding":           func() { mc.NewConv(1, 1, []int{1}, mc.ConvOptions{Stride: []int{2}, SamePadding: true}) },
		"NewConv: PaddingMode":           func() { mc.NewConv(1, 1, []int{1}, mc.ConvOptions{PaddingMode: "wrap"}) },
		"NewConvTranspose: in and out":   func() { mc.NewConvTranspose(3, 2, []int{1}, mc.ConvTransposeOptions{Groups: 2}) },
	} {
		kit.Raises(t, mc.ErrValue, build, want)
	}
	kit.Raises(t, mc.ErrType, func() { mc.NewLinearWith(1, 1, mc.LinearOptions{DType: mc.Int8}) }, "floating-point")
}

func TestAnMoEHasMixtralsNames(t *testing.T) {
	shapes := map[string][]int{}
	for _, p := range mc.NamedParameters(mc.NewMoE(4, 3, 5, 2)) {
		shapes[p.Name] = p.Tensor.Shape()
	}
	want := map[string][]int{"gate.weight": {5, 4}, "experts.gate_up_proj": {5, 6, 4}, "experts.down_proj": {5, 4, 3}}
	require.Equal(t, want, shapes)
	require.ErrorContains(t, mc.Try(func() { mc.NewMoE(4, 3, 2, 3) }), "topK")
}
