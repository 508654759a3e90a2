// Package attend computes one head of scaled dot-product attention on the calling goroutine.
// It takes a block of queries at a time, so its memory grows with the keys and not with the scores.
package attend

import (
	"math"
	"unsafe"

	"github.com/meshcast/meshcast/internal/kernel"
)

const (
	// blockQueries is a whole number of matrix tiles.
	blockQueries = 8 * kernel.RowStep
	// This many keys or values fit the first-level cache, where a product reads them without packing.
	panelKeys = kernel.ColumnStep
	// Up to this many queries, as in decoding, reading keys and values where they lie beats arranging them.
	fewQueries = 8
	// A long copy polls after this many rows.
	pollRows = 4096
)

// Head describes one attention. Its matrices may have any strides.
type Head[T kernel.Float] struct {
	Queries, Keys, Width, ValueWidth int
	// Query is (Queries, Width), Key is (Keys, Width) and Value is (Keys, ValueWidth).
	Query, Key, Value kernel.Matrix[T]
	Scale             T
	// If Causal is set, query i sees the keys up to Position + i.
	// With a Window, it sees only that many of them, the last.
	Causal           bool
	Position, Window int
	// Bias, which is added to the scores, and Allowed, which is zero where a query may not look,
	// are (Queries, Keys) or unset.
	Bias    kernel.Matrix[T]
	Allowed kernel.Matrix[uint8]
	// Fill, if it is set, replaces a score that is not allowed, in place of -Inf.
	Fill *T
	// Blind is each weight of a query whose scores are all -Inf.
	Blind T
	// DropoutIndex is the global index of the first score, and DropoutStride the step to the next query's.
	Dropout                     kernel.Dropout
	DropoutIndex, DropoutStride int
	// Poll, if it is set, is called before each block.
	Poll func()
}

// padded rounds a length up to whole cache lines.
func padded(n int) int { return (n + 15) &^ 15 }

// scoreStride keeps the rows of a block of scores out of each other's cache sets.
func (h *Head[T]) scoreStride() int { return padded(h.Keys) | 16 }

// ForwardScratch returns how many elements of working memory Forward needs.
func (h *Head[T]) ForwardScratch() int {
	size := min(h.Queries, blockQueries) * (padded(h.Width) + h.scoreStride())
	if h.Queries > fewQueries {
		size += (h.Keys + panelKeys) * (padded(h.Width) + padded(h.ValueWidth))
	}
	return size + 1
}

// BackwardScratch returns how many elements of working memory Backward needs.
func (h *Head[T]) BackwardScratch() int {
	widths := padded(h.Width) + padded(h.ValueWidth)
	return min(h.Queries, blockQueries)*(widths+2*h.scoreStride()) + 3*(h.Keys+panelKeys)*widths + 1
}

// worker is a head with its loops and working memory.
type worker[T kernel.Float] struct {
	*Head[T]
	rows     *kernel.RowSet[T]
	matrices *kernel.MatrixSet[T]
	free     []T
	// queries holds a block's scaled queries, and weights its scores and then their softmax.
	queries, weights kernel.Matrix[T]
	keyPanels        panels[T]
	// skips says that a block leaves out the keys that none of its queries sees.
	skips bool
	// These are set in the backward pass of a Tile.
	tally, dots kernel.Matrix[T]
}

// panels is the transpose of some keys or values. Those of each panelKeys lie next elements apart.
type panels[T kernel.Float] struct {
	first kernel.Matrix[T]
	next  int
}

func (h *Head[T]) start(scratch []T, skips bool) worker[T] {
	w := worker[T]{Head: h, rows: kernel.Rows[T](), matrices: kernel.Matrices[T](), free: scratch, skips: skips}
	w.queries, w.weights = w.takeBlock(padded(h.Width)), w.takeBlock(h.scoreStride())
	return w
}

func (w *worker[T]) take(rows, stride int) kernel.Matrix[T] {
	m := kernel.MatrixOf(w.free, stride, 1)
	w.free = w.free[rows*stride:]
	return m
}

func (w *worker[T]) poll() {
	if w.Poll != nil {
		w.Poll()
	}
}

func (w *worker[T]) takeBlock(stride int) kernel.Matrix[T] {
	return w.take(min(w.Queries, blockQueries), stride)
}

func row[T kernel.Number](m kernel.Matrix[T], i, n int) []T {
	return unsafe.Slice(m.From(i, 0).First, n)
}

// compact returns a copy of m whose rows are close together.
func (w *worker[T]) compact(m kernel.Matrix[T], rows, columns int) kernel.Matrix[T] {
	near := w.take(rows, padded(columns))
	for i := 0; i < rows; i += pollRows {
		w.poll()
		w.matrices.Pack(min(pollRows, rows-i), columns, near.From(i, 0), m.From(i, 0))
	}
	return near
}

func (w *worker[T]) transpose(m kernel.Matrix[T], keys, width int) panels[T] {
	p := panels[T]{w.take((keys+panelKeys-1)/panelKeys*width, panelKeys), width * panelKeys}
	for j := 0; j < keys; j += panelKeys {
		w.poll()
		w.matrices.Pack(width, min(panelKeys, keys-j), p.first.Shifted(j/panelKeys*p.next), m.From(j, 0).Transposed())
	}
	return p
}

