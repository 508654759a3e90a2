package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/ring"
	"github.com/meshcast/meshcast/tensor"
)

// In a ring, each rank keeps its queries while the keys and values go round. Each round and each pass is an op, so
// that a capture, an estimate and every device see the same program.

var (
	ringOperands = slices.Concat(params{tensorParam("query"), tensorParam("pairs"), tensorParam("attn_mask").Or(nil)},
		drawParams[1:])
	laneParams   = params{param("lane_axis", bridge.KindInt), param("lanes", bridge.KindInt)}
	ringSettings = slices.Concat(attentionSettings, laneParams, params{
		param("queries", bridge.KindInt), param("keys", bridge.KindInt),
	})
	roundParams = slices.Concat(ringOperands, params{
		param("passes", bridge.KindOperand), tensorParam("tally").Or(nil),
	})

	// attendRound returns the result and the tallies so far.
	attendRound = &record{
		Name: "attend_round", Results: 2, Define: defineAttendRound,
		Params: slices.Concat(roundParams, params{tensorParam("result").Or(nil)}, ringSettings),
	}
	// attendRoundGrad returns the gradients of the queries and of the pairs so far.
	attendRoundGrad = &record{
		Name: "attend_round_grad", Results: 2, Define: defineAttendRoundGrad,
		Params: slices.Concat(roundParams, params{
			tensorParam("query_grad").Or(nil), tensorParam("pairs_grad").Or(nil),
			tensorParam("grad"), tensorParam("dots"),
		}, ringSettings),
	}
	// asRingResult returns a result that was computed outside the graph, and gives it its gradient.
	asRingResult = &record{
		Name: "as_ring_result", View: true,
		Params: slices.Concat(params{xParam}, ringOperands,
			params{tensorParam("unrounded"), tensorParam("tally")}, ringSettings),
	}
	passToNext = &record{Name: "pass_to_next", Params: params{xParam, laneParams[1]}, Define: definePassToNext}
	// dealPositions puts a sequence in the order of a ring's lanes, or with back set, takes it out of that.
	dealPositions = &record{Name: "deal_positions", Params: slices.Concat(params{xParam}, laneParams, params{
		param("dims", bridge.KindInts), param("length", bridge.KindInt),
		param("folded", bridge.KindBool), param("back", bridge.KindBool),
	})}
)

func init() { asRingResult.Define, dealPositions.Define = defineAsRingResult, defineDealPositions }

// circle is an attention on the ring of some mesh dims.
type circle struct {
	round
	dims []int
}

func lanesOf(d *def) lanes { return lanes{d.Int("lane_axis"), d.Int("lanes")} }

func (among lanes) order(mesh *dist.Mesh, dims []int, length int, folded bool) ring.Order {
	order := ring.Order{Length: length, Folded: folded}
	if among.count > 1 {
		order.Sizes = []int{ranksOn(mesh, dims) / among.count}
		return order
	}
	for _, dim := range dims {
		order.Sizes = append(order.Sizes, mesh.Shape()[dim])
	}
	return order
}

// circle takes the queries, dealt or not, and the shape of all the scores.
func (a attention) circle(query *dist.Spec, scores tensor.Shape, among lanes) circle {
	lead, queries, keys := lastTwo(scores)
	dims := dimsCutting(query, len(lead))
	ofQueries, ofKeys := among.order(query.Mesh, dims, queries, a.causal), among.order(query.Mesh, dims, keys, a.causal)
	return circle{round{a, ofQueries, ofKeys, scores, query.Shape[len(lead)+1], among}, dims}
}

func circleOf(d *def, query *dist.Spec) circle {
	a := attention{d.Float("dropout_p"), d.Float("scale"), d.Bool("is_causal"), query.DType}
	lead, _, _ := lastTwo(query.Shape)
	scores, among := append(lead, d.Int("queries"), d.Int("keys")), lanesOf(d)
	scores[among.axis] *= among.count
	return a.circle(query, scores, among)
}

// run runs one of the records that take ringSettings.
func (r circle) run(c *call, of *record, operands ...any) []*handle {
	return runFused(c, of,
		append(operands, r.dropout, r.causal, r.scale, r.axis, r.count, r.queries.Length, r.keys.Length)...)
}

func (r circle) deal(c *call, t *handle, order ring.Order, back bool) *handle {
	if order.IsAsSharded() && r.count == 1 {
		return t
	}
	return runFused(c, dealPositions, t, r.axis, r.count, r.dims, order.Length, order.Folded, back)[0]
}

// hasRows reports whether a mask, which may be None, differs among the queries.
func hasRows(mask *handle) bool { return mask != nil && mask.Spec().Shape[mask.Spec().NDim()-2] > 1 }

