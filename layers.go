package meshcast

import (
	"cmp"
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/nn"
	"github.com/meshcast/meshcast/tensor"
)

func filledParameter(layer string, shape []int, value float64, dtype DType) *Tensor {
	return (*Tensor)(nn.NormWeight(autograd.Default, layer, shape, value, cmp.Or(dtype, Float32)))
}

func requireOneOf(name, given string, allowed ...string) {
	if !slices.Contains(allowed, given) {
		fault.Raise(fault.Value, "%s must be one of %q, got %.40q", name, allowed, given)
	}
}

// Linear computes x @ Weight.T + Bias. Bias may be nil.
type Linear struct {
	Weight, Bias *Tensor
	planned
}

// NewLinear returns a float32 layer whose weight, of shape (out, in), and bias start uniform within 1/sqrt(in).
func NewLinear(in, out int, withBias bool) *Linear {
	return NewLinearWith(in, out, LinearOptions{NoBias: !withBias})
}

// LinearOptions adjust a Linear. The zero value is a float32 layer with a bias.
type LinearOptions struct {
	NoBias bool
	DType  DType
}

// NewLinearWith is NewLinear with options.
func NewLinearWith(in, out int, options LinearOptions) *Linear {
	weight, bias := nn.LinearWeights(autograd.Default, in, out, !options.NoBias, cmp.Or(options.DType, Float32))
	return &Linear{Weight: (*Tensor)(weight), Bias: (*Tensor)(bias)}
}

// Forward maps the last axis of x.
func (l *Linear) Forward(x *Tensor) *Tensor {
	x = l.perform(l.perform(x, nn.CutInput), nn.GatherInput)
	if l.duty != nn.CutProduct {
		return x.Linear(l.Weight, WithBias(l.Bias))
	}
	product := l.perform(x.Linear(l.Weight), nn.CutProduct)
	if l.Bias == nil {
		return product
	}
	return product.Add(l.Bias)
}

// Embedding looks up rows of a table.
type Embedding struct{ Weight *Tensor }

// NewEmbedding returns a float32 table from the standard normal distribution.
func NewEmbedding(rows, width int) *Embedding {
	return NewEmbeddingWith(rows, width, EmbeddingOptions{})
}

// EmbeddingOptions adjust a table. The zero value is float32.
type EmbeddingOptions struct{ DType DType }

// NewEmbeddingWith is NewEmbedding with options.
func NewEmbeddingWith(rows, width int, options EmbeddingOptions) *Embedding {
	return &Embedding{(*Tensor)(nn.EmbeddingWeight(autograd.Default, rows, width, cmp.Or(options.DType, Float32)))}
}

// Forward returns a row for each id.
func (e *Embedding) Forward(ids *Tensor) *Tensor { return ids.Embedding(e.Weight) }

// PaddedEmbedding is an Embedding whose row PaddingIdx gets no gradient.
type PaddedEmbedding struct {
	Weight     *Tensor
	PaddingIdx int
}

// NewPaddedEmbedding is NewEmbeddingWith for a table whose row paddingIdx starts as zeros.
// A negative one counts from the end.
func NewPaddedEmbedding(rows, width, paddingIdx int, options EmbeddingOptions) *PaddedEmbedding {
	defer fault.Name("NewPaddedEmbedding")
	if paddingIdx < -rows || paddingIdx >= rows {
		fault.Raise(fault.Value, "paddingIdx must be one of the %d rows, got %d", rows, paddingIdx)
	}
	table, row := NewEmbeddingWith(rows, width, options).Weight, (paddingIdx+rows)%rows
	table.SetRequiresGrad(false)
	return &PaddedEmbedding{table.Set(0, row).RequireGrad(), row}
}

// Forward returns a row for each id.
func (e *PaddedEmbedding) Forward(ids *Tensor) *Tensor {
	return ids.Embedding(e.Weight, WithPaddingIdx(e.PaddingIdx))
}

// Dropout, in training, zeroes each element with probability P and scales up the rest. It starts in training.
type Dropout struct {
	P   float64
	off bool
	planned
}

// SetTraining turns the layer on or off.
func (d *Dropout) SetTraining(on bool) { setMode(&d.off, on) }

