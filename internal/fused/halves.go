package fused

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// costsTwoProducts states the work and the FLOPs of a half's products with its weights.
func costsTwoProducts(d *autograd.Def) {
	rows, first := d.In(0).Shape[:2].Size(), d.In(1).Shape.Size()
	d.Work(rows*first/16 + first)
	tape.SetFLOPs(d, 2*float64(rows)*float64(first+d.In(3).Shape.Size()))
}

var attentionHalf = &autograd.Op{
	Name: "fused_attention", Results: autograd.ListResult,
	Params: []bridge.Param{
		required("x"), required("qkv"), required("qkv_bias"), required("output"), nullable("bias"), nullable("allowed"),
		nullable("keys"), nullable("values"), attribute("position", bridge.KindOperand), slotsParam,
		attribute("scale", bridge.KindFloat), attribute("causal", bridge.KindBool),
		attribute("fill", bridge.KindFloat), attribute("blind", bridge.KindFloat), returnsBuffers,
	},
	Define: func(d *autograd.Def) {
		x, heads := d.In(0).Shape, d.In(1).Shape[0]
		maskLabels := func(operand int) []int {
			if d.In(operand) == nil {
				return nil
			}
			lead := autograd.BroadcastLabels(d.In(operand).Shape[:2], tensor.Shape{x[0], heads})
			return append(lead, dist.Whole, dist.Whole)
		}
		d.Out(tensor.Float32, x)
		labelled(d, [][]int{
			streamLabels, weightLabels, weightLabels, weightLabels, maskLabels(4), maskLabels(5), headLabels, headLabels,
		}, withBuffers(d, 6, streamLabels)...)
		costsTwoProducts(d)
		settings := headsJob[float32]{
			scale: d.Float("scale"), causal: d.Bool("causal"), fill: d.Float("fill"), blind: d.Float("blind"),
		}
		d.Kernel(func(l *dist.Local) {
			projected := multiply(l.Stream, l.In[0], l.In[1], false, floats(l, 2), nil)
			batch, tokens, heads, width := l.In[0].Shape()[0], x[1], l.In[3].Shape()[0], l.In[3].Shape()[1]
			split := l.Reshape(projected, tensor.Shape{batch, tokens, heads, 3 * width}).SwapAxes(1, 2)
			merged := l.New(tensor.Float32, tensor.Shape{batch, tokens, heads, width})
			job := settings
			third := func(i int) tensor.Dense { return split.Slice(3, i*width, width, 1) }
			job.batch, job.heads, job.keyHeads, job.tokens, job.width = batch, heads, heads, tokens, width
			job.query, job.key, job.value = stackOf[float32](third(0)), stackOf[float32](third(1)), stackOf[float32](third(2))
			job.bias, job.allowed, job.out = l.In[4], l.In[5], stackOf[float32](merged.SwapAxes(1, 2))
			if l.In[6].Valid() {
				job.runCached(l.Stream, l.In[6], l.In[7], slotsOf(l))
			} else {
				job.run(l.Stream)
			}
			rows := l.Reshape(merged, tensor.Shape{batch, tokens, heads * width})
			l.Out[0] = multiply(l.Stream, rows, l.In[3], true, nil, nil)
		})
		at := prim.Attention{Scale: settings.scale, Fill: settings.fill, Blind: settings.blind}
		if settings.causal {
			at.Position = 0
		}
		setCachedForm(d, 6, func(l form.Local) []*prim.Node { return attentionHalfForm(l, at) })
	},
}

var feedForwardHalf = &autograd.Op{
	Name: "fused_feed_forward",
	Params: []bridge.Param{
		required("x"), required("up"), nullable("bias"), required("down"), attribute("activation", bridge.KindInt),
	},
	Define: func(d *autograd.Def) {
		vector := &kernel.Float32
		activations := [...]func(out, a []float32){ReLU: vector.ReLU, GELU: vector.GELU, GELUTanh: vector.GELUTanh}
		activation := Activation(d.Int("activation"))
		activate := activations[activation]
		d.Out(tensor.Float32, d.In(0).Shape)
		labelled(d, [][]int{streamLabels, weightLabels, {byGroup}, weightLabels}, streamLabels)
		costsTwoProducts(d)
		d.Kernel(func(l *dist.Local) {
			hidden := multiply(l.Stream, l.In[0], l.In[1], false, floats(l, 2), activate)
			l.Out[0] = multiply(l.Stream, hidden, l.In[3], true, nil, nil)
		})
		form.SetOne(d, func(l form.Local) *prim.Node {
			hidden := product(l.Node(0), l.Node(1), false, l.As(2, tensor.Float32))
			return product(activation.form(hidden), l.Node(3), true, nil)
		})
	},
}

var addAndNorm = &autograd.Op{
	Name: "fused_add_and_norm", Results: autograd.ListResult,
	Params: []bridge.Param{
		required("stream"), nullable("product"), nullable("bias"), nullable("gain"), nullable("offset"),
		attribute("normalize", bridge.KindBool), attribute("centered", bridge.KindBool),
		attribute("eps", bridge.KindFloat), attribute("keep_sum", bridge.KindBool),
	},
	Define: func(d *autograd.Def) {
		shape, normalize := d.In(0).Shape, d.Bool("normalize")
		n := kernel.Norm{Centered: d.Bool("centered"), Eps: d.Float("eps")}
		out := [][]int{streamLabels}
		if d.Bool("keep_sum") {
			out = append(out, streamLabels)
		}
		for range out {
			d.Out(tensor.Float32, shape)
		}
		labelled(d, [][]int{streamLabels, streamLabels}, out...)
		d.Kernel(func(l *dist.Local) { addAndNormRows(l, shape[2], normalize, n) })
		form.Set(d, func(l form.Local) []*prim.Node { return addAndNormForm(l, normalize, n) })
	},
}

func addAndNormRows(l *dist.Local, width int, normalize bool, n kernel.Norm) {
	rowOr := func(operand int, value int64) []float32 {
		if l.In[operand].Valid() || !normalize {
			return floats(l, operand)
		}
		return tensor.Data[float32](l.Full(tensor.Float32, tensor.Shape{width}, tensor.IntScalar(value)))
	}
	stream, product, bias, gain, offset := floats(l, 0), floats(l, 1), floats(l, 2), rowOr(3, 1), rowOr(4, 0)
	results := tensor.Data[float32](l.NewOut(0))
	sums := results
	if len(l.Out) > 1 {
		sums = tensor.Data[float32](l.NewOut(1))
	}
	rows := kernel.Rows[float32]()
	l.ForRange(len(stream)/width, width, func(first, stop int) {
		for i := first * width; i < stop*width; i += width {
			sum := stream[i:][:width]
			if l.In[1].Valid() {
				addend := product[i:][:width]
				if sum = sums[i:][:width]; bias != nil {
					rows.Add(sum, addend, bias)
					addend = sum
				}
				rows.Add(sum, stream[i:][:width], addend)
			}
			if normalize {
				rows.Normalize(n, results[i:][:width], sum, gain, offset)
			}
		}
	})
}
