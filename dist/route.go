package dist

import (
	"slices"
	"sync"

	"github.com/meshcast/meshcast/tensor"
)

// A hop changes the placement of one mesh dim.
type hop struct {
	dim      int
	from, to *Spec
	// kind is empty if the hop is local.
	kind  CollectiveKind
	bytes int
	// windows has each position's part of a contiguous shard, if the hop only cuts replicas. Work on meta never asks.
	windows func() []tensor.Window
	// whole is set if the ranks would trade crumbs. It is their layout once those are put together.
	whole *Spec
	// crossing is nil if the hop needs no other process.
	crossing *crossing
}

// route is the way between two layouts on one mesh. Its first sums hops end with the last reduction.
type route struct {
	hops []hop
	sums int
}

var routes Cache[route]

func routeBetween(from, to *Spec) *route {
	specs := [2]*Spec{from, to}
	key := Key{Specs: specs[:]}
	r := routes.Get(&key)
	if r == nil {
		r = findRoute(from, to)
		for i := range r.hops {
			r.hops[i].findWindows()
			r.hops[i].findWhole()
			r.hops[i].findCrossing()
		}
		routes.Put(&key, r)
	}
	return r
}

// Holds tells the cache what the route keeps alive.
func (r *route) Holds() (specs []*Spec, bytes int) {
	const hopBytes, windowBytes, transferBytes = 128, 96, 128
	for _, h := range r.hops {
		specs = append(specs, h.to, h.whole)
		bytes += hopBytes
		if h.windows != nil {
			bytes += windowBytes * h.to.ranks()
		}
		if h.crossing != nil && h.crossing.schedule != nil {
			s := h.crossing.schedule
			bytes += (transferBytes + 56*h.to.NDim()) * (len(s.copies) + len(s.sends) + len(s.receives))
		}
	}
	return specs, bytes
}

func (h *hop) findWindows() {
	if !h.from.Placements[h.dim].IsReplicate() || !h.to.Placements[h.dim].sharded {
		return
	}
	h.windows = sync.OnceValue(func() (all []tensor.Window) {
		for position, box := range h.to.Boxes() {
			whole := h.from.Boxes()[position]
			inside, _, _ := whole.overlap(box)
			all = append(all, whole.Window(inside, box.Shape()))
		}
		return all
	})
}

// router searches for a route. Mesh dims that cut one axis nest in mesh order,
// so only the innermost of them can be removed, and a new one goes inside the rest.
type router struct {
	route
	at, goal *Spec
}

func findRoute(from, to *Spec) *route {
	r := &router{at: from, goal: to}
	r.reduceSums()
	r.sums = len(r.hops)
	for r.sliceOrExchange() || r.gather() {
	}
	for dim, p := range to.Placements {
		if r.at.Placements[dim] != p {
			r.step(dim, p)
		}
	}
	return &r.route
}

func (r *router) reduceSums() {
	for dim, want := range r.goal.Placements {
		if !r.at.Placements[dim].partial || want.partial {
			continue
		}
		for outer := range dim {
			if want.sharded && r.goal.Placements[outer] == want &&
				r.at.Placements[outer].IsReplicate() && r.canCut(outer) {
				r.step(outer, want)
			}
		}
		if !r.canCut(dim) {
			want = Replicate()
		}
		r.step(dim, want)
	}
}

// sliceOrExchange takes a hop that puts a mesh dim straight into its final placement.
func (r *router) sliceOrExchange() bool {
	for _, fromShard := range []bool{false, true} {
		for dim, want := range r.goal.Placements {
			have := r.at.Placements[dim]
			if have == want || have.sharded != fromShard || (fromShard && !r.isInnermost(dim)) {
				continue
			}
			if r.canCut(dim) || (fromShard && want.partial) {
				r.step(dim, want)
				return true
			}
		}
	}
	return false
}

// gather undoes the innermost cut that is in the way.
func (r *router) gather() bool {
	for dim, have := range slices.Backward(r.at.Placements) {
		if have.sharded && (have != r.goal.Placements[dim] || !r.outerCutsAgree(dim, have)) {
			r.step(dim, Replicate())
			return true
		}
	}
	return false
}

func (r *router) isInnermost(dim int) bool {
	for inner := dim + 1; inner < len(r.at.Placements); inner++ {
		if r.cuts(r.at, inner, r.at.Placements[dim]) && r.at.Mesh.shape[dim] > 1 {
			return false
		}
	}
	return true
}

// canCut reports whether dim's final placement is a Shard that can be applied now, for good.
func (r *router) canCut(dim int) bool {
	want := r.goal.Placements[dim]
	for inner := dim + 1; inner < len(r.at.Placements); inner++ {
		if r.cuts(r.at, inner, want) && r.at.Mesh.shape[dim] > 1 {
			return false
		}
	}
	return want.sharded && r.outerCutsAgree(dim, want)
}

func (r *router) outerCutsAgree(dim int, cut Placement) bool {
	for outer := range dim {
		if r.cuts(r.at, outer, cut) != r.cuts(r.goal, outer, cut) && r.at.Mesh.shape[dim] > 1 {
			return false
		}
	}
	return true
}

// cuts ignores mesh dims of size 1, which change no box.
func (r *router) cuts(spec *Spec, dim int, cut Placement) bool {
	return spec.Placements[dim] == cut && spec.Mesh.shape[dim] > 1
}

func (r *router) step(dim int, p Placement) {
	h := hop{dim: dim, from: r.at, to: r.at.On(r.goal.Mesh, r.at.Placements.With(dim, p))}
	if r.at.Mesh.shape[dim] > 1 {
		h.kind = collectiveFor(r.at.Placements[dim], p)
	}
	if h.kind != "" {
		h.bytes = max(h.from.largestShardBytes(), h.to.largestShardBytes())
	}
	r.hops = append(r.hops, h)
	r.at = h.to
}

func collectiveFor(from, to Placement) CollectiveKind {
	switch {
	case from.IsReplicate() || to.partial:
		return ""
	case from.partial && to.sharded:
		return ReduceScatter
	case from.partial:
		return AllReduce
	case to.sharded:
		return AllToAll
	default:
		return AllGather
	}
}