// aroundRing attends along the mesh dims that still cut the sequence. With several lanes, the mask is the same in all.
func (s sharded) aroundRing(c *call, among lanes) *handle {
	query, axis := op.AsType(c, s.query, s.dtype), s.positions()
	r := s.circle(query.SeenSpec(), query.Spec().Shape.With(axis+1, s.key.Spec().Shape[axis]), among)
	joined := op.Concat(c, []*handle{op.AsType(c, s.key, s.dtype), op.AsType(c, s.value, s.dtype)}, op.WithAxis(-1))
	pairs := r.deal(c, s.beside(c, joined), r.keys, false)
	if pairs != joined {
		joined.Release()
	}
	query = r.deal(c, query, r.queries, false)
	mask := s.maskForRing(c, r)

	noGrad := c.NoGrad
	c.NoGrad = true
	result, tally := r.forward(c, query, pairs, mask, s.seed, s.number)
	rounded := op.AsType(c, result, s.dtype)
	c.NoGrad = noGrad
	return r.deal(c, r.run(c, asRingResult, rounded, query, pairs, mask, s.seed, s.number, result, tally)[0],
		r.queries, true)
}

// maskForRing gives each rank its queries' rows of the mask, for all the keys.
func (s sharded) maskForRing(c *call, r circle) *handle {
	if !hasRows(s.mask) || r.queries.IsAsSharded() {
		return s.beside(c, s.mask)
	}
	// A rank that has all the rows need not be sent any.
	placements := s.placementsOf(s.mask)
	for _, dim := range r.dims {
		if s.mask.SeenSpec().Placements[dim].IsReplicate() {
			placements[dim] = dist.Replicate()
		}
	}
	return r.deal(c, placedAs(c, s.mask, placements), r.queries, false)
}

// passed returns t as the next rank has it, and lets go of t.
func (r circle) passed(c *call, t *handle) *handle {
	defer t.Release()
	return runFused(c, passToNext, t, r.count)[0]
}

func (r circle) forward(c *call, query, pairs, mask *handle, seed, number any) (result, tally *handle) {
	pairs = c.Alias(pairs)
	for passes := range r.keys.Members() {
		if passes > 0 {
			pairs = r.passed(c, pairs)
		}
		next := r.run(c, attendRound, query, pairs, mask, seed, number, passes, tally, result)
		autograd.ReleaseAll([]*handle{result, tally})
		result, tally = next[0], next[1]
	}
	pairs.Release()
	return result, tally
}

// backward sends the pairs round again. Their gradient follows them, and a last pass brings it home.
func (r circle) backward(c *call) []*handle {
	query, pairs, mask, seed, number := c.In(1), c.Tensor(2), c.In(3), c.In(4), c.In(5)
	result, tally := c.Tensor(6), c.In(7)
	grad := placedLike(c, c.Grad, result)
	products := c.Mul(result, grad)
	dots := placedLike(c, op.Sum(c, products, op.WithAxis(-1), op.WithKeepDims(true)), result)
	autograd.ReleaseAll([]*handle{products, result})
	var queryGrad, pairsGrad *handle
	for passes := range r.keys.Members() {
		next := r.run(c, attendRoundGrad, query, pairs, mask, seed, number,
			passes, tally, queryGrad, pairsGrad, grad, dots)
		autograd.ReleaseAll([]*handle{queryGrad, pairsGrad})
		queryGrad, pairsGrad = next[0], r.passed(c, next[1])
		if passes+1 < r.keys.Members() {
			pairs = r.passed(c, pairs)
		}
	}
	return []*handle{nil, queryGrad, pairsGrad}
}

// steps holds all the scores of a rank's queries. It serves second derivatives and the gradient of a mask.
func (r circle) steps(c *call, query, pairs, mask *handle, seed, number any) *handle {
	query, pairs = r.deal(c, query, r.queries, true), r.deal(c, pairs, r.keys, true)
	if hasRows(mask) {
		mask = r.deal(c, mask, r.queries, true)
	}
	_, _, columns := lastTwo(pairs.Spec().Shape)
	pairs = placedLikeButWhole(c, pairs, pairs, len(r.scores)-2)
	in := []*handle{query, op.Narrow(c, pairs, -1, 0, r.width), op.Narrow(c, pairs, -1, r.width, columns-r.width), mask}
	return r.deal(c, placedLike(c, r.attention.steps(c, in, seed, number), query), r.queries, false)
}

func defineAsRingResult(d *def) {
	r := circleOf(d, d.In(1))
	tape.FixLayouts(d, d.In(0))
	form.Portable(d, func(l *local) { l.Out[0] = l.In[0] })
	d.GradAll(autograd.UsesInputs&^usesIn(0), func(c *call) []*handle {
		if c.NoGrad && !c.Needs(3) {
			return r.backward(c)
		}
		return gradsOfSteps(c, func(in []*handle) *handle { return r.steps(c, in[1], in[2], in[3], c.In(4), c.In(5)) })
	})
}

// countRound is countProducts for one round. They all cost the same.
func (r circle) countRound(d *def, ofKeyWidth, ofValueWidth int) {
	_, _, columns := lastTwo(d.In(roundPairs).Shape)
	rounds, width := r.keys.Members(), ofKeyWidth*r.width+ofValueWidth*(columns-r.width)
	d.Work(productWork(r.scores.Size()/rounds, width))
	tape.SetFLOPs(d, r.flops(r.scores, width)/float64(rounds))
	tape.Repeats(d)
}

