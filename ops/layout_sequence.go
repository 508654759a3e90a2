package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// Attention on a sharded sequence never gathers it. On each mesh dim that cuts it, the ranks either swap their
// positions for whole heads, or form a ring.
// With too few heads for a swap, they divide those among several shorter rings.

// A ring of more ranks than this, whose shards have fewer keys than that, would be all overhead. It gathers them.
const mostRanksForShortShards, shortShard = 32, 64

var shardBytes = dist.Internal(friend.Key{}).FirstBytes

// dimsCutting returns the mesh dims of several ranks that cut an axis.
func dimsCutting(spec *dist.Spec, axis int) (dims []int) {
	for dim, p := range spec.Placements {
		if p == dist.Shard(axis) && spec.Mesh.Shape()[dim] > 1 {
			dims = append(dims, dim)
		}
	}
	return dims
}

func ranksOn(mesh *dist.Mesh, dims []int) int {
	ranks := 1
	for _, dim := range dims {
		ranks *= mesh.Shape()[dim]
	}
	return ranks
}

func ranksCutting(spec *dist.Spec, axis int) int { return ranksOn(spec.Mesh, dimsCutting(spec, axis)) }

// sharded is an attention's operands, all with one number of axes. Where a key's leading axis is 1, queries share it.
type sharded struct {
	attention
	query, key, value, mask *handle
	seed, number            any
	// placements are where the queries are to be. They cut only leading axes and the positions.
	placements dist.Placements
}

// alongSequence adapts an attention whose queries and keys are both cut along their positions.
func (a attention) alongSequence(batch tensor.Shape, group int) adaptation {
	return func(d *def) {
		query, key, value := d.In(0), d.In(1), d.In(2)
		ranks := ranksCutting(query, query.NDim()-2)
		cutsKeys := func(dim int) bool {
			return key.Placements[dim] == dist.Shard(key.NDim()-2) ||
				value.Placements[dim] == dist.Shard(value.NDim()-2)
		}
		if !slices.ContainsFunc(dimsCutting(query, query.NDim()-2), cutsKeys) ||
			query.Shape.Size() == 0 || key.Shape.Size() == 0 || value.Shape.Size() == 0 ||
			ranks > mostRanksForShortShards && key.Shape[key.NDim()-2] < ranks*shortShard {
			return
		}
		placements := placementsForQueries(batch, query, key)
		_, queries, _ := lastTwo(query.Shape)
		shape := append(slices.Clone(batch), queries, value.Shape[value.NDim()-1])
		d.Expand(func(c *call) *handle {
			s := sharded{attention: a, placements: placements}
			s.take(c, batch)
			s.seed, s.number = a.draw(c, batch.Size()*queries*key.Shape[key.NDim()-2])
			s.forgetSingleRanks()
			result := s.group(c, group).attend(c)
			return placedAs(c, op.Reshape(c, result, shape), placements)
		})
	}
}

// placementsForQueries keeps their cuts of the positions and of leading axes, or failing that,
// the keys' of leading axes.
func placementsForQueries(batch tensor.Shape, query, key *dist.Spec) dist.Placements {
	placements := make(dist.Placements, len(query.Placements))
	for dim := range placements {
		for _, spec := range []*dist.Spec{key, query} {
			p := spec.Placements[dim]
			if !p.IsShard() {
				continue
			}
			axis := p.Axis() + len(batch) + 2 - spec.NDim()
			isLeading := axis < len(batch) && (spec.Shape[p.Axis()] > 1 || batch[axis] == 1 && spec == query)
			if isLeading || axis == len(batch) && spec == query {
				placements[dim] = dist.Shard(axis)
			}
		}
	}
	return placements
}

func (s *sharded) take(c *call, batch tensor.Shape) {
	withAllAxes := func(t *handle) *handle {
		if t == nil || t.Spec().NDim() == len(batch)+2 {
			return t
		}
		return op.Reshape(c, t, append(slices.Repeat([]int{1}, len(batch)+2-t.Spec().NDim()), t.Spec().Shape...))
	}
	s.query, s.mask = withLead(c, c.Tensor(0), batch), withAllAxes(c.Tensor(3))
	s.key, s.value = withAllAxes(c.Tensor(1)), withAllAxes(c.Tensor(2))
	lead, _ := tensor.BroadcastShapes(s.key.Spec().Shape[:len(batch)], s.value.Spec().Shape[:len(batch)])
	s.key, s.value = withLead(c, s.key, lead), withLead(c, s.value, lead)
}

