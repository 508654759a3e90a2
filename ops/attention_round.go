package ops

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/internal/attend"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/internal/ring"
	"github.com/meshcast/meshcast/tensor"
)

// The operands of a round of a ring. Pairs are keys with their values beside them.
const (
	roundQuery = iota
	roundPairs
	roundMask
	roundSeed
	roundNumber
	roundPasses
	roundTally
	roundResult
)

// Forward goes on from a tally and a result, and backward from two gradients. In the first round those are None.
const (
	roundQueryGrad = roundResult + iota
	roundPairsGrad
	roundGrad
	roundDots
)

// round is one rank's work on the keys that it has for the moment.
type round struct {
	attention
	queries, keys ring.Order
	// scores is the shape of all of them, and width that of a key.
	scores tensor.Shape
	width  int
	lanes
}

// lanes are rings side by side, among which a leading axis is divided. Neighbouring ranks are in different ones.
type lanes struct{ axis, count int }

var oneLane = lanes{count: 1}

// place returns the rank's place in its ring, and the corner of its heads among all the scores.
func (r round) place(l *local) (member int, corner []int) {
	box := l.InBox(roundQuery)
	corner, rank := slices.Clone(box.Corner), box.Corner[len(r.scores)-2]/r.queries.Block()
	corner[r.axis] += rank % r.count * box.Shape()[r.axis]
	return rank / r.count, corner
}

func (r round) runs(l *local) (queries, keys []ring.Run) {
	member, _ := r.place(l)
	return ring.Round(r.queries, r.keys, member, l.In[roundPasses].Item().Int())
}

// apart returns the keys and the values among pairs.
func (r round) apart(pairs tensor.Dense) (keys, values tensor.Dense) {
	last := len(r.scores) - 1
	return pairs.Slice(last, 0, r.width, 1), pairs.Slice(last, r.width, pairs.Shape()[last]-r.width, 1)
}

// sharing returns the shape of a rank's pairs if each head of queries had its own, and the axes along which they share.
func (r round) sharing(l *local) (shape tensor.Shape, axes []int) {
	lead, _, _ := lastTwo(l.In[roundQuery].Shape())
	own, rows, columns := lastTwo(l.In[roundPairs].Shape())
	for axis := range lead {
		if own[axis] != lead[axis] {
			axes = append(axes, axis)
		}
	}
	return append(lead, rows, columns), axes
}

func headsOfRound[T kernel.Float](l *local, r round) *heads[T] {
	shape, _ := r.sharing(l)
	keys, values := r.apart(l.Cast(l.In[roundPairs], tensor.DTypeOf[T]()).Broadcast(shape))
	h := headsOf[T](l, r.attention, r.scores,
		append([]tensor.Dense{l.In[roundQuery], keys, values}, l.In[roundMask:]...))
	_, h.corner = r.place(l)
	return h
}

// tile returns the part of a head that has a run of its queries and one of its keys.
func (h *heads[T]) tile(index int, queries, keys ring.Run, tally tensor.Dense) attend.Tile[T] {
	t := attend.Tile[T]{Head: h.at(index), Tally: matrixAt[T](tally, index).From(queries.Row, 0)}
	t.Queries, t.Keys, t.Position = queries.Count, keys.Count, queries.Start-keys.Start
	t.Query, t.Key, t.Value = t.Query.From(queries.Row, 0), t.Key.From(keys.Row, 0), t.Value.From(keys.Row, 0)
	if t.Bias.First != nil {
		t.Bias = t.Bias.From(queries.Row, keys.Start)
	} else if t.Allowed.First != nil {
		t.Allowed = t.Allowed.From(queries.Row, keys.Start)
	}
	t.DropoutIndex = h.firstScore(index) + queries.Start*t.DropoutStride + keys.Start
	return t
}

// soFar returns a copy of an operand that the round adds to, or zeros if it is None.
func soFar(l *local, operand, result int) tensor.Dense {
	box := l.OutBox(result)
	if !l.In[operand].Valid() {
		return l.Zeros(box.DType(), box.Shape())
	}
	return l.Clone(l.In[operand])
}

