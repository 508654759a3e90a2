package tensor

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// The queue runs everything when it passes any of these bounds.
const (
	queueLength = 256
	// queueAge counts the eager ops since the queue was last empty.
	queueAge = 256
	// Inputs that only the queue holds may take this much, or deadShare times the newest result.
	deadBytes = 16 << 20
	deadShare = 4
)

// workQueue holds the deferred work of every thread, oldest first. Its lock is
// held while work runs, which then uses all the cores anyway.
type workQueue struct {
	sync.Mutex
	works []*work
	// paused is a group that an interrupt stopped. It may have overwritten inputs, so it finishes first.
	paused *group
	length atomic.Int32
	age    atomic.Int32
}

var queue workQueue

// AnyDeferred reports whether any work is waiting. It is cheap enough for every op to ask.
func AnyDeferred() bool { return queue.length.Load() > 0 }

// IsDeferred reports whether d's elements have yet to be computed.
func (d Dense) IsDeferred() bool { return d.pending() != nil }

// Sync computes every deferred result that is still held.
func (s *Stream) Sync() {
	if AnyDeferred() {
		queue.Lock()
		defer queue.Unlock()
		queue.flushAll(s)
	}
}

// Force computes the given tensors together. Reading one computes it too, but cannot be interrupted.
func (s *Stream) Force(tensors ...Dense) {
	if slices.ContainsFunc(tensors, Dense.IsDeferred) {
		queue.Lock()
		defer queue.Unlock()
		queue.flush(s, func(w *work) bool {
			return slices.ContainsFunc(tensors, func(d Dense) bool { return d.store == w.out })
		})
	}
}

// NoteEagerOp tells the queue that an op of that many elements is about to run
// without it, and reports whether the caller should Sync first: a large op
// should not allocate beside dead inputs, and nothing should wait for ever.
func NoteEagerOp(elements int) (shouldSync bool) {
	if queue.age.Add(1) > queueAge {
		return true
	}
	if elements < DeferElements {
		return false
	}
	queue.Lock()
	defer queue.Unlock()
	return queue.deadInputBytes() > 0
}

// finishReaders runs the work that reads a buffer, so that it can be written in place.
func (q *workQueue) finishReaders(store *storage) {
	q.Lock()
	defer q.Unlock()
	q.flush(&Stream{}, func(w *work) bool {
		return slices.ContainsFunc(w.inputs, func(d Dense) bool { return d.store == store })
	})
}

func (q *workQueue) add(s *Stream, w *work) {
	q.Lock()
	defer q.Unlock()
	for _, d := range w.inputs {
		if d.store != nil {
			d.store.holders.Add(1)
			d.store.readers.Add(1)
		}
	}
	w.launch.Deferred = true
	w.launch.queued++
	if len(q.works) == 0 {
		q.age.Store(0)
	}
	q.works = append(q.works, w)
	q.length.Store(int32(len(q.works)))
	if len(q.works) > queueLength || q.deadInputBytes() > max(deadBytes, deadShare*w.domain().Bytes()) {
		q.flushAll(s)
	}
}

func (q *workQueue) deadInputBytes() int {
	shares := 0.0
	for _, w := range q.works {
		for _, d := range w.inputs {
			if d.store != nil && d.pending() == nil && d.store.holders.Load() == d.store.readers.Load() {
				shares += float64(d.store.bytes) / float64(d.store.readers.Load())
			}
		}
	}
	return int(shares)
}

// drop forgets work whose result lost its last holder: a dead store, or a result that nobody read.
func (q *workQueue) drop(w *work) {
	launch := w.launch
	q.retire(w)
	if launch.queued == 0 && !launch.reported && launch.Observer != nil {
		launch.Observer.Dropped()
	}
}

// retire takes work out of the queue, and lets go of its inputs.
func (q *workQueue) retire(w *work) {
	w.out.work.Store(nil)
	w.launch.queued--
	i := slices.Index(q.works, w)
	q.works = slices.Delete(q.works, i, i+1)
	q.length.Store(int32(len(q.works)))
	for _, d := range w.inputs {
		if d.store != nil {
			d.store.readers.Add(-1)
			q.release(d.store)
		}
	}
}

// release is storage.release for callers that have the lock.
func (q *workQueue) release(store *storage) {
	if store.holders.Add(-1) > 0 {
		return
	}
	if w := store.work.Load(); w != nil {
		q.drop(w)
	} else {
		store.free()
	}
}

func (q *workQueue) flushAll(s *Stream) {
	q.age.Store(0)
	q.flush(s, func(w *work) bool { return w.out.holders.Load() > w.out.readers.Load() })
}

// flush computes and stores the chosen results, with whatever they need.
func (q *workQueue) flush(s *Stream, chosen func(*work) bool) {
	if q.paused != nil {
		q.run(s, q.paused)
	}
	var roots []*storage
	defer func() {
		for _, store := range roots {
			q.release(store)
		}
	}()
	for _, w := range q.works {
		// A result whose last holder is waiting for the lock must stay dead.
		w.needed = chosen(w) && w.out.retainIfHeld()
		if w.needed {
			roots = append(roots, w.out)
		}
	}
	for _, members := range schedule(q.works) {
		q.run(s, newGroup(members))
	}
}

func (q *workQueue) run(s *Stream, g *group) {
	q.paused = g
	start := time.Now()
	g.run(s)
	q.paused = nil
	g.report(start)
	// A temporary is retired before its readers let go of it, so it is not taken for a dead store.
	for _, step := range g.steps {
		q.retire(step.work)
	}
	for _, step := range g.steps {
		if step.stored {
			q.release(step.out)
		}
	}
}
