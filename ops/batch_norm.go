package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	weight := tensorParam("weight").Or(nil)
	bias := tensorParam("bias").Or(nil)
	eps := param("eps", bridge.KindFloat).Or(1e-5)
	register(&record{
		Name: "batch_norm", Go: "BatchNorm", Python: inFunctional, Define: defineBatchNorm,
		Doc: "Returns input, (batch, channels, ...), with each channel normalised, times weight, plus bias. In training it uses the statistics " +
			"of the whole batch, on all ranks, and updates the running ones in place. With no momentum, those become the mean of num_batches_tracked batches.",
		Params: params{
			inputParam, {Name: "running_mean", Nullable: true}, {Name: "running_var", Nullable: true}, weight, bias,
			param("training", bridge.KindBool).Or(false),
			{Name: "momentum", Kind: bridge.KindFloat, Nullable: true, Optional: true, Default: bridge.Pack(0.1)},
			eps, tensorParam("num_batches_tracked").Or(nil).Keyword(),
		},
		Effects: func(argument arguments) autograd.Effects {
			tracks := !argument("running_mean").IsNone() || !argument("num_batches_tracked").IsNone()
			return when(argument("training").Scalar.Bits() != 0 && tracks, autograd.WritesState)
		},
		Samples: samples{
			{reals(2, 2, 9), nil, nil, reals(2), reals(2), true}, {reals(5, 2), reals(2), within(0.5, 2, 2)},
		},
	})
	register(&record{
		Name: "group_norm", Go: "GroupNorm", Python: inFunctional, Define: defineGroupNorm,
		Doc:     "Returns input, (batch, channels, ...), normalised over each of num_groups groups of channels, times weight, plus bias.",
		Params:  params{inputParam, param("num_groups", bridge.KindInt), weight, bias, eps},
		Samples: samples{{reals(2, 4, 3), 2, reals(4), reals(4)}},
	})
}

// requireChannels checks the input, and operands that have a number for each of its channels.
func requireChannels(d *def, operands ...int) {
	requireFloat(d, 0)
	requireDims(d, 0, 2)
	for _, i := range operands {
		if in, x := d.In(i), d.In(0).Shape; in != nil {
			requireFloat(d, i)
			if !in.Shape.Equal(x[1:2]) {
				fault.Raise(fault.Value, "%s must have shape %v for input of shape %v, got %v",
					d.Label(i), x[1:2], x, in.Shape)
			}
		}
	}
	if eps := d.Float("eps"); !(eps >= 0) {
		fault.Raise(fault.Value, "eps must not be negative, got %v", eps)
	}
}

// weighChannels multiplies by a weight and adds a bias, either of which may be nil.
func weighChannels(c *call, x, weight, bias *handle) *handle {
	if weight != nil {
		x = c.Mul(x, byChannel(c, widened(c, weight), x.Spec().NDim()))
	}
	if bias != nil {
		x = c.Add(x, byChannel(c, widened(c, bias), x.Spec().NDim()))
	}
	return x
}

func defineGroupNorm(d *def) {
	requireChannels(d, 1, 2)
	x, groups, eps := d.In(0), d.Int("num_groups"), d.Float("eps")
	if groups < 1 || x.Shape[1]%groups != 0 {
		fault.Raise(fault.Value,
			"num_groups must be positive and divide the channels of input, which has shape %v, got %d", x.Shape, groups)
	}
	grouped := slices.Insert(x.Shape.With(1, x.Shape[1]/groups), 1, groups)
	d.Expand(func(c *call) *handle {
		normalized := op.LayerNorm(c, op.Reshape(c, widened(c, c.Tensor(0)), grouped), grouped[2:], op.WithEps(eps))
		return asDType(c, weighChannels(c, op.Reshape(c, normalized, x.Shape), c.Tensor(1), c.Tensor(2)), x.DType)
	})
}

// The operands of batch_norm after the input.
const runningMean, runningVariance, normWeight, normBias, batchesTracked = 1, 2, 3, 4, 5

// batchNorm describes a norm of each channel over count elements.
type batchNorm struct {
	count int
	eps   float64
	// ofBatch says that the statistics are the input's own.
	ofBatch bool
}