// tallySoFar is soFar for the tallies, whose peaks start at -Inf.
func (r round) tallySoFar(l *local) tensor.Dense {
	tally := soFar(l, roundTally, 1)
	peaks := tally.Slice(len(r.scores)-1, 0, 1, 1)
	if !l.In[roundTally].Valid() {
		l.Copy(peaks, l.Full(tally.DType(), peaks.Shape(), tensor.FloatScalar(math.Inf(-1))))
	}
	return tally
}

func roundForward[T kernel.Float](l *local, r round) {
	h, result, tally := headsOfRound[T](l, r), soFar(l, roundResult, 0), r.tallySoFar(l)
	l.Out[0], l.Out[1] = result, tally
	ofQueries, ofKeys := r.runs(l)
	for _, queries := range ofQueries {
		parts := parallel.CeilDiv(queries.Count, taskQueries)
		cost := productWork(min(queries.Count, taskQueries)*h.shared.Keys, 2*r.width)
		withScratch(l, h.count*parts, cost, h.shared.ForwardScratch(), func(item int, scratch []T) {
			index, first := item/parts, item%parts*taskQueries
			for _, keys := range ofKeys {
				tile := h.tile(index, queries, keys, tally)
				tile.Forward(matrixAt[T](result, index).From(queries.Row, 0), first,
					min(first+taskQueries, queries.Count), scratch)
			}
		})
	}
}

func roundBackward[T kernel.Float](l *local, r round) {
	h, dtype := headsOfRound[T](l, r), tensor.DTypeOf[T]()
	l.Out[0], l.Out[1] = soFar(l, roundQueryGrad, 0), soFar(l, roundPairsGrad, 1)
	// Heads that share keys run side by side, so each needs a gradient of its own.
	pairsGrad := l.Out[1]
	shape, shared := r.sharing(l)
	if shared != nil {
		pairsGrad = l.Zeros(dtype, shape)
	}
	keyGrad, valueGrad := r.apart(pairsGrad)
	grad, tally := l.Cast(l.In[roundGrad], dtype), l.Contiguous(l.In[roundTally])
	ofQueries, ofKeys := r.runs(l)
	cost := productWork(h.shared.Queries*h.shared.Keys, 5*r.width)
	withScratch(l, h.count, cost, h.shared.BackwardScratch(), func(index int, scratch []T) {
		rows := func(d tensor.Dense, run ring.Run) kernel.Matrix[T] { return matrixAt[T](d, index).From(run.Row, 0) }
		for _, queries := range ofQueries {
			for _, keys := range ofKeys {
				tile := h.tile(index, queries, keys, tally)
				tile.Backward(rows(l.Out[0], queries), rows(keyGrad, keys), rows(valueGrad, keys),
					rows(grad, queries), rows(l.In[roundDots], queries), scratch)
			}
		}
	})
	if shared != nil {
		l.Combine(tensor.Sum, l.Out[1], l.Out[1], l.Reduce(tensor.Sum, pairsGrad, shared, dtype))
	}
}

// partAlong returns some of n along an axis, counted from 1 at the last.
func partAlong(n *node, fromEnd, start, count int) *node {
	axis, corner := len(n.Shape)-fromEnd, make([]int, len(n.Shape))
	corner[axis] = start
	return n.Region(corner, tensor.Shape(n.Shape).With(axis, count))
}

func rowsOfRun(n *node, run ring.Run) *node { return partAlong(n, 2, run.Row, run.Count) }

func withRowsOfRun(n *node, run ring.Run, rows *node) *node {
	corner := make([]int, len(n.Shape))
	corner[len(corner)-2] = run.Row
	return n.Updated(corner, rows)
}

