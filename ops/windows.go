package ops

import (
	"math"
	"sort"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/conv"
	"github.com/meshcast/meshcast/tensor"
)

// Pooling and interpolation work one axis at a time. Each output there reads a window of the inputs.

// The kinds of window. The first three slide as a convolution's does.
const (
	addedUp = iota
	averagedInside
	averagedWithPadding
	adaptive
	nearest
	nearestExact
	linearTaps
	cubicTaps
	smoothLinear
	smoothCubic
)

// windows describes those of one axis. For interpolation, ratio is the inputs' spacing of two outputs.
type windows struct {
	conv.Axis
	axis, kind, alignsCorners int
	ratio                     float64
}

var windowParams = params{param("windows", bridge.KindInts), param("ratio", bridge.KindFloat)}

func (w *windows) fields() []*int {
	return append(fieldsOf(&w.Axis), &w.axis, &w.kind, &w.alignsCorners)
}

func windowsOf(d *def) (w windows) {
	unpack(d, "windows", w.fields())
	w.ratio = d.Float("ratio")
	return w
}

func (w windows) run(c *call, r *record, args ...any) []*handle {
	return runFused(c, r, append(args, packed(w.fields()), w.ratio)...)
}

// center returns where an output lies among the inputs.
func (w windows) center(o int) float64 {
	if w.alignsCorners != 0 {
		return w.ratio * float64(o)
	}
	return w.ratio*(float64(o)+0.5) - 0.5
}

// support returns how far a smoothing filter reaches.
func (w windows) support() float64 { return max(w.ratio, 1) * float64(1+w.kind-smoothLinear) }

// bounds returns the range of inputs in an output's window. Neither end ever moves back.
func (w windows) bounds(o int) (start, stop int) {
	within := func(i int) int { return min(max(i, 0), w.In-1) }
	switch w.kind {
	case adaptive:
		return scaled(o, w.In, w.Out, 0), scaled(o+1, w.In, w.Out, w.Out-1)
	case nearest, nearestExact:
		// PyTorch decides this in float32.
		start = within(int(float32(w.ratio) * (float32(o) + 0.5*float32(w.kind-nearest))))
		return start, start + 1
	case linearTaps, cubicTaps:
		left, more := int(math.Floor(w.center(o))), w.kind-linearTaps
		return within(left - more), within(left+1+more) + 1
	case smoothLinear, smoothCubic:
		middle := w.ratio*(float64(o)+0.5) + 0.5
		return within(int(middle - w.support())), min(int(middle+w.support()), w.In)
	default:
		return w.Reads(o, 1)
	}
}

// scaled returns (i*in + plus) / out, without overflow unless both lengths are huge.
func scaled(i, in, out, plus int) int { return i*(in/out) + (i*(in%out)+plus)/out }

// taps returns the inputs that an output reads.
func (w windows) taps(o int) span {
	start, stop := w.bounds(o)
	if w.Dilation <= 1 {
		return span{start, max(stop-start, 0), 1}
	}
	start += (w.Dilation - (start-o*w.Stride+w.Before)%w.Dilation) % w.Dilation
	return span{start, max(stop-start+w.Dilation-1, 0) / w.Dilation, w.Dilation}
}

// weigh appends the weight of each tap, or just one if they all have the same.
func (w windows) weigh(weights []float64, o int, taps span) []float64 {
	switch w.kind {
	case averagedInside, adaptive:
		return append(weights, 1/float64(taps.count))
	case averagedWithPadding:
		return append(weights, 1/float64(min(w.Size, w.In+2*w.Before-o*w.Stride)))
	case addedUp, nearest, nearestExact:
		return append(weights, 1)
	}
	weights = append(weights, make([]float64, taps.count)...)
	own := weights[len(weights)-taps.count:]
	if w.kind >= smoothLinear {
		w.smooth(own, o, taps.start)
		return weights
	}
	// Taps past an end read the element there.
	at, more := w.center(o), w.kind-linearTaps
	for i := int(math.Floor(at)) - more; i <= int(math.Floor(at))+1+more; i++ {
		own[min(max(i-taps.start, 0), taps.count-1)] += filter(float64(i)-at, more == 1, -0.75)
	}
	return weights
}

func (w windows) smooth(weights []float64, o, start int) {
	total := 0.0
	for i := range weights {
		weights[i] = filter((float64(start+i)+0.5-w.ratio*(float64(o)+0.5))/max(w.ratio, 1),
			w.kind == smoothCubic, -0.5)
		total += weights[i]
	}
	for i := 0; i < len(weights) && total != 0; i++ {
		weights[i] /= total
	}
}

