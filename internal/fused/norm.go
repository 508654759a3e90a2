package fused

import (
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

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
			d.Out(d.In(0).DType, shape)
		}
		labelled(d, [][]int{streamLabels, streamLabels}, out...)
		setKernel(d,
			func(l *dist.Local) { addAndNormRows[float32](l, shape[2], normalize, n) },
			func(l *dist.Local) { addAndNormRows[float64](l, shape[2], normalize, n) })
		form.Set(d, func(l form.Local) []*prim.Node { return addAndNormForm(l, normalize, n) })
	},
}

// zeros is the offset of most norms. Nothing writes to it.
var zeros [1 << 14]float64

// gainAndOffset returns a norm's two operands, from one on. It fills in those that are None.
func gainAndOffset[T kernel.Float](l *dist.Local, first, width int) (gain, offset []T) {
	rowOr := func(operand int, value int64) []T {
		if l.In[operand].Valid() {
			return floats[T](l, operand)
		}
		if value == 0 && width <= len(zeros) {
			return unsafe.Slice((*T)(unsafe.Pointer(&zeros)), width)
		}
		return tensor.Data[T](l.Full(tensor.DTypeOf[T](), tensor.Shape{width}, tensor.IntScalar(value)))
	}
	return rowOr(first, 1), rowOr(first+1, 0)
}

func addAndNormRows[T kernel.Float](l *dist.Local, width int, normalize bool, n kernel.Norm) {
	stream, product, bias := floats[T](l, 0), floats[T](l, 1), floats[T](l, 2)
	var gain, offset []T
	if normalize {
		gain, offset = gainAndOffset[T](l, 3, width)
	}
	results := tensor.Data[T](l.NewOut(0))
	sums := results
	if len(l.Out) > 1 {
		sums = tensor.Data[T](l.NewOut(1))
	}
	rows := kernel.Rows[T]()
	l.ForRange(len(stream)/width, width, func(first, stop int) {
		for i := first * width; i < stop*width; i += width {
			sum := stream[i:][:width]
			if l.In[1].Valid() {
				addend := product[i:][:width]
				sum = sums[i:][:width]
				if bias != nil {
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

func addAndNormForm(l form.Local, normalize bool, n kernel.Norm) []*prim.Node {
	sum := l.Node(0)
	if addend := l.Node(1); addend != nil {
		if bias := l.Node(2); bias != nil {
			addend = addend.Add(bias.As(sum.DType))
		}
		sum = sum.Add(addend)
	}
	if !normalize {
		return []*prim.Node{sum, sum}
	}
	return []*prim.Node{normForm(sum, n, l.Node(3), l.Node(4)), sum}
}

// normForm normalises the last axis. The gain and the offset may be nil.
func normForm(x *prim.Node, n kernel.Norm, gain, offset *prim.Node) *prim.Node {
	last := len(x.Shape) - 1
	mean := func(x *prim.Node) *prim.Node { return x.Sum(last).Div(x.Shape[last]) }
	if n.Centered {
		x = x.Sub(mean(x))
	}
	x = x.Mul(mean(x.Mul(x)).Add(n.Eps).Sqrt().Into(1))
	if gain != nil {
		x = x.Mul(gain.As(x.DType))
	}
	if offset != nil {
		x = x.Add(offset.As(x.DType))
	}
	return x
}
