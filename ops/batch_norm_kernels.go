package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// These compute in float32. Their operands are like the input, or have a number for each of its channels.
var (
	// channelMoments stacks the sums of each channel and of its squares, in float64, so one all-reduce serves both.
	channelMoments = step("channel_moments", xParam)
	// normalizeChannels is (x - mean) / sqrt(variance + eps) * weight + bias. Its statistics get no gradient, but with
	// of_batch set, that of x allows for them.
	normalizeChannels = step("normalize_channels", xParam, tensorParam("mean"), tensorParam("variance"),
		tensorParam("weight").Or(nil), tensorParam("bias").Or(nil),
		param("eps", bridge.KindFloat), param("of_batch", bridge.KindBool))
	// channelGradSums stacks the sums of grad, and of grad * (x - mean).
	channelGradSums = step("channel_grad_sums", tensorParam("grad"), xParam, tensorParam("mean"))
	// channelGrad is (grad - plain - (x - mean) * along) * scale.
	channelGrad = step("channel_grad", tensorParam("grad"), xParam, tensorParam("mean"),
		tensorParam("plain"), tensorParam("along"), tensorParam("scale"))
)

func init() {
	channelMoments.Define, normalizeChannels.Define = defineChannelMoments, defineNormalizeChannels
	channelGradSums.Define, channelGrad.Define = defineChannelGradSums, defineChannelGrad
}

// rowOf returns one of the vectors that a step has stacked.
func rowOf(c *call, stacked *handle, i int) *handle {
	return op.GetItem(c, stacked, []any{span{i, 1, 1}.slice()})
}

func pairOf(c *call, stacked *handle) (first, second *handle) {
	stacked = settled(c, stacked)
	shape := stacked.Spec().Shape[1:]
	return op.Reshape(c, rowOf(c, stacked, 0), shape), op.Reshape(c, rowOf(c, stacked, 1), shape)
}

func (n batchNorm) byKernels(c *call, x, mean, variance, weight, bias *handle) (result, means, variances *handle) {
	x = settled(c, x)
	if n.ofBatch {
		mean, variance = pairOf(c, c.Div(settled(c, runFused(c, channelMoments, x)[0]), max(n.count, 1)))
		variance = op.Maximum(c, c.Sub(variance, op.Square(c, mean)), 0)
	}
	mean, variance = asDType(c, mean, tensor.Float32), asDType(c, variance, tensor.Float32)
	return runFused(c, normalizeChannels, x, mean, variance, weight, bias, n.eps, n.ofBatch)[0], mean, variance
}

// describeChannels states a step whose first operands are like the input.
// Its result is too, or else is a pair of sums in a dtype.
func describeChannels(d *def, inputs int, sums tensor.DType) {
	x := d.In(0)
	labels := slices.Repeat([][]int{{1}}, d.Operands())
	for i := range inputs {
		labels[i] = sequence(x.NDim())
	}
	flopsPerElement(d, 0, 3)
	if sums == 0 {
		d.Out(x.DType, x.Shape)
		d.Labels(labels, labels[0])
		return
	}
	d.Out(sums, tensor.Shape{2, x.Shape[1]})
	d.Labels(labels, []int{dist.Whole, 1})
}

// eachPlane calls visit with the bounds of each image's part of each channel. A channel's calls come in order.
func eachPlane(l *local, visit func(channel, start, stop int)) {
	shape := l.In[0].Shape()
	size := shape[2:].Size()
	l.ForRange(shape[1], shape[0]*(size+16)+1, func(first, last int) {
		for image := 0; image < shape[0] && size > 0; image++ {
			for channel := first; channel < last; channel++ {
				start := (image*shape[1] + channel) * size
				visit(channel, start, start+size)
			}
		}
	})
}

// planes returns an operand as (batch, channels, space), and perChannel one that broadcasts to that.
func planes(l form.Local, operand int) *node {
	shape := l.In[operand].Shape()
	return l.As(operand, tensor.Float32).Reshape(shape[0], shape[1], shape[2:].Size())
}

func perChannel(l form.Local, operand int) *node { return l.As(operand, tensor.Float32).Column() }

func stackedSums(first, second *node) *node {
	return prim.Join(0, first.Sum(0, 2), second.Sum(0, 2)).Reshape(2, first.Shape[1])
}

func defineChannelMoments(d *def) {
	describeChannels(d, 1, tensor.Float64)
	d.Constant()
	// Each plane's squares are summed around its own mean, so nothing cancels in float32.
	d.Kernel(func(l *local) {
		l.Out[0] = l.Zeros(tensor.Float64, l.OutBox(0).Shape())
		x, sums, rows := floatsOf[float32](l, l.In[0]), tensor.Data[float64](l.Out[0]), kernel.Rows[float32]()
		eachPlane(l, func(channel, start, stop int) {
			plane, count := x[start:stop], float64(stop-start)
			mean := rows.Sum(plane) / float32(count)
			sums[channel] += count * float64(mean)
			sums[len(sums)/2+channel] += float64(rows.Dot(plane, plane, mean, mean)) + count*float64(mean)*float64(mean)
		})
	})
	form.SetOne(d, func(l form.Local) *node {
		x := planes(l, 0)
		count := max(x.Shape[2], 1)
		mean := x.Sum(2).Div(count)
		spread, wide := x.Sub(mean).Mul(x.Sub(mean)).Sum(2).As(prim.Float64), mean.As(prim.Float64)
		return stackedSums(wide.Mul(count), spread.Add(wide.Mul(wide).Mul(count)))
	})
}

