package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/attend"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

var (
	attendHeads = &record{
		Name: "attend_heads", Params: slices.Concat(attentionOperands, drawParams[1:], attentionSettings),
		Define: defineAttendHeads,
	}
	// attendHeadsGrad returns the gradients of the query, the key and the value.
	attendHeadsGrad = &record{
		Name: "attend_heads_grad", Results: 3, Define: defineAttendHeadsGrad,
		Params: slices.Concat(attentionOperands, drawParams[1:], params{tensorParam("grad")}, attentionSettings),
	}
)

// attentionLabels lets the leading axes and the queries be cut. It also returns the shape of the scores.
func attentionLabels(d *def) (labels [][]int, scores tensor.Shape) {
	lead, queries, _ := lastTwo(d.In(0).Shape)
	n := len(lead)
	scores = append(lead, queries, d.In(1).Shape[n])
	query, key := labelsExcept(n+2, n+1), labelsExcept(n+2, n, n+1)
	var mask []int
	if in := d.In(3); in != nil && in.NDim() > 0 {
		mask = autograd.BroadcastLabels(in.Shape, scores)
		mask[len(mask)-1] = dist.Whole
	}
	return [][]int{query, key, key, mask, nil, nil, query}[:d.Operands()], scores
}

func defineAttendHeads(d *def) {
	a, last := attentionOf(d), d.In(0).NDim()-1
	labels, scores := attentionLabels(d)
	d.Out(a.dtype, scores.With(last, d.In(2).Shape[last]))
	d.Labels(labels, labels[0])
	d.Work(productWork(scores.Size(), 2*d.In(0).Shape[last]))
	a.countProducts(d, scores, 1, 1)
	d.Kernel(byPrecision(a.dtype, func(l *local) { attendForward[float32](l, a, scores) },
		func(l *local) { attendForward[float64](l, a, scores) }))
	form.SetOne(d, func(l form.Local) *node { return a.inPrimitives(l, scores).Result() })
	d.GradAll(autograd.UsesInputs, func(c *call) []*handle {
		if c.NoGrad && !c.Needs(3) {
			return runFused(c, attendHeadsGrad, c.In(0), c.In(1), c.In(2), c.In(3),
				c.In(4), c.In(5), c.Grad, a.dropout, a.causal, a.scale)
		}
		return gradsOfSteps(c, func(in []*handle) *handle { return a.steps(c, in, c.In(4), c.In(5)) })
	})
}

func defineAttendHeadsGrad(d *def) {
	a := attentionOf(d)
	labels, scores := attentionLabels(d)
	for i := range 3 {
		d.Out(a.dtype.Compute(), d.In(i).Shape)
	}
	d.Labels(labels, labels[:3]...)
	d.Work(productWork(scores.Size(), 5*d.In(0).Shape[len(scores)-1]))
	// The scores are computed again.
	a.countProducts(d, scores, 3, 2)
	d.Kernel(byPrecision(a.dtype, func(l *local) { attendBackward[float32](l, a, scores) },
		func(l *local) { attendBackward[float64](l, a, scores) }))
	form.Set(d, func(l form.Local) []*node { return a.inPrimitives(l, scores).Grads(l.Node(6)) })
}

// heads is a rank's part of an attention.
type heads[T kernel.Float] struct {
	shared                  attend.Head[T]
	query, key, value, mask tensor.Dense
	// corner is where the queries lie among the global scores.
	corner []int
	scores tensor.Shape
	count  int
}

// headsOf takes the operands of attendHeads.
func headsOf[T kernel.Float](l *local, a attention, scores tensor.Shape, in []tensor.Dense) *heads[T] {
	dtype := tensor.DTypeOf[T]()
	h := &heads[T]{
		query: l.Cast(in[0], dtype), key: l.Cast(in[1], dtype), value: l.Cast(in[2], dtype),
		corner: l.InBox(0).Corner, scores: scores,
	}
	lead, queries, width := lastTwo(h.query.Shape())
	_, keys, valueWidth := lastTwo(h.value.Shape())
	h.count = lead.Size()
	h.shared = attend.Head[T]{
		Queries: queries, Keys: keys, Width: width, ValueWidth: valueWidth, Scale: T(a.scale), Causal: a.causal,
		Position: h.corner[len(lead)], Dropout: dropoutOf(a.dropout, in[4], in[5]),
		DropoutStride: scores[len(lead)+1], Poll: l.CheckInterrupt,
	}
	if mask := in[3]; mask.Valid() {
		if mask.DType() != tensor.Bool {
			mask = l.Cast(mask, dtype)
		}
		h.mask = mask.Broadcast(append(lead, queries, scores[len(lead)+1]))
	}
	return h
}

