package tensor

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/ledger"
	"github.com/meshcast/meshcast/internal/pool"
)

// DeferElements is the size from which an op is worth deferring.
const DeferElements = 1 << 14

// Launch stands for one op's deferred work, on all its ranks.
type Launch struct {
	Op string
	// Observer may be nil. It is called with the queue locked, on any goroutine.
	Observer Observer
	// Deferred is set once any of the work is in the queue.
	Deferred bool

	queued   int
	reported bool
}

// Observer hears what became of deferred work.
type Observer interface {
	// Ran is called for each op of a group that ran, with the same *Group.
	Ran(*Group)
	// Dropped is called for an op whose result was overwritten or freed unread.
	Dropped()
}

// Group describes ops that ran as one pass over memory.
type Group struct {
	Ops []string
	// Stored counts the results written to memory, and Forwarded the reads that took a value directly.
	Stored, Forwarded int
	Start             time.Time
}

// work is a result that has not been computed: a loop over its inputs, or the
// reduction of the middle axis of its one input. It holds its inputs.
type work struct {
	*Geometry
	out       *storage
	inputs    []Dense
	loop      *Elementwise
	reduction Reduction
	launch    *Launch
	// owners has the ranks that the ledger is to count the result for.
	owners atomic.Pointer[[]*ledger.Account]
	// These belong to the flush in progress.
	needed, hasReader bool
	level             int
	leader            *work
}

// Compute returns f of the inputs, broadcast to a row-major geometry. If the stream
// has a Launch, the work may be deferred, and so f must not be able to raise.
func (s *Stream) Compute(f *Elementwise, g *Geometry, inputs ...Dense) Dense {
	if s.Launch != nil && g.size > 0 && !slices.ContainsFunc(inputs, Dense.isUnfitToDefer) {
		return s.enqueue(&work{Geometry: g, loop: f, inputs: slices.Clone(inputs)})
	}
	out := s.Allocate(g)
	s.Map(f, out, inputs...)
	return out
}

// Borrowed memory can change before the work runs, and a transpose is quicker in squares than in tiles.
func (d Dense) isUnfitToDefer() bool { return d.IsBorrowed() || d.transposedAxis() >= 0 }

// Convert is Compute for a copy of d, cast and broadcast.
func (s *Stream) Convert(g *Geometry, d Dense) Dense {
	if s.Launch != nil && !d.isUnfitToDefer() {
		return s.Compute(&Elementwise{Loop: conversionLoop(g.dtype, d.dtype), In: [3]DType{d.dtype}, Out: g.dtype},
			g, d)
	}
	out := s.Allocate(g)
	s.Copy(out, d)
	return out
}

func conversionLoop(to, from DType) kernel.Loop {
	if to == from {
		return copyLoops[to.Size()]
	}
	return castLoops[to][from]
}

// A fused reduction works on whole blocks, which must fit the second-level cache.
const largestFusedBlock = 1 << 17

// reduceLater defers the reduction of d's middle axis, if it can join the work that makes d.
func (s *Stream) reduceLater(r Reduction, d Dense) (Dense, bool) {
	n, inner := d.shape[1], d.shape[2]
	if s.Launch == nil || n == 1 || d.pending() == nil || min(n, reductionBlock(inner))*inner > largestFusedBlock {
		return Dense{}, false
	}
	return s.enqueue(&work{Geometry: NewGeometry(d.dtype, d.shape.With(1, 1)), reduction: r, inputs: []Dense{d}}), true
}

func (s *Stream) enqueue(w *work) Dense {
	pool.Check(w.Bytes())
	w.out, w.launch = &storage{bytes: w.Bytes()}, s.Launch
	w.out.work.Store(w)
	s.own(w.out)
	queue.add(s, w)
	return Dense{Geometry: w.Geometry, store: w.out}
}

// pending returns the work that will compute d's memory, or nil.
func (d Dense) pending() *work {
	if d.store == nil {
		return nil
	}
	return d.store.work.Load()
}

// domain returns the shape that w's loop, or the loops that feed its reduction, run over.
func (w *work) domain() *Geometry {
	if w.loop == nil {
		return w.inputs[0].Geometry
	}
	return w.Geometry
}

// canForward reports whether w reads an input just as its producer writes it, element for element.
func (w *work) canForward(input Dense) bool {
	producer := input.pending()
	return producer != nil && producer.loop != nil && input.covers(w.domain())
}

// covers reports whether d is the whole of its buffer, in order, with as many elements as g.
func (d Dense) covers(g *Geometry) bool {
	return d.store != nil && d.contiguous && d.offset == 0 && d.size == g.size && d.Bytes() == d.store.bytes
}