func (w *worker[T]) multiply(m, n, k int, a, b, c kernel.Matrix[T], accumulate bool) {
	p := w.matrices.Product(m, n, k, a, b, c)
	p.Run(accumulate)
}

// against sets out to the dot products of the rows of a with each key or value.
func (w *worker[T]) against(out, a kernel.Matrix[T], b panels[T], count, keys, width int) {
	if b.next == 0 {
		w.multiply(count, keys, width, a, b.first, out, false)
		return
	}
	for j := 0; j < keys; j += panelKeys {
		w.multiply(count, min(panelKeys, keys-j), width, a, b.first.Shifted(j/panelKeys*b.next), out.From(0, j), false)
	}
}

// blend sets out to weights times the keys or values b, or adds that to it.
func (w *worker[T]) blend(out, weights, b kernel.Matrix[T], count, keys, width int, add bool) {
	step := 2 * panelKeys
	if w.Queries <= fewQueries {
		step = max(keys, 1)
	}
	for j := 0; j == 0 || j < keys; j += step {
		w.multiply(count, width, min(step, keys-j), weights.From(0, j), b.From(j, 0), out, add || j > 0)
	}
}

// seen returns how many keys the queries before stop can see.
func (h *Head[T]) seen(stop int) int {
	if h.Causal {
		return min(h.Keys, max(h.Position+stop, 0))
	}
	return h.Keys
}

// reach returns how many keys a block that ends before stop works on.
func (w *worker[T]) reach(stop int) int {
	if w.skips {
		return w.seen(stop)
	}
	return w.Keys
}

// isFinite reports whether the rows of m from first to stop are. It may say no for a row whose sum overflows.
func (w *worker[T]) isFinite(m kernel.Matrix[T], first, stop, width int) bool {
	var poison T
	for i := first; i < stop && width > 0; i++ {
		if m.Column == 1 {
			poison += 0 * w.rows.Sum(row(m, i, width))
			continue
		}
		for j := range width {
			poison += 0 * *m.From(i, j).First
		}
	}
	return poison == 0
}

// score fills in the queries of a block and their scores, and returns its reach.
func (w *worker[T]) score(first, count int) int {
	w.poll()
	w.matrices.Pack(count, w.Width, w.queries, w.Query.From(first, 0))
	block := row(w.queries, 0, count*w.queries.Row)
	w.rows.Affine(block, block, 0, w.Scale, 0)
	keys := w.reach(first + count)
	w.against(w.weights, w.queries, w.keyPanels, count, keys, w.Width)
	return keys
}

// masked returns the scores of the keys that a query sees, with the masks applied, and the highest of them.
func (w *worker[T]) masked(all []T, query int) (scores []T, peak T) {
	seen, never := w.seen(query+1), T(math.Inf(-1))
	if seen == 0 {
		return nil, never
	}
	scores = all[:seen]
	w.mask(scores, query, never)
	if w.Window > 0 && seen > w.Window {
		kernel.Fill(scores[:seen-w.Window], never)
	}
	return scores, w.rows.Max(scores)
}

// weigh is score, and then turns the scores into weights.
func (w *worker[T]) weigh(first, count int) int {
	keys := w.score(first, count)
	for i := range count {
		all := row(w.weights, i, keys)
		scores, peak := w.masked(all, first+i)
		if w.tally.First != nil {
			w.weighByTally(all, scores, row(w.tally, first+i, 2))
			continue
		}
		if peak == T(math.Inf(-1)) {
			kernel.Fill(all, w.Blind)
			continue
		}
		w.rows.Softmax(scores, scores, peak)
		clear(all[len(scores):])
		if math.IsNaN(float64(scores[0])) {
			kernel.Fill(all, scores[0])
		}
	}
	return keys
}

func (w *worker[T]) mask(scores []T, query int, never T) {
	switch {
	case w.Bias.First != nil && w.Bias.Column == 1:
		w.rows.Add(scores, scores, row(w.Bias, query, len(scores)))
	case w.Bias.First != nil:
		for j := range scores {
			scores[j] += *w.Bias.From(query, j).First
		}
	}
	if w.Fill != nil {
		never = *w.Fill
	}
	switch {
	case w.Allowed.First != nil && w.Allowed.Column == 1:
		w.rows.Keep(scores, row(w.Allowed, query, len(scores)), never)
	case w.Allowed.First != nil:
		for j := range scores {
			if *w.Allowed.From(query, j).First == 0 {
				scores[j] = never
			}
		}
	}
}

func (w *worker[T]) drop(weights []T, query int) {
	if w.Dropout.P > 0 {
		w.rows.Drop(w.Dropout, weights, weights, w.DropoutIndex+query*w.DropoutStride)
	}
}