func defineAttendRound(d *def) {
	query := d.In(roundQuery)
	r, last := circleOf(d, query), query.NDim()-1
	withColumns := func(columns int) *dist.Spec {
		return dist.DenseSpec(r.dtype.Compute(), query.Shape.With(last, columns)).On(d.Mesh, query.Placements)
	}
	tape.FixLayouts(d, withColumns(d.In(roundPairs).Shape[last]-r.width), withColumns(2))
	r.countRound(d, 1, 1)
	d.Kernel(byPrecision(r.dtype,
		func(l *local) { roundForward[float32](l, r.round) }, func(l *local) { roundForward[float64](l, r.round) }))
	form.Set(d, r.forwardForm)
}

func defineAttendRoundGrad(d *def) {
	query, pairs := d.In(roundQuery), d.In(roundPairs)
	r, placements := circleOf(d, query), slices.Clone(pairs.Placements)
	for dim, p := range query.Placements {
		if p != placements[dim] {
			placements[dim] = dist.Partial()
		}
	}
	tape.FixLayouts(d,
		dist.DenseSpec(r.dtype.Compute(), query.Shape).On(d.Mesh, query.Placements),
		dist.DenseSpec(r.dtype.Compute(), pairs.Shape).On(d.Mesh, placements))
	r.countRound(d, 3, 2)
	d.Kernel(byPrecision(r.dtype,
		func(l *local) { roundBackward[float32](l, r.round) }, func(l *local) { roundBackward[float64](l, r.round) }))
	form.Set(d, r.backwardForm)
}

// rearranges has an op make its result of pieces of its operand.
func rearranges(d *def, kind dist.CollectiveKind, to *dist.Spec, pieces func(source *dist.Value) []dist.Piece) {
	move, bytes := dist.Internal(friend.Key{}).Rearranger(kind, d.In(0), to, pieces)
	// The planner could not cut replicas, so only the exchange knows the result's placements.
	tape.FixLayouts(d, to.On(d.Mesh, d.In(0).Placements))
	onlyCopies(d)
	form.Portable(d, func(l *local) { l.Out[0] = l.In[0] })
	tape.Price(d, func(_, _ []*dist.Spec) (int, bool) { return bytes, false })
	d.Planned(func(plan *dist.Plan) {
		d.Exchange(func(r *dist.Runner) {
			r.Place(plan)
			r.Out = append(r.Out, move(&r.Context, r.In[0]))
		})
	})
}

// pieceOfRows takes rows of a source from one place to another, and is as large as a shape on the other axes.
func pieceOfRows(source *dist.Value, shape tensor.Shape, from, to, count int) dist.Piece {
	piece, axis := dist.Piece{Source: source, From: dist.Ranges(shape), To: dist.Ranges(shape)}, len(shape)-2
	piece.From[axis], piece.To[axis] = span{from, count, 1}.asRange(), span{to, count, 1}.asRange()
	return piece
}

func definePassToNext(d *def) {
	x := d.In(0)
	lead, rows, _ := lastTwo(x.Shape)
	step := rows / ranksCutting(x, len(lead)) * d.Int("lanes")
	rearranges(d, dist.SendRecv, x, func(source *dist.Value) []dist.Piece {
		return []dist.Piece{
			pieceOfRows(source, x.Shape, 0, step, rows-step), pieceOfRows(source, x.Shape, rows-step, 0, step),
		}
	})
}

func defineDealPositions(d *def) {
	x, among, dims, back := d.In(0), lanesOf(d), d.Attr("dims").Ints(), d.Bool("back")
	order := among.order(d.Mesh, dims, d.Int("length"), d.Bool("folded"))
	axis := x.NDim() - 2
	placements := slices.Clone(x.Placements)
	for _, dim := range dims {
		placements[dim] = dist.Shard(axis)
	}
	ranks, shape := ranksOn(d.Mesh, dims), slices.Clone(x.Shape)
	dealt := shape
	if back {
		dealt, shape[axis] = x.Shape, order.Length
		shape[among.axis] *= among.count
	} else {
		shape[axis] = ranks * order.Block()
		shape[among.axis] /= among.count
	}
	rearranges(d, dist.AllToAll, dist.DenseSpec(x.DType, shape).On(d.Mesh, placements),
		func(source *dist.Value) (pieces []dist.Piece) {
			for rank := range ranks {
				for _, run := range order.Runs(rank / among.count) {
					piece := pieceOfRows(source, dealt, run.Start, rank*order.Block()+run.Row, run.Count)
					piece.From[among.axis].Start += rank % among.count * dealt[among.axis]
					if back {
						piece.From, piece.To = piece.To, piece.From
					}
					pieces = append(pieces, piece)
				}
			}
			return pieces
		})
	d.Grad(0, 0, func(c *call) *handle {
		return runFused(c, dealPositions, c.Grad, among.axis, among.count, dims, order.Length, order.Folded, !back)[0]
	})
}