// filter is the triangle, or Keys' cubic with a parameter.
func filter(x float64, isCubic bool, a float64) float64 {
	x = math.Abs(x)
	switch {
	case !isCubic:
		return max(1-x, 0)
	case x < 1:
		return ((a+2)*x-a-3)*x*x + 1
	case x < 2:
		return a * (((x-5)*x+8)*x - 4)
	}
	return 0
}

// reads is the halo of a box of outputs, and readers that of a box of inputs.
func (w windows) reads() halo {
	return halo{w.axis, func(first, count int) (start, stop int) {
		if count > 0 {
			start, _ = w.bounds(first)
			_, stop = w.bounds(first + count - 1)
		}
		return start, stop
	}}
}

func (w windows) readers() halo {
	return halo{w.axis, func(first, count int) (start, stop int) {
		if count > 0 {
			start = sort.Search(w.Out, func(o int) bool { _, end := w.bounds(o); return end > first })
			stop = sort.Search(w.Out, func(o int) bool { begin, _ := w.bounds(o); return begin >= first+count })
		}
		return start, stop
	}}
}

// pairing is a rank's inputs and outputs along the axis, by their global positions. Each position is a run of inner
// elements, in each of outer matrices.
type pairing struct {
	windows
	in, out      span
	outer, inner int
}

// pair returns what the rank needs of each of its first operands. Those are the inputs, or with back set, the outputs.
func (w windows) pair(l *local, from tensor.Shape, back bool, operands int) (p pairing, parts []tensor.Dense) {
	box, h := l.OutBox(0), w.reads()
	if back {
		h = w.readers()
	}
	p = pairing{windows: w, outer: box.Shape()[:w.axis].Size(), inner: box.Shape()[w.axis+1:].Size()}
	for i := range operands {
		part, at := withHalo(l, i, from, box, h)
		parts, p.in = append(parts, part), span{at[0], part.Shape()[w.axis], 1}
	}
	p.out = span{box.Corner[w.axis], box.Shape()[w.axis], 1}
	if back {
		p.in, p.out = p.out, p.in
	}
	return p, parts
}

// window is an output's taps, counted from a rank's first input, and their weights.
type window struct {
	span
	weights []float64
}

func (v *window) weight(tap int) float64 { return v.weights[min(tap, len(v.weights)-1)] }

// inBlocks visits the windows of the rank's outputs, so many at a time that their table stays small.
func (p pairing) inBlocks(visit func(first int, block []window, taps int)) {
	const blockWindows = 4096
	for first := 0; first < p.out.count && p.outer*p.inner > 0; first += blockWindows {
		block, total := make([]window, min(blockWindows, p.out.count-first)), 0
		var weights []float64
		for i := range block {
			o, before := p.out.start+first+i, len(weights)
			taps := p.taps(o)
			weights = p.weigh(weights, o, taps)
			taps.start, total = taps.start-p.in.start, total+taps.count
			block[i] = window{taps, weights[before:]}
		}
		visit(first, block, total)
	}
}

// table returns, for a form, each output's taps and their weights, (outputs, most taps). A missing tap is -1.
func (p pairing) table(l *local) (taps, weights *node) {
	most := 1
	for o := range p.out.count {
		most = max(most, p.taps(p.out.start+o).count)
	}
	var host tensor.Stream
	defer host.Close()
	shape := tensor.Shape{p.out.count, most}
	places, shares := host.Full(tensor.Int64, shape, tensor.IntScalar(-1)), host.Zeros(tensor.Float64, shape)
	p.inBlocks(func(first int, block []window, _ int) {
		for i, v := range block {
			for tap := range v.count {
				if at, input := (first+i)*most+tap, v.start+tap*v.step; input >= 0 && input < p.in.count {
					tensor.Data[int](places)[at], tensor.Data[float64](shares)[at] = input, v.weight(tap)
				}
			}
		}
	})
	return tensors.Node(l.Stream, places), tensors.Node(l.Stream, shares)
}

// axisFirst returns part as (length, others), and axisBack undoes that for a result.
func (p pairing) axisFirst(l *local, part tensor.Dense) *node {
	length := part.Shape()[p.axis]
	return tensors.Node(l.Stream, part).Reshape(p.outer, length, p.inner).
		Permute([]int{1, 0, 2}).Reshape(length, p.outer*p.inner)
}

func (p pairing) axisBack(l *local, n *node) *node {
	return n.Reshape(n.Shape[0], p.outer, p.inner).Permute([]int{1, 0, 2}).Reshape(l.OutBox(0).Shape()...)
}
