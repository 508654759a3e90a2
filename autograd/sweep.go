package autograd

import (
	"runtime"
	"runtime/metrics"
	"slices"
	"sync"
	"sync/atomic"
	"weak"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

// sweeper holds the results of a Go program's scope, and releases those that the program can no longer reach.
// Only the collector knows which those are, so it is run each time that enough results have been made.
type sweeper struct {
	// sweeping is held throughout a sweep, so that Close finds every survivor.
	sweeping sync.Mutex
	// lock guards results.
	lock    sync.Mutex
	results []*Tensor
	// made counts the bytes of results since the last sweep, and survived those that outlived it.
	made, survived atomic.Int64
}

const (
	// Making sweepBytes of results takes many times as long as collecting a small heap.
	sweepBytes = 32 << 20
	// An alias or a meta result takes no time to make, so a sweep must not follow each large one.
	cheapResultBytes = sweepBytes / 8
	anyBytes         = 1 << 40
	// What a result takes besides its elements.
	handleBytes, shardBytes = 256, 32
	// Fewer results than this are a small part of any heap that delays a sweep.
	manyResults = 1024
)

// scannedBytes is about what the last sweep's collection had to read, which is what its time follows.
var scannedBytes atomic.Int64

// OwnAndSweep has a new scope own its tensors, and release unreachable results of ops before it closes.
func (machinery) OwnAndSweep(s *Scope) { s.Owning, s.sweeper = true, &sweeper{} }

// HandOver marks handles that the scope has just made as the user's, so that a sweep may release them too.
func (machinery) HandOver(s *Scope, handles ...*Tensor) {
	if s.sweeper == nil {
		return
	}
	for _, t := range slices.Backward(handles) {
		s.lock.Lock()
		last := len(s.owned) - 1
		isLast := last >= 0 && s.owned[last] == t
		if isLast {
			s.owned = slices.Delete(s.owned, last, last+1)
		}
		s.lock.Unlock()
		if isLast {
			s.sweeper.add(0, t)
		}
	}
	s.sweepIfDue()
}

// inherit closes a callback's scope, and takes over its holds. Its results may still be swept.
func (s *Scope) inherit(ended *Scope) {
	if s.sweeper != nil {
		s.sweeper.add(ended.sweeper.made.Load(), ended.sweeper.takeAll()...)
	}
	s.Own(ended.disown())
}

// result is handle for a tensor that goes to the caller, so that nothing but the handle relies on its hold.
func (s *Scope) result(st state, mostBytes int) *Tensor {
	t := newTensor(st.value)
	t.edge, t.pinned, t.cutOff = st.edge, st.pinned, st.cutOff
	s.adoptResult(t, mostBytes)
	return t
}

// adoptResult counts at most so many bytes of t's elements towards the next sweep.
func (s *Scope) adoptResult(t *Tensor, mostBytes int) {
	if s.sweeper == nil {
		s.adopt(t)
		return
	}
	t.scope = s
	s.sweeper.add(weightOf(t.value, mostBytes), t)
}

func (w *sweeper) add(bytes int64, results ...*Tensor) {
	w.made.Add(bytes)
	w.lock.Lock()
	defer w.lock.Unlock()
	w.results = append(w.results, results...)
}

// newBytes returns the most memory that a result of the op adds.
func (op *Op) newBytes() int {
	if op.View {
		return 0
	}
	return anyBytes
}

func weightOf(v *dist.Value, mostBytes int) int64 {
	bytes := min(v.Spec.Bytes(), mostBytes)
	if v.Device() == tensor.Meta {
		bytes = min(bytes, cheapResultBytes)
	} else if v.Spec.IsDist() {
		bytes += shardBytes * v.Spec.Mesh.Size()
	}
	return int64(handleBytes + bytes)
}

func (w *sweeper) take() []*Tensor {
	w.lock.Lock()
	defer w.lock.Unlock()
	results := w.results
	w.results = nil
	return results
}

// takeAll hands the holds to the caller.
func (w *sweeper) takeAll() []*Tensor {
	w.sweeping.Lock()
	defer w.sweeping.Unlock()
	return w.take()
}

// sweepIfDue waits longer the more there is to read, so that sweeps take a bounded share of the time.
func (s *Scope) sweepIfDue() {
	w := s.sweeper
	made := w.made.Load()
	if made < sweepBytes {
		return
	}
	// Doubling keeps the sweeps at the same ops in each step, so a device sees the same programs.
	due := int64(sweepBytes)
	for due < 2*scannedBytes.Load() {
		due *= 2
	}
	if made >= max(due, w.survived.Load()/2) && w.sweeping.TryLock() {
		dead := s.sweep()
		for _, st := range dead {
			st.release()
		}
		count := len(dead)
		clear(dead)
		// That collection read the dead results too. If they counted, each wait would be longer than the last.
		noteScanned()
		if count > manyResults && 2*scannedBytes.Load() > sweepBytes {
			runtime.GC()
			noteScanned()
		}
	}
}

func noteScanned() {
	scanned := []metrics.Sample{{Name: "/gc/scan/total:bytes"}}
	metrics.Read(scanned)
	scannedBytes.Store(int64(scanned[0].Value.Uint64()))
}

// suspect is a tensor during a sweep. If it has a state, it is locked, so that the state stays its own, and whoever
// waits for it keeps it alive. Any other is left to the collector, since something else may rely on its holds.
type suspect struct {
	handle weak.Pointer[Tensor]
	state
}

// sweep returns what the unreachable results held, and unlocks the sweeper.
func (s *Scope) sweep() (dead []state) {
	w := s.sweeper
	defer w.sweeping.Unlock()
	w.made.Store(0)
	results, others := suspects(w.take(), true), suspects(s.takeOwned(), false)
	runtime.GC()
	var survivors, owned []*Tensor
	survived := int64(0)
	for _, each := range results {
		t := each.handle.Value()
		switch {
		case t == nil && each.value != nil:
			dead = append(dead, each.state)
		case t != nil && each.value != nil:
			survived += weightOf(each.value, anyBytes)
			t.lock.Unlock()
		}
		if t != nil {
			survivors = append(survivors, t)
		}
	}
	for _, each := range others {
		if t := each.handle.Value(); t != nil {
			owned = append(owned, t)
		}
	}
	s.Own(owned)
	w.survived.Store(survived)
	w.lock.Lock()
	defer w.lock.Unlock()
	w.results = append(survivors, w.results...)
	return dead
}

// suspects gives up the pointers to the tensors. It keeps the states of the results that have nothing else.
func suspects(tensors []*Tensor, areResults bool) (all []suspect) {
	defer clear(tensors)
	for _, t := range tensors {
		if t == nil {
			continue
		}
		each := suspect{handle: weak.Make(t)}
		if areResults && t.lock.TryLock() {
			// A leaf's node points back at it.
			if t.value != nil && t.sharers.Load() == 0 && t.grad == nil &&
				t.extras == nil && (t.node == nil || t.node.leaf != t) {
				each.state = t.state
			} else {
				t.lock.Unlock()
			}
		}
		all = append(all, each)
	}
	return all
}