func setMode(off *bool, on bool) {
	if *off == on {
		*off = !on
		modeChanges.Add(1)
	}
}

// Forward draws a mask, which is the same on every layout.
func (d *Dropout) Forward(x *Tensor) *Tensor {
	return d.perform(x, nn.CutInput).Dropout(WithP(d.P), WithTraining(!d.off))
}

// With an Eps of 0, a row of zeros would give NaN.
const normEps = 1e-5

// NormOptions adjust a norm. The zero value is a float32 layer with its usual Eps and all its parameters.
type NormOptions struct {
	Eps float64
	// NoAffine leaves out the gain and the bias, and NoBias the bias alone.
	NoAffine, NoBias bool
	DType            DType
}

func (o NormOptions) parameters(layer string, shape []int) (weight, bias *Tensor) {
	defer fault.Name(layer)
	if !(o.Eps >= 0) || math.IsInf(o.Eps, 1) {
		fault.Raise(fault.Value, "Eps must be finite and at least 0, got %v", o.Eps)
	}
	if o.NoAffine {
		tensor.Shape(shape).Check("shape")
		return nil, nil
	}
	weight = filledParameter(layer, shape, 1, o.DType)
	if !o.NoBias {
		bias = filledParameter(layer, shape, 0, o.DType)
	}
	return weight, bias
}

// lastAxes is the shape of a norm that has no Weight to tell it. The pointer keeps the layers comparable.
type lastAxes struct{ shape *[]int }

func newLastAxes(shape []int) lastAxes { return lastAxes{new(slices.Clone(shape))} }

func (l lastAxes) or(weight *Tensor) []int {
	if weight == nil && l.shape != nil {
		return *l.shape
	}
	return weight.Shape()
}

// LayerNorm gives the last axes mean 0 and variance 1, and then a gain and a bias. Bias may be nil.
// An Eps that is left out is 1e-5.
type LayerNorm struct {
	Weight, Bias *Tensor
	Eps          float64
	planned
	axes lastAxes
}

// NewLayerNorm returns a float32 norm over last axes of the given shape, with an Eps of 1e-5.
func NewLayerNorm(shape ...int) *LayerNorm { return NewLayerNormWith(shape, NormOptions{}) }

// NewLayerNormWith is NewLayerNorm with options.
func NewLayerNormWith(shape []int, options NormOptions) *LayerNorm {
	weight, bias := options.parameters("LayerNorm", shape)
	return &LayerNorm{Weight: weight, Bias: bias, Eps: cmp.Or(options.Eps, normEps), axes: newLastAxes(shape)}
}

// Forward normalises x.
func (n *LayerNorm) Forward(x *Tensor) *Tensor {
	eps := WithEps(cmp.Or(n.Eps, normEps))
	return n.perform(x, nn.CutInput).LayerNorm(n.axes.or(n.Weight), WithWeight(n.Weight), WithBias(n.Bias), eps)
}

// RMSNorm divides the last axes by their root mean square, and then gives them a gain.
// An Eps that is left out is that of NewRMSNorm.
type RMSNorm struct {
	Weight *Tensor
	Eps    float64
	planned
	axes lastAxes
}

const rmsNormEps = 0x1p-23

// NewRMSNorm returns a float32 norm over last axes of the given shape, whose Eps is float32's epsilon.
func NewRMSNorm(shape ...int) *RMSNorm { return NewRMSNormWith(shape, NormOptions{}) }

// NewRMSNormWith is NewRMSNorm with options. The usual Eps of a float64 layer is float64's epsilon.
func NewRMSNormWith(shape []int, options NormOptions) *RMSNorm {
	options.NoBias = true
	weight, _ := options.parameters("RMSNorm", shape)
	if options.DType == Float64 {
		options.Eps = cmp.Or(options.Eps, Float64.Limits().Epsilon)
	}
	return &RMSNorm{Weight: weight, Eps: cmp.Or(options.Eps, rmsNormEps), axes: newLastAxes(shape)}
}

// Forward normalises x.
func (n *RMSNorm) Forward(x *Tensor) *Tensor {
	eps := WithEps(cmp.Or(n.Eps, rmsNormEps))
	return n.perform(x, nn.CutInput).RMSNorm(n.axes.or(n.Weight), WithWeight(n.Weight), eps)
}