func defineNormalizeChannels(d *def) {
	n := batchNorm{d.In(0).Shape.With(1, 1).Size(), d.Float("eps"), d.Bool("of_batch")}
	describeChannels(d, 1, 0)
	d.Kernel(func(l *local) {
		x, mean, rows := floatsOf[float32](l, l.In[0]), floatsOf[float32](l, l.In[1]), kernel.Rows[float32]()
		weight, bias := floatsOr[float32](l, l.In[3], len(mean), 1), floatsOr[float32](l, l.In[4], len(mean), 0)
		result, out := newFloats[float32](l.Stream, l.In[0].Shape())
		_, scale := newFloats[float32](l.Stream, tensor.Shape{len(mean)})
		rows.Affine(scale, floatsOf[float32](l, l.In[2]), 0, 1, float32(n.eps))
		vector.Sqrt(scale, scale)
		vector.Divide(scale, weight, scale)
		eachPlane(l, func(i, start, stop int) {
			rows.Affine(out[start:stop], x[start:stop], mean[i], scale[i], bias[i])
		})
		l.Out[0] = l.Cast(result, l.In[0].DType())
	})
	form.SetOne(d, func(l form.Local) *node {
		x := planes(l, 0).Sub(perChannel(l, 1)).Mul(perChannel(l, 2).Add(n.eps).Sqrt().Into(1))
		if l.In[3].Valid() {
			x = x.Mul(perChannel(l, 3))
		}
		if l.In[4].Valid() {
			x = x.Add(perChannel(l, 4))
		}
		return x.Reshape(l.In[0].Shape()...)
	})
	d.Constant(1, 2)
	d.GradAll(autograd.UsesInputs, n.grads)
}

func (n batchNorm) grads(c *call) []*handle {
	if !c.NoGrad {
		return gradsOfSteps(c, func(in []*handle) *handle {
			if n.ofBatch {
				in[1], in[2] = nil, nil
			}
			result, _, _ := n.steps(c, in[0], in[1], in[2], in[3], in[4])
			return result
		})
	}
	x, mean, inverse := c.Tensor(0), c.Tensor(1), op.Rsqrt(c, c.Add(c.Tensor(2), n.eps))
	grads, scale := make([]*handle, 5), inverse
	if weight := c.Tensor(3); weight != nil {
		scale = c.Mul(inverse, asDType(c, weight, tensor.Float32))
	}
	grad := placedLike(c, c.Grad, x)
	plain, along := pairOf(c, runFused(c, channelGradSums, grad, x, mean)[0])
	grads[3], grads[4] = c.Mul(along, inverse), plain
	if !c.Needs(0) {
		return grads
	}
	if !n.ofBatch {
		grads[0] = weighChannels(c, widened(c, grad), scale, nil)
		return grads
	}
	along = c.Div(c.Mul(grads[3], inverse), n.count)
	grads[0] = runFused(c, channelGrad, grad, x, mean, c.Div(plain, n.count), along, scale)[0]
	return grads
}

func defineChannelGradSums(d *def) {
	describeChannels(d, 2, tensor.Float32)
	d.Kernel(func(l *local) {
		grad, x, mean := floatsOf[float32](l, l.In[0]), floatsOf[float32](l, l.In[1]), floatsOf[float32](l, l.In[2])
		wide, rows := l.Zeros(tensor.Float64, l.OutBox(0).Shape()), kernel.Rows[float32]()
		sums := tensor.Data[float64](wide)
		eachPlane(l, func(channel, start, stop int) {
			sums[channel] += float64(rows.Sum(grad[start:stop]))
			sums[len(mean)+channel] += float64(rows.Dot(grad[start:stop], x[start:stop], 0, mean[channel]))
		})
		l.Out[0] = l.Cast(wide, tensor.Float32)
	})
	form.SetOne(d, func(l form.Local) *node {
		return stackedSums(planes(l, 0), planes(l, 0).Mul(planes(l, 1).Sub(perChannel(l, 2))))
	})
}

func defineChannelGrad(d *def) {
	describeChannels(d, 2, 0)
	d.Kernel(func(l *local) {
		var in [6][]float32
		for i := range in {
			in[i] = floatsOf[float32](l, l.In[i])
		}
		grad, x, mean, plain, along, scale := in[0], in[1], in[2], in[3], in[4], in[5]
		result, out := newFloats[float32](l.Stream, l.In[0].Shape())
		rows := kernel.Rows[float32]()
		eachPlane(l, func(i, start, stop int) {
			rows.Affine(out[start:stop], x[start:stop], mean[i], -along[i]*scale[i], -plain[i]*scale[i])
			rows.AddScaled(out[start:stop], out[start:stop], grad[start:stop], scale[i])
		})
		l.Out[0] = l.Cast(result, l.In[0].DType())
	})
	form.SetOne(d, func(l form.Local) *node {
		centered := planes(l, 1).Sub(perChannel(l, 2))
		return planes(l, 0).Sub(perChannel(l, 3)).Sub(centered.Mul(perChannel(l, 4))).
			Mul(perChannel(l, 5)).Reshape(l.In[0].Shape()...)
	})
}
