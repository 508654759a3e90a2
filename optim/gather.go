package optim

import (
	"maps"
	"slices"
	"sync"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// gatherings has the blocks of one optimizer that are whole for now. It outlives the optimizer, which a host may
// collect at another time in each process.
type gatherings struct {
	lock    sync.Mutex
	windows map[site]*window
}

// site is where blocks are gathered. Each has a window of its own, since other processes may work on another mesh,
// and one process alone may make an estimate.
type site struct {
	mesh   string
	dim    int
	device tensor.Device
	log    *dry.Log
}

func siteOf(shards *dist.Value, dim int) site {
	return site{shards.Spec.Mesh.Key(), dim, shards.Device(), dry.Current()}
}

// member is what ops see of a parameter's block. It does not hold the parameter.
type member struct {
	*gatherings
	block     *block
	parameter *autograd.Tensor
}

// Whole gathers the member's block unless that is here or on its way, and starts on the one that should come next.
func (m *member) Whole(s *autograd.Scope, shards *dist.Value, isSaved bool) (whole *dist.Value) {
	now, dim := tape.Shards(m.parameter, m)
	defer now.Release()
	if now != shards || !isWorthPacking(shards.Spec, dim) || isUnheard() {
		return nil
	}
	if !m.lock.TryLock() {
		s.Block()
		m.lock.Lock()
	}
	defer m.lock.Unlock()
	w := m.windowAt(siteOf(shards, dim))
	defer func() {
		if whole == nil {
			w.clear()
		}
	}()
	w.isWider = w.isWider || m.block == w.dropped && w.indexOf(m.block) < 0 && !w.last.isLeft
	next := w.visit(m.block, isSaved)
	current := w.hold(m.block)
	// The block that makes way for the next one goes before this one is unpacked.
	prefetch := w.makeRoomFor(s, next)
	found := w.fetch(s, current, m, shards)
	prefetch()
	return found.Value()
}

// isWorthPacking leaves out a cut among one rank, and bools, which have no bits of their own on a device.
func isWorthPacking(spec *dist.Spec, dim int) bool {
	return spec.Mesh.Shape()[dim] > 1 && spec.DType != tensor.Bool
}

// isUnheard reports whether a step is being captured, and would not hear of a gather now.
func isUnheard() bool { return tap.IsCapturing() && !tap.Tell(func(tap.Listener) {}) }

// Forget only saves memory: a copy is never lent for other shards than it was made from.
// So it need not wait for the lock.
func (m *member) Forget() {
	if !m.lock.TryLock() {
		return
	}
	defer m.lock.Unlock()
	for at, w := range m.windows {
		if at.log == dry.Current() {
			w.forget(m)
		}
	}
}

func (g *gatherings) windowAt(at site) *window {
	w := g.windows[at]
	if w == nil {
		w = &window{site: at}
		if g.windows == nil {
			g.windows = map[site]*window{}
		}
		g.windows[at] = w
		if at.log != nil {
			at.log.OnStop(func() { g.clear(at.log) })
		}
	}
	if w.setbacks != job.Setbacks() || w.predatesCapture() {
		w.clear()
	}
	return w
}

// clear frees what a dry run has gathered, or with nil, the real blocks. The next call is then as the first was.
func (g *gatherings) clear(log *dry.Log) {
	if g == nil {
		return
	}
	g.lock.Lock()
	defer g.lock.Unlock()
	maps.DeleteFunc(g.windows, func(at site, w *window) bool {
		if at.log == log {
			w.clear()
		}
		return at.log == log
	})
}

// window holds the block in use and the one after it, or else the one before. A first forward pass that comes back
// for a block which has just been dropped, as for a weight that every layer uses, gets room for a third.
type window struct {
	site
	route
	// held has the block that was used longest ago first.
	held     []*gathered
	dropped  *block
	isWider  bool
	setbacks uint64
}

// gathered is what a window has of a block.
type gathered struct {
	*block
	copies map[*member]*wholeCopy
	// travelling is the collective under way for the moving copies, if any is.
	travelling *journey
	moving     []*wholeCopy
}

// wholeCopy holds the shards that it is made from, so nothing writes over them. Once it is released, it has none.
type wholeCopy struct{ shards, whole *autograd.Tensor }

func (c *wholeCopy) release() {
	if c != nil {
		c.shards.Release()
		c.whole.Release()
		*c = wholeCopy{}
	}
}

func (c *wholeCopy) isOf(shards *dist.Value) bool { return c != nil && c.shards.Holds(shards) }

func (g *gathered) release() {
	if g.travelling != nil {
		g.travelling.abandon()
	}
	for _, c := range g.copies {
		c.release()
	}
}

func (w *window) clear() {
	for _, g := range w.held {
		g.release()
	}
	*w = window{site: w.site, setbacks: job.Setbacks()}
}

// predatesCapture reports whether a step is being captured that has not heard how some copy was made.
func (w *window) predatesCapture() (found bool) {
	tap.Tell(func(l tap.Listener) {
		for _, g := range w.held {
			for _, c := range g.copies {
				found = found || !l.IsNew(c.shards)
			}
		}
	})
	return found
}

func (w *window) indexOf(b *block) int {
	return slices.IndexFunc(w.held, func(g *gathered) bool { return g.block == b })
}

func (w *window) forget(m *member) {
	i := w.indexOf(m.block)
	if i < 0 {
		return
	}
	g := w.held[i]
	g.copies[m].release()
	delete(g.copies, m)
	if len(g.copies) == 0 {
		g.release()
		w.held = slices.Delete(w.held, i, i+1)
	}
}

// hold makes a block the latest, and drops the oldest if it needs the room.
func (w *window) hold(b *block) *gathered {
	if i := w.indexOf(b); i >= 0 {
		g := w.held[i]
		w.held = append(slices.Delete(w.held, i, i+1), g)
		return g
	}
	if len(w.held) == 3 || len(w.held) == 2 && !w.isWider {
		oldest := w.held[0]
		oldest.release()
		w.dropped, w.held = oldest.block, slices.Delete(w.held, 0, 1)
	}
	w.held = append(w.held, &gathered{block: b, copies: map[*member]*wholeCopy{}})
	return w.held[len(w.held)-1]
}

// fetch returns a member's copy, which the window holds.
func (w *window) fetch(s *autograd.Scope, g *gathered, m *member, shards *dist.Value) *autograd.Tensor {
	g.arrive(s)
	if !g.copies[m].isOf(shards) {
		// Another thread may write to the parameter meanwhile, so its shards are those that the op has.
		g.start(s, w.dim, w.missing(s, g.block, g.copies, map[*member]*dist.Value{m: shards}))
		g.arrive(s)
	}
	return g.copies[m].whole
}

// makeRoomFor returns what starts the gather of a block, which may be nil, or here already.
func (w *window) makeRoomFor(s *autograd.Scope, b *block) (start func()) {
	if w.indexOf(b) >= 0 {
		w.hold(b)
	} else if b != nil {
		if missing := w.missing(s, b, nil, nil); missing != nil {
			g := w.hold(b)
			return func() { g.start(s, w.dim, missing) }
		}
	}
	return func() {}
}

// share is a member with a handle on its shards.
type share struct {
	*member
	shards *autograd.Tensor
}

// missing lists the members at the window's site that have no copy of their present shards. The scope holds those.
func (w *window) missing(
	s *autograd.Scope, b *block, copies map[*member]*wholeCopy, given map[*member]*dist.Value,
) (all []share) {
	for _, m := range b.members {
		shards, dim := given[m], w.dim
		if shards != nil {
			shards.Retain()
		} else if shards, dim = tape.Shards(m.parameter, m); shards == nil {
			continue
		}
		handle := s.Wrap(shards)
		if siteOf(shards, dim) == w.site && isWorthPacking(shards.Spec, dim) && !copies[m].isOf(shards) {
			all = append(all, share{m, handle})
		}
	}
	return all
}

func (g *gathered) start(s *autograd.Scope, dim int, shares []share) {
	var moves []move
	g.moving = nil
	for _, each := range shares {
		c, spec := &wholeCopy{shards: each.shards.Retain()}, each.shards.Spec()
		g.copies[each.member].release()
		g.copies[each.member] = c
		g.moving = append(g.moving, c)
		moves = append(moves, move{each.shards, spec.On(spec.Mesh, spec.Placements.With(dim, dist.Replicate()))})
	}
	g.travelling = startJourney(s, dim, moves)
}

func (g *gathered) arrive(s *autograd.Scope) {
	j := g.travelling
	if j == nil {
		return
	}
	g.travelling = nil
	for i, whole := range j.finish(s) {
		if c := g.moving[i]; c.shards != nil {
			c.whole = whole
			tape.MarkGathered(whole, c.shards)
		} else {
			whole.Release()
		}
	}
}
