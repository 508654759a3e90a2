package attend

import (
	"math"

	"github.com/meshcast/meshcast/internal/kernel"
)

// Tile is a head that has only some of its keys. Those before and after it are other tiles'.
type Tile[T kernel.Float] struct {
	Head[T]
	// Tally has two numbers for each query: its highest score, and the sum of e^(score - that).
	// One logarithm would not do, since a large mask would round the sum away.
	Tally kernel.Matrix[T]
}

// Forward takes the tile's keys into the results and the tallies of the queries from first to stop. Before the first
// tile, a result is 0 and a tally is -Inf and 0.
func (t *Tile[T]) Forward(out kernel.Matrix[T], first, stop int, scratch []T) {
	w := t.start(scratch, false)
	// A hidden value has a weight of zero, so it counts only if it is not finite.
	w.skips = t.Causal && w.isFinite(t.Value, t.seen(first+1), t.Keys, t.ValueWidth)
	if w.reach(stop) == 0 {
		return
	}
	values := w.arrange(stop)
	for ; first < stop; first += blockQueries {
		count := min(blockQueries, stop-first)
		if w.reach(first+count) == 0 {
			continue
		}
		keys := w.score(first, count)
		for i := range count {
			weights := row(w.weights, i, keys)
			kept := w.weighOnward(weights, first+i, row(t.Tally, first+i, 2))
			w.drop(weights, first+i)
			result := row(out, first+i, t.ValueWidth)
			w.rows.Affine(result, result, 0, kept, 0)
		}
		w.blend(out.From(first, 0), w.weights, values, count, keys, t.ValueWidth, true)
	}
}

// weighOnward turns a query's scores into its weights among all the keys so far, and returns the earlier keys' share.
func (w *worker[T]) weighOnward(all []T, query int, tally []T) (kept T) {
	scores, peak := w.masked(all, query)
	peak = max(peak, tally[0])
	if math.IsInf(float64(peak), -1) {
		clear(all)
		return 1
	}
	earlier := tally[1] * T(math.Exp(float64(tally[0]-peak)))
	tally[0], tally[1] = peak, earlier
	if len(scores) > 0 {
		tally[1] += w.rows.Exp(scores, scores, peak, 1)
		w.rows.Affine(scores, scores, 0, 1/tally[1], 0)
	}
	clear(all[len(scores):])
	return earlier / tally[1]
}

// weighByTally turns a query's scores into its weights among all the keys.
func (w *worker[T]) weighByTally(all, scores, tally []T) {
	switch {
	case math.IsInf(float64(tally[0]), -1):
		clear(all)
	case math.IsNaN(float64(tally[1])):
		kernel.Fill(all, tally[1])
	default:
		clear(all[len(scores):])
		if len(scores) > 0 {
			w.rows.Exp(scores, scores, tally[0], 1/tally[1])
		}
	}
}

// Backward adds the tile's share to the three gradients. It takes the tallies of all the keys, and for each query, the
// dot product of its result with the gradient of that.
func (t *Tile[T]) Backward(queryGrad, keyGrad, valueGrad, resultGrad, dots kernel.Matrix[T], scratch []T) {
	w := t.start(scratch, false)
	// As in Forward. Weights and gradients that are not finite show in the dot products.
	w.skips = t.Causal && t.seen(1) < t.Keys && w.isFinite(dots, 0, t.Queries, 1) &&
		w.isFinite(t.Query, 0, t.Queries, t.Width) &&
		w.isFinite(t.Key, 0, t.Keys, t.Width) && w.isFinite(t.Value, 0, t.Keys, t.ValueWidth)
	w.tally, w.dots = t.Tally, dots
	if w.reach(t.Queries) > 0 {
		w.backward(queryGrad, keyGrad, valueGrad, resultGrad)
	}
}