func (s *sharded) forgetSingleRanks() {
	s.placements = slices.Clone(s.placements)
	for dim, ranks := range s.query.Spec().Mesh.Shape() {
		if ranks == 1 {
			s.placements[dim] = dist.Replicate()
		}
	}
}

// positions returns the axis of the sequence.
func (s sharded) positions() int { return s.query.Spec().NDim() - 2 }

// layout returns the spec that the queries are to have.
func (s sharded) layout() *dist.Spec { return s.query.Spec().On(s.query.Spec().Mesh, s.placements) }

// placementsOf returns those that put an operand beside the queries.
func (s sharded) placementsOf(t *handle) dist.Placements {
	return mapShards(s.placements, func(axis int) dist.Placement {
		isShared := t.Spec().Shape[axis] == 1 && s.query.Spec().Shape[axis] > 1
		if axis == s.positions() {
			isShared = t == s.mask && !hasRows(t)
		}
		if isShared {
			return dist.Replicate()
		}
		return dist.Shard(axis)
	})
}

func (s sharded) beside(c *call, t *handle) *handle {
	if t == nil {
		return nil
	}
	return placedAs(c, t, s.placementsOf(t))
}

// placed moves all but the mask, which should move at most once.
func (s sharded) placed(c *call) sharded {
	s.query, s.key, s.value = placedAs(c, s.query, s.placements), s.beside(c, s.key), s.beside(c, s.value)
	return s
}

// split makes two of a leading axis, of which the first has the given length and all the cuts.
func (s sharded) split(c *call, axis, length int) sharded {
	for _, t := range []**handle{&s.query, &s.key, &s.value, &s.mask} {
		if *t != nil {
			shape := (*t).Spec().Shape
			outer := min(length, shape[axis])
			*t = op.Reshape(c, *t, slices.Insert(shape.With(axis, shape[axis]/outer), axis, outer))
		}
	}
	s.placements = mapShards(s.placements, func(cut int) dist.Placement {
		if cut > axis {
			cut++
		}
		return dist.Shard(cut)
	})
	return s.placed(c)
}

// group gives the query heads that share a key head an axis of their own, and places the operands. Key heads are
// repeated only as far as the ranks that cut the heads need whole ones.
func (s sharded) group(c *call, size int) sharded {
	axis := s.positions() - 1
	if size == 1 || s.key.Spec().Shape[axis] == 1 {
		return s.placed(c)
	}
	keyHeads, ranks, copies := s.key.Spec().Shape[axis], ranksCutting(s.layout(), axis), 1
	for copies < size && (size%copies != 0 || keyHeads*copies%ranks != 0) {
		copies++
	}
	if copies > 1 {
		s.key, s.value = repeatHeads(c, s.key, copies), repeatHeads(c, s.value, copies)
	}
	s = s.placed(c)
	if copies == size {
		return s
	}
	return s.split(c, axis, keyHeads*copies)
}

// attend swaps on the innermost mesh dims first, since only those can give up their cut of the sequence.
func (s sharded) attend(c *call) *handle {
	dims := dimsCutting(s.layout(), s.positions())
	if len(dims) == 0 {
		return s.heads(c, []*handle{s.query, s.forEachHead(c, s.key), s.forEachHead(c, s.value), s.beside(c, s.mask)},
			s.seed, s.number)
	}
	return s.follow(c, s.choose(dims, s.freeLengths()), dims[len(dims)-1])
}

// forEachHead broadcasts keys or values to the queries' leading axes.
func (s sharded) forEachHead(c *call, t *handle) *handle {
	lead, _, _ := lastTwo(s.query.Spec().Shape)
	own, rows, columns := lastTwo(t.Spec().Shape)
	if own.Equal(lead) {
		return t
	}
	return runFused(c, broadcastLike, t, blankLike(c, s.layout(), t.Spec().DType, append(lead, rows, columns)))[0]
}