func defineBatchNorm(d *def) {
	requireChannels(d, runningMean, runningVariance, normWeight, normBias)
	x, momentum, tracked := d.In(0), d.Attr("momentum"), d.In(batchesTracked)
	n, isRunning := batchNorm{x.Shape.With(1, 1).Size(), d.Float("eps"), d.Bool("training")}, d.In(runningMean) != nil
	switch {
	case isRunning != (d.In(runningVariance) != nil) || !isRunning && !n.ofBatch:
		fault.Raise(fault.Value, "running_mean and running_var must both be tensors, or in training, may both be None")
	case n.ofBatch && n.count == 1:
		fault.Raise(fault.Value, "training needs more than one value for each channel, got input of shape %v", x.Shape)
	case tracked != nil && (tracked.NDim() != 0 || !tracked.DType.IsInteger()):
		fault.Raise(fault.Value, "num_batches_tracked must be a 0-d integer, got %v", tracked)
	case momentum.IsNone() && tracked == nil && n.ofBatch && isRunning:
		fault.Raise(fault.Value, "momentum may be None only with num_batches_tracked")
	}
	// The kernels work along each channel's space, and gain nothing where that is short.
	hasKernels := x.Shape[2:].Size() >= 8 && x.DType.Compute() == tensor.Float32
	d.Expand(func(c *call) *handle {
		var result, mean, variance *handle
		if !n.ofBatch {
			mean, variance = c.Tensor(runningMean), c.Tensor(runningVariance)
		}
		if hasKernels && (n.ofBatch || c.NoGrad || !mean.RequiresGrad() && !variance.RequiresGrad()) {
			result, mean, variance = n.byKernels(c, c.Tensor(0), mean, variance,
				c.Tensor(normWeight), c.Tensor(normBias))
		} else {
			result, mean, variance = n.steps(c, c.Tensor(0), mean, variance, c.Tensor(normWeight), c.Tensor(normBias))
		}
		if n.ofBatch {
			n.track(c, mean, variance, momentum)
		}
		return result
	})
}

// steps finds the statistics if it is given none, and returns them too.
func (n batchNorm) steps(c *call, x, mean, variance, weight, bias *handle) (result, means, variances *handle) {
	dtype, ndim := x.Spec().DType, x.Spec().NDim()
	average := func(t *handle) *handle {
		return settled(c, c.Div(op.Sum(c, t, op.WithAxes(slices.Delete(sequence(ndim), 1, 2))), max(n.count, 1)))
	}
	x = widened(c, settled(c, x))
	if mean == nil {
		mean = average(x)
	}
	x = c.Sub(x, byChannel(c, widened(c, mean), ndim))
	if variance == nil {
		variance = average(op.Square(c, x))
	}
	x = c.Mul(x, byChannel(c, op.Rsqrt(c, c.Add(widened(c, variance), n.eps)), ndim))
	return asDType(c, weighChannels(c, x, weight, bias), dtype), mean, variance
}

// track moves the caller's running statistics towards those of a batch. An empty batch leaves them.
func (n batchNorm) track(c *call, mean, variance *handle, momentum bridge.Arg) {
	defer func(noGrad bool) { c.NoGrad = noGrad }(c.NoGrad)
	c.NoGrad = true
	next := map[int]*handle{}
	var share any = momentum.Scalar
	if count := c.Tensor(batchesTracked); count != nil {
		next[batchesTracked] = c.Add(count, 1)
		if momentum.IsNone() {
			share = c.Div(1, op.AsType(c, next[batchesTracked], mean.Spec().DType))
		}
	}
	if c.Tensor(runningMean) != nil && n.count > 0 {
		for i, seen := range []*handle{mean, c.Mul(variance, float64(n.count)/float64(n.count-1))} {
			old := widened(c, c.Tensor(runningMean+i))
			next[runningMean+i] = c.Add(c.Sub(old, c.Mul(old, share)), c.Mul(seen, share))
		}
	}
	for _, i := range []int{runningMean, runningVariance, batchesTracked} {
		if target := tape.Given(c, i); target != nil && next[i] != nil {
			c.ApplyInPlace(ref.Copy, bridge.PackAll([]any{target, next[i]}))
		}
	}
}