// Forward sets the rows of out from first to stop, which are contiguous, to the results of those queries.
func (h *Head[T]) Forward(out kernel.Matrix[T], first, stop int, scratch []T) {
	w := h.start(scratch, h.seen(first+1) < h.Keys && first < stop)
	w.forward(out, first, stop)
	// A hidden value has a weight of zero, so it counts only if it is not finite. The last result shows that
	// for the values that were used at all. Skipping such a one would make the answer depend on the blocks.
	if w.skips &&
		(!w.isFinite(out, stop-1, stop, h.ValueWidth) || !w.isFinite(h.Value, h.seen(stop), h.Keys, h.ValueWidth)) {
		w = h.start(scratch, false)
		w.forward(out, first, stop)
	}
}

// arrange readies the keys for the queries before stop, and returns the values for them.
func (w *worker[T]) arrange(stop int) kernel.Matrix[T] {
	if w.Queries <= fewQueries {
		w.keyPanels.first = w.Key.Transposed()
		return w.Value
	}
	w.keyPanels = w.transpose(w.Key, w.reach(stop), w.Width)
	return w.compact(w.Value, w.reach(stop), w.ValueWidth)
}

func (w *worker[T]) forward(out kernel.Matrix[T], first, stop int) {
	values := w.arrange(stop)
	for ; first < stop; first += blockQueries {
		count := min(blockQueries, stop-first)
		keys := w.weigh(first, count)
		for i := range count {
			w.drop(row(w.weights, i, keys), first+i)
		}
		w.blend(out.From(first, 0), w.weights, values, count, keys, w.ValueWidth, false)
	}
}

// Backward sets the three gradients, whose rows are contiguous, from that of the result. It computes the weights again.
func (h *Head[T]) Backward(queryGrad, keyGrad, valueGrad, resultGrad kernel.Matrix[T], scratch []T) {
	w := h.start(scratch, h.Causal && h.Queries > 0)
	w.backward(queryGrad, keyGrad, valueGrad, resultGrad)
	if !w.skips {
		return
	}
	// As in Forward. Every block works on the first key, and the last query meets every key that was used.
	seen, first := h.seen(h.Queries), min(h.Keys, 1)
	allFinite := w.isFinite(keyGrad, 0, first, h.Width) && w.isFinite(valueGrad, 0, first, h.ValueWidth) &&
		w.isFinite(queryGrad, h.Queries-1, h.Queries, h.Width) &&
		w.isFinite(h.Key, seen, h.Keys, h.Width) && w.isFinite(h.Value, seen, h.Keys, h.ValueWidth)
	if !allFinite {
		w = h.start(scratch, false)
		w.backward(queryGrad, keyGrad, valueGrad, resultGrad)
	}
}

func (w *worker[T]) backward(queryGrad, keyGrad, valueGrad, resultGrad kernel.Matrix[T]) {
	h, seen := w.Head, w.reach(w.Queries)
	grads, scoreGrads := w.takeBlock(padded(h.ValueWidth)), w.takeBlock(h.scoreStride())
	w.keyPanels = w.transpose(h.Key, seen, h.Width)
	valuePanels, nearKeys := w.transpose(h.Value, seen, h.ValueWidth), w.compact(h.Key, seen, h.Width)
	keyTotals, valueTotals := w.take(h.Keys, padded(h.Width)), w.take(h.Keys, padded(h.ValueWidth))
	clear(row(keyTotals, 0, h.Keys*(keyTotals.Row+valueTotals.Row)))
	for first := 0; first < h.Queries; first += blockQueries {
		count := min(blockQueries, h.Queries-first)
		if w.reach(first+count) == 0 && w.tally.First != nil {
			continue
		}
		keys := w.weigh(first, count)
		w.matrices.Pack(count, h.ValueWidth, grads, resultGrad.From(first, 0))
		w.against(scoreGrads, grads, valuePanels, count, keys, h.ValueWidth)
		for i := range count {
			weights, grad := row(w.weights, i, keys), row(scoreGrads, i, keys)
			w.drop(grad, first+i)
			if w.dots.First != nil {
				w.rows.SoftmaxPartGrad(grad, weights, grad, *w.dots.From(first+i, 0).First)
			} else {
				w.rows.SoftmaxGrad(grad, weights, grad)
			}
			w.drop(weights, first+i)
		}
		w.multiply(keys, h.ValueWidth, count, w.weights.Transposed(), grads, valueTotals, true)
		w.multiply(keys, h.Width, count, scoreGrads.Transposed(), w.queries, keyTotals, true)
		w.blend(w.queries, scoreGrads, nearKeys, count, keys, h.Width, false)
		for i := range count {
			grad := row(w.queries, i, h.Width)
			w.rows.Affine(grad, grad, 0, h.Scale, 0)
			w.deliver(row(queryGrad, first+i, h.Width), grad)
		}
	}
	for j := range h.Keys {
		w.deliver(row(keyGrad, j, h.Width), row(keyTotals, j, h.Width))
		w.deliver(row(valueGrad, j, h.ValueWidth), row(valueTotals, j, h.ValueWidth))
	}
}

// deliver sets a row of a gradient, or for a Tile, adds to it.
func (w *worker[T]) deliver(to, grad []T) {
	if w.tally.First != nil {
		w.rows.Add(to, to, grad)
	} else {
		copy(to, grad)
	}
}
