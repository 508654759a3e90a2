package device

import (
	"crypto/sha256"
	"sync"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/pool"
	"github.com/meshcast/meshcast/internal/prim"
)

// The queue runs once this many arrays were made, or this much memory waits only for it.
const (
	longestQueue  = 1 << 14
	mostDeadBytes = 1 << 30
)

// Queue is one device. Goroutines may share it.
type Queue struct {
	Roster
	backend Backend

	lock  sync.Mutex
	cells map[*prim.Node]*cell
	// waiting lists the nodes that arrays have taken since the last launch, oldest first.
	waiting []*prim.Node
	checks  []*Check
	// unlisted counts the nodes that stencils have spared that list.
	unlisted int
	// exits counts the launches and the reads, after either of which the host may know more than shapes.
	exits         uint64
	inlinings     map[[sha256.Size]byte]*inlining
	inliningBytes int
	// tests has the test of every verdict that still exists, by its serial number.
	tests sync.Map
	// dead lists the buffers that only work which has not been launched may still read.
	dead      []*prim.Node
	deadBytes int
	// flights have been launched, but nobody has looked at how they ended.
	flights []*flight
	// unreported is the first fault that was found and not yet raised.
	unreported *fault.Error
	// owed has the results of launches that failed.
	// Such a result is computed when it is next used, so that one that has no room takes no other with it.
	owed map[*prim.Node]bool
	// owedReads has all that those are computed from.
	owedReads map[*prim.Node]int
}

// cell is what the queue knows of a node that an array holds, or that has memory.
type cell struct {
	holders int
	// blocks has a place for each unit, once the node is launched. A unit that lacks it gets a copy when it needs one.
	blocks []block
	// failure is set if the result was spoiled.
	failure *fault.Error
	// replaces is an input whose memory the result should take.
	replaces *prim.Node
	loan     *loan
}

// block is a buffer, and the bytes for which it counts in the statistics.
type block struct {
	Buffer
	bytes int
}

func newBlock(b Buffer, t prim.Type) block {
	if t.Bytes() < pool.MinBytes {
		return block{b, 0}
	}
	pool.CountOnDevice(t.Bytes())
	return block{b, t.Bytes()}
}

func (b *block) uncount() {
	if b.bytes > 0 {
		pool.CountOnDevice(-b.bytes)
		b.bytes = 0
	}
}

func (q *Queue) free(b *block) {
	if b.Buffer != 0 {
		b.uncount()
		q.backend.Free(b.Buffer)
		b.Buffer = 0
	}
}

// units returns those that have the contents.
func (c *cell) units() (present prim.Units) {
	for unit, b := range c.blocks {
		if b.Buffer != 0 {
			present |= prim.Unit(unit)
		}
	}
	return present
}

func (c *cell) raiseIfSpoiled() {
	if c.failure != nil {
		repeated := *c.failure
		panic(&repeated)
	}
}

// NewQueue returns an empty queue.
func NewQueue(backend Backend) *Queue {
	return &Queue{
		Roster: backend.Roster(), backend: backend,
		cells: map[*prim.Node]*cell{}, owed: map[*prim.Node]bool{}, inlinings: map[[sha256.Size]byte]*inlining{},
	}
}

// isComputed reports whether no launch is needed for n.
func isComputed(n *prim.Node) bool {
	return n.Op == prim.Input || n.Op == prim.Host || n.Op == prim.Constant
}

// use raises the fault that spoiled a held node, and has the next launch compute one that is owed.
func (q *Queue) use(n *prim.Node) {
	if c := q.cells[n]; c.failure != nil {
		// Otherwise the fault would be raised again, by a read that has nothing to do with it.
		q.report()
		c.raiseIfSpoiled()
	}
	if len(q.owed) > 0 && q.owed[n] {
		delete(q.owed, n)
		q.waiting = append(q.waiting, n)
	}
}

func (q *Queue) release(n *prim.Node) {
	c := q.cells[n]
	if c == nil {
		return
	}
	c.holders--
	switch {
	case c.holders > 0:
	case n.Op == prim.Input && len(q.waiting)+len(q.checks)+len(q.owed) > 0:
		q.dead, q.deadBytes = append(q.dead, n), q.deadBytes+n.Bytes()
	default:
		q.forget(n)
	}
}

func (q *Queue) forget(n *prim.Node) {
	if c := q.cells[n]; c != nil && c.holders == 0 {
		delete(q.cells, n)
		delete(q.owed, n)
		for unit := range c.blocks {
			q.free(&c.blocks[unit])
		}
		if c.loan != nil {
			c.loan.giveBack()
		}
	}
}

// freeDead keeps only what the results that are owed will read.
func (q *Queue) freeDead() {
	q.owedReads = nil
	if len(q.owed) > 0 {
		var owed []*prim.Node
		for n := range q.owed {
			owed = append(owed, n)
		}
		q.owedReads = prim.NewProgram(owed, nil).Position
	}
	dead := q.dead
	q.dead, q.deadBytes = nil, 0
	for _, n := range dead {
		if _, kept := q.owedReads[n]; kept {
			q.dead = append(q.dead, n)
		} else {
			q.forget(n)
		}
	}
}

// IsLong reports whether so much waits that it should be launched.
func (q *Queue) IsLong() bool {
	q.lock.Lock()
	defer q.lock.Unlock()
	return q.hasMuchWork() || q.deadBytes > mostDeadBytes
}

func (q *Queue) hasMuchWork() bool { return len(q.waiting)+q.unlisted+len(q.checks) > longestQueue }

// Launch starts to compute every array that is still held. The next read or sync raises any fault.
func (q *Queue) Launch() {
	q.lock.Lock()
	defer q.lock.Unlock()
	// A model's first pass may have no room, and must not spoil the new weights that are computed with it.
	q.launch(q.hasMuchWork())
}

// Dispatch is Launch for results that will leave the process, and so raises any fault that depends on values.
// It waits only if there is a check to wait for.
func (q *Queue) Dispatch() {
	q.lock.Lock()
	defer q.lock.Unlock()
	q.launch(len(q.checks) > 0)
	for _, f := range q.flights {
		if len(f.verdicts) > 0 {
			q.land(0)
			break
		}
	}
	q.report()
}

// Sync computes every array that is still held, waits for that, and raises the first fault.
func (q *Queue) Sync() {
	q.lock.Lock()
	defer q.lock.Unlock()
	q.finish()
	q.report()
}

// finish runs all that waits or is in flight to its end, and needs q locked.
func (q *Queue) finish() {
	q.launch(true)
	q.land(0)
}

// Pooled returns the bytes that the device's allocator keeps for reuse.
func (q *Queue) Pooled() int {
	q.lock.Lock()
	defer q.lock.Unlock()
	return q.backend.Pooled()
}

// Cached returns the bytes of the programs that are loaded.
func (q *Queue) Cached() int {
	q.lock.Lock()
	defer q.lock.Unlock()
	return q.backend.Cached() + q.inliningBytes
}

// Trim gives up all the memory that no array needs. The next read or sync raises any fault.
func (q *Queue) Trim() {
	q.lock.Lock()
	defer q.lock.Unlock()
	q.finish()
	q.dropInlinings()
	q.backend.Trim()
}
