package device

import (
	"unsafe"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/prim"
)

// ViewAlignment divides the address of any memory that a device can borrow.
const ViewAlignment = 64

// Sharer is the part of a Backend that shares memory with other libraries.
type Sharer interface {
	// Ordinal returns the number by which other libraries know a unit.
	Ordinal(unit int) int
	// View returns a buffer on memory that someone else owns.
	View(unit int, t prim.Type, address uintptr) Buffer
	// Expose waits for a buffer's contents, and returns their address, which is good until Conceal.
	Expose(b Buffer) uintptr
	Conceal(b Buffer)
	// AwaitOthers waits for the work that other libraries have started on a unit. It may run beside other methods.
	AwaitOthers(unit int)
}

// loan is memory that a cell has borrowed. Its owner may write to it whenever no op is under way,
// so it is never donated, and no other unit keeps a copy of it.
type loan struct {
	unit     int
	giveBack func()
}

func (q *Queue) isBorrowed(n *prim.Node) bool { return q.cells[n] != nil && q.cells[n].loan != nil }

// Ordinal returns the number by which other libraries know a unit.
func (q *Queue) Ordinal(unit int) int { return q.backend.Ordinal(unit) }

// Borrow returns an array on row-major memory of a unit. Unless it raises, giveBack runs once nothing can read that.
func (q *Queue) Borrow(unit int, t prim.Type, address uintptr, giveBack func()) *Array {
	a := q.NewArray(t)
	c := &cell{holders: 1, blocks: make([]block, q.Count), loan: &loan{unit, giveBack}}
	q.lock.Lock()
	defer q.lock.Unlock()
	c.blocks[unit].Buffer = q.backend.View(unit, t, address)
	a.node = prim.NewInput(t, nil)
	q.cells[a.node] = c
	return a
}

// awaitOwner waits for the writes that the owner of borrowed contents has started.
func (a *Array) awaitOwner() {
	var borrowed *loan
	a.Queue.lock.Lock()
	if c := a.Queue.cells[a.node]; c != nil {
		borrowed = c.loan
	}
	a.Queue.lock.Unlock()
	if borrowed != nil {
		a.Queue.backend.AwaitOthers(borrowed.unit)
	}
}

// Snapshot is Node for a result that shares no memory with the array.
// If that is borrowed, the caller must call SyncQuietly before the owner can write again.
func (a *Array) Snapshot() *prim.Node {
	a.awaitOwner()
	return a.Node().On(0)
}

// SyncQuietly is Sync that leaves any fault for the next read.
func (q *Queue) SyncQuietly() {
	q.lock.Lock()
	defer q.lock.Unlock()
	q.finish()
}

// Unit returns one that has the contents, or would be the first to get them.
func (a *Array) Unit() int {
	if a.Queue.Count == 1 {
		return 0
	}
	a.compute()
	a.Queue.lock.Lock()
	defer a.Queue.lock.Unlock()
	if c := a.Queue.cells[a.node]; c != nil && c.units() != 0 {
		return c.units().First()
	}
	return 0
}

// Lend computes the contents, and returns their address on a unit. The caller must hold the array until it calls end.
func (a *Array) Lend(unit int) (address uintptr, end func()) {
	a.compute()
	a.awaitOwner()
	n, _ := a.source()
	var small []byte
	if n == nil || n.Op != prim.Input {
		small = make([]byte, a.Bytes())
		a.Fetch(small)
	}
	q := a.Queue
	q.lock.Lock()
	defer q.lock.Unlock()
	// own is for contents that have no memory on the unit.
	var own block
	var lent Buffer
	switch c := q.cells[n]; {
	case small != nil:
		own = newBlock(q.backend.Upload(unit, a.Type, unsafe.Pointer(&small[0])), a.Type)
		lent = own.Buffer
	case c.blocks[unit].Buffer == 0:
		own = newBlock(q.backend.Copy(c.blocks[c.units().First()].Buffer, unit), a.Type)
		lent = own.Buffer
	default:
		lent = c.blocks[unit].Buffer
	}
	if err := fault.Try(func() { address = q.backend.Expose(lent) }); err != nil {
		q.free(&own)
		panic(err)
	}
	return address, func() {
		// A borrower lets go when it has started its last read. A device that cannot wait fails at its next launch.
		_ = fault.Try(func() { q.backend.AwaitOthers(unit) })
		q.lock.Lock()
		defer q.lock.Unlock()
		q.backend.Conceal(lent)
		q.free(&own)
	}
}