// GroupNorm is [Tensor.GroupNorm] as a layer. Weight and Bias may be nil, and an Eps that is left out is 1e-5.
type GroupNorm struct {
	Weight, Bias *Tensor
	Groups       int
	Eps          float64
}

// NewGroupNorm returns a norm over each of so many groups of channels.
func NewGroupNorm(groups, channels int, options NormOptions) *GroupNorm {
	defer fault.Name("NewGroupNorm")
	if groups < 1 || channels < 1 || channels%groups != 0 {
		fault.Raise(fault.Value, "channels must be a positive multiple of groups, got %d and %d", channels, groups)
	}
	weight, bias := options.parameters("NewGroupNorm", []int{channels})
	return &GroupNorm{weight, bias, groups, cmp.Or(options.Eps, normEps)}
}

// Forward normalises x, which is (batch, channels, ...).
func (n *GroupNorm) Forward(x *Tensor) *Tensor {
	return x.GroupNorm(n.Groups, WithWeight(n.Weight), WithBias(n.Bias), WithEps(cmp.Or(n.Eps, normEps)))
}

// BatchNormOptions adjust a BatchNorm.
type BatchNormOptions struct {
	NormOptions
	// Momentum is a batch's share in the running statistics, 0.1 if it is left out.
	// With Cumulative, all batches count alike.
	Momentum   float64
	Cumulative bool
	// NoRunningStats has the layer use the batch's own statistics also outside training.
	NoRunningStats bool
}

// BatchNorm is [Tensor.BatchNorm] as a layer, across all ranks. It starts in training. Its tensors may be nil.
type BatchNorm struct {
	Weight, Bias                               *Tensor
	RunningMean, RunningVar, NumBatchesTracked *Tensor `mc:",buffer"`
	// These are as in [BatchNormOptions].
	Eps, Momentum float64
	Cumulative    bool
	off           bool
}

const usualMomentum = 0.1

// NewBatchNorm returns a norm for each of so many channels.
func NewBatchNorm(channels int, options BatchNormOptions) *BatchNorm {
	defer fault.Name("NewBatchNorm")
	if channels < 0 {
		fault.Raise(fault.Value, "channels must not be negative, got %d", channels)
	}
	n := &BatchNorm{
		Eps: cmp.Or(options.Eps, normEps), Momentum: cmp.Or(options.Momentum, usualMomentum),
		Cumulative: options.Cumulative,
	}
	n.Weight, n.Bias = options.parameters("NewBatchNorm", []int{channels})
	if !options.NoRunningStats {
		n.RunningMean = filledParameter("NewBatchNorm", []int{channels}, 0, options.DType).Detach()
		n.RunningVar = filledParameter("NewBatchNorm", []int{channels}, 1, options.DType).Detach()
		n.NumBatchesTracked = Scalar[int64](0)
	}
	return n
}

// SetTraining says whether the layer uses each batch's statistics, and updates the running ones.
func (n *BatchNorm) SetTraining(on bool) { setMode(&n.off, on) }

// Forward normalises x, which is (batch, channels, ...).
func (n *BatchNorm) Forward(x *Tensor) *Tensor {
	var momentum Operand = cmp.Or(n.Momentum, usualMomentum)
	if n.Cumulative {
		momentum = nil
	}
	return x.BatchNorm(n.RunningMean, n.RunningVar, WithWeight(n.Weight),
		WithBias(n.Bias), WithTraining(!n.off || n.RunningMean == nil),
		WithMomentum(momentum), WithEps(cmp.Or(n.Eps, normEps)), WithNumBatchesTracked(n.NumBatchesTracked))
}

// ConvOptions adjust a convolution. Each slice has one number, or one for each axis of space.
// The zero value is a float32 layer with a bias, a stride and a dilation of 1, no padding and one group.
type ConvOptions struct {
	Stride, Padding, Dilation []int
	Groups                    int
	// SamePadding keeps the lengths of space. It needs a stride of 1, and no Padding.
	SamePadding bool
	// PaddingMode is "zeros" if it is empty, or else "reflect", "replicate" or "circular".
	PaddingMode string
	NoBias      bool
	DType       DType
}