func (r round) tileInPrimitives(l form.Local, queries, keys ring.Run, tally *node) prim.Tile {
	shape, _ := r.sharing(l.Local)
	lead, _, columns := lastTwo(shape)
	pairs := rowsOfRun(l.Node(roundPairs), keys).BroadcastTo(append(lead, keys.Count, columns))
	tally = rowsOfRun(tally, queries)
	t := prim.Tile{Peak: partAlong(tally, 1, 0, 1), Total: partAlong(tally, 1, 1, 1)}
	t.Query, t.Scale = rowsOfRun(l.Node(roundQuery), queries), r.scale
	t.Key, t.Value = partAlong(pairs, 1, 0, r.width), partAlong(pairs, 1, r.width, columns-r.width)
	if mask := l.Node(roundMask); mask != nil {
		if mask.Shape[len(lead)] > 1 {
			mask = rowsOfRun(mask, queries)
		}
		if last := len(lead) + 1; mask.Shape[last] > 1 {
			corner := make(tensor.Shape, last+1).With(last, prim.RunTime)
			mask = mask.Region(corner, tensor.Shape(mask.Shape).With(last, keys.Count), prim.Position(keys.Start))
		}
		setMask(&t.Attention, mask)
	}
	if position := queries.Start - keys.Start; r.causal && position < keys.Count-1 {
		t.Position, t.Hidden = prim.Position(position), position+queries.Count <= 0
	}
	if r.dropout > 0 {
		_, corner := r.place(l.Local)
		corner[len(lead)], corner[len(lead)+1] = queries.Start, keys.Start
		draw := drawnAt(l, roundSeed)
		draw.anywhere = true
		t.Drop = draw.dropout(patch{r.scores, append(lead, queries.Count, keys.Count), corner}, r.dropout)
	}
	return t
}

// nodeSoFar is soFar in primitives.
func nodeSoFar(l form.Local, operand, result int) *node {
	box := l.OutBox(result)
	if !l.In[operand].Valid() {
		return prim.Full(prim.DType(box.DType()), box.Shape(), 0)
	}
	return l.Node(operand)
}

func (r round) forwardForm(l form.Local) []*node {
	result, tally := nodeSoFar(l, roundResult, 0), nodeSoFar(l, roundTally, 1)
	if !l.In[roundTally].Valid() {
		tally = prim.Where(prim.Positions(tally.Shape, len(r.scores)-1).Eq(0), math.Inf(-1), tally)
	}
	ofQueries, ofKeys := r.runs(l.Local)
	for _, queries := range ofQueries {
		for _, keys := range ofKeys {
			next, peak, total := r.tileInPrimitives(l, queries, keys, tally).Onward(rowsOfRun(result, queries))
			result = withRowsOfRun(result, queries, next)
			tally = withRowsOfRun(tally, queries, prim.Join(len(r.scores)-1, peak, total))
		}
	}
	return []*node{result, tally}
}

func (r round) backwardForm(l form.Local) []*node {
	queryGrad, pairsGrad := nodeSoFar(l, roundQueryGrad, 0), nodeSoFar(l, roundPairsGrad, 1)
	_, shared := r.sharing(l.Local)
	ofQueries, ofKeys := r.runs(l.Local)
	for _, queries := range ofQueries {
		for _, keys := range ofKeys {
			t := r.tileInPrimitives(l, queries, keys, l.Node(roundTally))
			shares := t.Shares(rowsOfRun(l.Node(roundGrad), queries), rowsOfRun(l.Node(roundDots), queries))
			ofPairs := prim.Join(len(r.scores)-1, shares[1].BroadcastTo(t.Key.Shape),
				shares[2].BroadcastTo(t.Value.Shape))
			queryGrad = withRowsOfRun(queryGrad, queries, rowsOfRun(queryGrad, queries).Add(shares[0]))
			pairsGrad = withRowsOfRun(pairsGrad, keys, rowsOfRun(pairsGrad, keys).Add(ofPairs.Sum(shared...)))
		}
	}
	return []*node{queryGrad, pairsGrad}
}