// broadcastLike cuts the new copies as like is cut. The gradient of replicas would be gathered before it is summed.
var broadcastLike = &record{
	Name: "broadcast_like", View: true, Params: params{xParam, tensorParam("like")},
	Define: func(d *def) {
		tape.FixLayouts(d, d.In(1))
		form.Portable(d, func(l *local) { l.Out[0] = l.In[0].Broadcast(l.OutBox(0).Shape()) })
		d.Grad(0, 0, autograd.Identity)
	},
}

// way is a swap of the innermost mesh dim's positions for an axis, or else a ring on all the dims.
type way struct {
	lanes
	swaps bool
	// bytes is what a rank sends on all the dims, forward and backward.
	bytes float64
}

func (s sharded) follow(c *call, w way, innermost int) *handle {
	if ranks := ranksCutting(s.layout(), w.axis); w.count > 1 && ranks > 1 {
		// Two cuts of one axis nest, and the outer one could not come or go without a gather.
		shape := s.query.Spec().Shape.With(s.positions()+1, s.value.Spec().Shape[s.positions()+1])
		apart := s.split(c, w.axis, ranks)
		w.axis++
		return placedAs(c, op.Reshape(c, apart.follow(c, w, innermost), shape), s.placements)
	}
	if !w.swaps {
		return s.aroundRing(c, w.lanes)
	}
	swapped := s
	swapped.placements = s.placements.With(innermost, dist.Shard(w.axis))
	return placedAs(c, swapped.placed(c).attend(c), s.placements)
}

// freeLengths returns how much of each leading axis of the keys a rank has, or 1 if the ranks differ in that.
func (s sharded) freeLengths() []int {
	lead, _, _ := lastTwo(s.key.Spec().Shape)
	lengths := slices.Repeat([]int{1}, len(lead))
	for axis, n := range lead {
		if ranks := ranksCutting(s.layout(), axis); n%ranks == 0 {
			lengths[axis] = n / ranks
		}
	}
	return lengths
}

// choose returns the way that sends the least, of those that give every rank the same work and gather no mask.
func (s sharded) choose(dims, lengths []int) (best way) {
	if len(dims) == 0 {
		return way{}
	}
	mesh, innermost, last := s.query.Spec().Mesh, dims[len(dims)-1], s.positions()+1
	// No way changes the size of a shard.
	shard := func(t *handle) float64 { return float64(shardBytes(t.Spec().On(mesh, s.placementsOf(t)))) }
	pairs := shard(s.key) + shard(s.value)
	results := shard(s.query) / float64(s.query.Spec().Shape[last]) * float64(s.value.Spec().Shape[last])
	everything := 2 * (shard(s.query) + pairs + results)
	maskIsCut := hasRows(s.mask) && s.mask.SeenSpec().Placements[innermost].IsShard()
	if maskIsCut {
		everything += shard(s.mask)
	}
	dealt := func(ranks int) float64 { return everything * float64(ranks-1) / float64(ranks) }
	ranks, inner := ranksOn(mesh, dims), mesh.Shape()[innermost]
	inRing := func(among lanes) way {
		members := float64(ranks / among.count)
		pairsGrad := pairs * float64(s.dtype.Compute().Size()) / float64(s.dtype.Size())
		w := way{lanes: among, bytes: 2*(members-1)*pairs + members*pairsGrad}
		if s.causal || among.count > 1 {
			w.bytes += dealt(ranks)
		}
		return w
	}
	best = inRing(oneLane)
	consider := func(w way) {
		if w.bytes < best.bytes {
			best = w
		}
	}
	for axis, n := range slices.Backward(lengths) {
		sharesMask := s.mask == nil || s.mask.Spec().Shape[axis] == 1
		if n%inner == 0 && (!maskIsCut || !sharesMask) {
			rest := s.choose(dims[:len(dims)-1], tensor.Shape(lengths).With(axis, n/inner))
			consider(way{lanes{axis, inner}, true, dealt(inner) + rest.bytes})
		}
		if count := greatestDivisor(n, ranks); count > 1 && count < ranks && sharesMask && !hasRows(s.mask) {
			consider(inRing(lanes{axis, count}))
		}
	}
	return best
}

func greatestDivisor(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