// matrixAt returns one matrix of a stack, counted in row-major order.
func matrixAt[T kernel.Number](d tensor.Dense, index int) kernel.Matrix[T] {
	lead, _, _ := lastTwo(d.Shape())
	strides, offset := d.Strides(), 0
	for axis, n := range slices.Backward(lead) {
		offset, index = offset+index%n*strides[axis], index/n
	}
	if d.Size() == 0 {
		return kernel.Matrix[T]{First: new(T)}
	}
	return kernel.Matrix[T]{
		First: (*T)(d.Pointer()), Row: strides[len(lead)], Column: strides[len(lead)+1],
	}.Shifted(offset)
}

func (h *heads[T]) at(index int) attend.Head[T] {
	head := h.shared
	head.Query = matrixAt[T](h.query, index)
	head.Key = matrixAt[T](h.key, index)
	head.Value = matrixAt[T](h.value, index)
	if h.mask.Valid() && h.mask.DType() == tensor.Bool {
		head.Allowed = matrixAt[uint8](h.mask, index)
	} else if h.mask.Valid() {
		head.Bias = matrixAt[T](h.mask, index)
	}
	head.DropoutIndex = h.firstScore(index) + head.Position*head.DropoutStride
	return head
}

// firstScore returns the global index at which a head's scores begin.
func (h *heads[T]) firstScore(index int) (first int) {
	lead, _, _ := lastTwo(h.query.Shape())
	for axis, n := range slices.Backward(lead) {
		first, index = first+(h.corner[axis]+index%n)*h.scores[axis+1:].Size(), index/n
	}
	return first
}

// newHeads returns a result whose heads lie side by side in memory if those of like do,
// so that merging them copies nothing.
func newHeads(l *local, like tensor.Dense, shape tensor.Shape) tensor.Dense {
	heads, strides := len(shape)-3, like.Strides()
	if heads < 0 || strides[heads] >= strides[heads+1] {
		return l.New(like.DType(), shape)
	}
	return l.New(like.DType(), shape.With(heads, shape[heads+1]).With(heads+1, shape[heads])).SwapAxes(heads, heads+1)
}

// withScratch is ForRange for items that need working memory.
func withScratch[T kernel.Float](l *local, items, cost, size int, body func(item int, scratch []T)) {
	if items == 0 {
		return
	}
	l.ForRange(items, cost, func(start, stop int) {
		s := l.Fork()
		defer s.Close()
		_, scratch := newFloats[T](s, tensor.Shape{size})
		for item := start; item < stop; item++ {
			body(item, scratch)
		}
	})
}

// A task has enough queries to outweigh arranging the keys for them.
const taskQueries = 384

func attendForward[T kernel.Float](l *local, a attention, scores tensor.Shape) {
	h := headsOf[T](l, a, scores, l.In)
	out, queries := newHeads(l, h.query, l.OutBox(0).Shape()), h.shared.Queries
	parts := (queries + taskQueries - 1) / taskQueries
	cost := productWork(min(queries, taskQueries)*h.shared.Keys, 2*h.shared.Width)
	withScratch(l, h.count*parts, cost, h.shared.ForwardScratch(), func(item int, scratch []T) {
		head, first := h.at(item/parts), item%parts*taskQueries
		head.Forward(matrixAt[T](out, item/parts), first, min(first+taskQueries, queries), scratch)
	})
	l.Out[0] = l.Cast(out, a.dtype)
}

func attendBackward[T kernel.Float](l *local, a attention, scores tensor.Shape) {
	h, grad := headsOf[T](l, a, scores, l.In), l.Cast(l.In[6], tensor.DTypeOf[T]())
	for i, in := range []tensor.Dense{h.query, h.key, h.value} {
		l.Out[i] = newHeads(l, in, in.Shape())
	}
	cost := productWork(h.shared.Queries*h.shared.Keys, 5*h.shared.Width)
	withScratch(l, h.count, cost, h.shared.BackwardScratch(), func(i int, scratch []T) {
		head := h.at(i)
		head.Backward(matrixAt[T](l.Out[0], i), matrixAt[T](l.Out[1], i),
			matrixAt[T](l.Out[2], i), matrixAt[T](grad, i), scratch)
	})
}