// Conv is [Tensor.Conv1D] or [Tensor.Conv2D] as a layer.
// Weight has shape (out, in / groups, window...), and Bias may be nil.
type Conv struct {
	Weight, Bias *Tensor
	options      ConvOptions
}

// NewConv returns a layer whose window has one or two lengths.
// Its parameters start uniform within 1/sqrt(a window's inputs).
func NewConv(in, out int, window []int, options ConvOptions) *Conv {
	defer fault.Name("NewConv")
	o := &options
	o.Stride, o.Dilation = perAxis("Stride", o.Stride, window, 1), perAxis("Dilation", o.Dilation, window, 1)
	if o.SamePadding && (slices.Max(o.Stride) > 1 || len(o.Padding) > 0) {
		fault.Raise(fault.Value, "SamePadding needs a Stride of 1 and no Padding, got %v and %v", o.Stride, o.Padding)
	}
	o.Padding, o.Groups = perAxis("Padding", o.Padding, window, 0), cmp.Or(o.Groups, 1)
	requireOneOf("PaddingMode", cmp.Or(o.PaddingMode, "zeros"), "zeros", "reflect", "replicate", "circular")
	weight, bias := windowWeights("NewConv", out, in, out, window, o.Groups, !o.NoBias, o.DType)
	return &Conv{weight, bias, options}
}

// Forward maps the channels of each window of x, which is (batch, channels, space...).
func (c *Conv) Forward(x *Tensor) *Tensor {
	o, window := c.options, c.Weight.Shape()[2:]
	stride, dilation := perAxis("Stride", o.Stride, window, 1), perAxis("Dilation", o.Dilation, window, 1)
	var padding any = perAxis("Padding", o.Padding, window, 0)
	if o.SamePadding {
		padding = "same"
	}
	if cmp.Or(o.PaddingMode, "zeros") != "zeros" {
		var widths []int
		for axis, length := range slices.Backward(window) {
			total := 2 * o.Padding[axis]
			if o.SamePadding {
				total = dilation[axis] * (length - 1)
			}
			widths = append(widths, total/2, total-total/2)
		}
		x, padding = x.PadLast(widths, WithMode(o.PaddingMode)), 0
	}
	convolve := x.Conv2D
	if len(window) == 1 {
		convolve = x.Conv1D
	}
	return convolve(c.Weight, WithBias(c.Bias), WithStride(stride...), WithPadding(padding),
		WithDilation(dilation...), WithGroups(cmp.Or(o.Groups, 1)))
}

// ConvTransposeOptions are as [ConvOptions]. OutputPadding lengthens the end of each axis of the result.
type ConvTransposeOptions struct {
	Stride, Padding, OutputPadding, Dilation []int
	Groups                                   int
	NoBias                                   bool
	DType                                    DType
}

// ConvTranspose is [Tensor.ConvTranspose1D] or [Tensor.ConvTranspose2D] as a layer.
// Weight has shape (in, out / groups, window...), and Bias may be nil.
type ConvTranspose struct {
	Weight, Bias *Tensor
	options      []Option
}

// NewConvTranspose is [NewConv] for the transpose.
func NewConvTranspose(in, out int, window []int, options ConvTransposeOptions) *ConvTranspose {
	defer fault.Name("NewConvTranspose")
	groups := cmp.Or(options.Groups, 1)
	layer := &ConvTranspose{options: []Option{
		WithStride(perAxis("Stride", options.Stride, window, 1)...),
		WithDilation(perAxis("Dilation", options.Dilation, window, 1)...),
		WithPadding(perAxis("Padding", options.Padding, window, 0)), WithGroups(groups),
		WithOutputPadding(perAxis("OutputPadding", options.OutputPadding, window, 0)...),
	}}
	layer.Weight, layer.Bias = windowWeights("NewConvTranspose",
		in, out, out, window, groups, !options.NoBias, options.DType)
	return layer
}

// Forward spreads each position of x over a window.
func (c *ConvTranspose) Forward(x *Tensor) *Tensor {
	spread := x.ConvTranspose2D
	if c.Weight.NDim() == 3 {
		spread = x.ConvTranspose1D
	}
	return spread(c.Weight, append(slices.Clip(c.options), WithBias(c.Bias))...)
}

// perAxis returns a number for each axis of the window. The least that is allowed is also the default.
func perAxis(name string, given, window []int, least int) []int {
	if len(window) < 1 || len(window) > 2 || slices.Min(window) < 1 {
		fault.Raise(fault.Value, "window must have one or two lengths, each at least 1, got %v", window)
	}
	all := slices.Clone(given)
	if len(given) == 0 {
		all = []int{least}
	}
	if len(all) == 1 {
		all = slices.Repeat(all, len(window))
	}
	if len(all) != len(window) || slices.Min(all) < least {
		fault.Raise(fault.Value, "%s must have one integer or %d, each at least %d, got %v",
			name, len(window), least, given)
	}
	return all
}

// windowWeights takes the channels in the order of the weight's axes, and then those of the result.
func windowWeights(
	layer string, first, second, out int, window []int, groups int, withBias bool, dtype DType,
) (weight, bias *Tensor) {
	if min(first, second, groups) < 1 || first%groups != 0 || second%groups != 0 {
		fault.Raise(fault.Value, "in and out must be positive multiples of Groups, %d, got %d and %d",
			groups, first+second-out, out)
	}
	shape := append(tensor.Shape{first, second / groups}, window...)
	weight = filledParameter(layer, shape, 0, dtype)
	bound := 1 / math.Sqrt(float64(shape[1:].Size()))
	weight.FillUniform(-bound, bound)
	if withBias {
		bias = filledParameter(layer, []int{out}, 0, dtype).FillUniform(-bound, bound)
	}
	return weight, bias
}

// MoE is Mixtral's mixture of experts. The Gate scores the experts for each token, and the
// TopK best compute it. No token is dropped. A plan shards the experts with [ExpertParallel].
type MoE struct {
	Gate    *Linear
	Experts *Experts
	TopK    int
}

// Experts is a stack of gated feed-forward layers. GateUpProj has shape (experts, 2*hidden, width), and DownProj
// (experts, width, hidden). Activation is as in [Tensor.RoutedFeedForward], and "silu" if it is left out.
type Experts struct {
	GateUpProj, DownProj *Tensor
	Activation           string
}

// NewMoE returns a float32 layer. Each of its matrices starts as the weight of a Linear does.
func NewMoE(width, hidden, experts, topK int) *MoE {
	return NewMoEWith(width, hidden, experts, topK, MoEOptions{})
}

// MoEOptions adjust an MoE. The zero value is a float32 layer with "silu".
type MoEOptions struct {
	// Activation is "silu", "gelu", "gelu_tanh" or "relu".
	Activation string
	DType      DType
}

// NewMoEWith is NewMoE with options.
func NewMoEWith(width, hidden, experts, topK int, options MoEOptions) *MoE {
	defer fault.Name("MoE")
	requireOneOf("Activation", cmp.Or(options.Activation, "silu"), "silu", "gelu", "gelu_tanh", "relu")
	gate, gateUp, down := nn.MoEWeights(autograd.Default, width, hidden, experts, topK, cmp.Or(options.DType, Float32))
	return &MoE{
		&Linear{Weight: (*Tensor)(gate)}, &Experts{(*Tensor)(gateUp), (*Tensor)(down), options.Activation}, topK,
	}
}

// Forward maps the last axis of x.
func (m *MoE) Forward(x *Tensor) *Tensor {
	y, _ := m.ForwardWithLogits(x)
	return y
}

// ForwardWithLogits also returns the gate's scores, which [LoadBalancingLoss] takes.
func (m *MoE) ForwardWithLogits(x *Tensor) (y, routerLogits *Tensor) {
	routerLogits = m.Gate.Forward(x)
	best, indices := routerLogits.TopK(m.TopK)
	return m.Experts.Forward(x, indices, best.AsType(best.DType().Compute()).Softmax()), routerLogits
}

// Forward returns, for each token of x, the sum of the experts that its indices name, each times its weight.
func (e *Experts) Forward(x, indices, weights *Tensor) *Tensor {
	return x.RoutedFeedForward(indices, weights, e.GateUpProj, e.DownProj, WithActivation(cmp.Or(e.Activation, "silu")))
}
