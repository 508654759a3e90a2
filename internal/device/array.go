package device

import (
	"unsafe"

	"github.com/meshcast/meshcast/internal/prim"
)

// Numbers and options of up to this many bytes travel with each program that reads them.
const hostBytes = 256

// Array is a variable that holds a node. Only its maker may write to it.
type Array struct {
	Queue *Queue
	prim.Type
	// node is nil until the first write, and after Free.
	node *prim.Node
}

// NewArray returns an array with arbitrary contents.
func (q *Queue) NewArray(t prim.Type) *Array { return &Array{Queue: q, Type: t} }

// Upload returns an array with a copy of row-major data on a unit.
func (q *Queue) Upload(unit int, t prim.Type, data []byte) *Array {
	a := q.NewArray(t)
	// A small weight gets a buffer, as it will have after an update,
	// so that the first step needs no program of its own.
	if len(data) <= hostBytes && (t.Size() == 1 || !t.DType.IsFloat() || t.DType == prim.Float64) {
		a.Set(prim.NewHost(t, data))
		return a
	}
	a.node = prim.NewInput(t, data)
	c := &cell{holders: 1, blocks: make([]block, q.Count)}
	q.lock.Lock()
	defer q.lock.Unlock()
	c.blocks[unit] = newBlock(q.backend.Upload(unit, t, unsafe.Pointer(&data[0])), t)
	q.cells[a.node] = c
	return a
}

// Node returns the array's contents. It raises the fault that spoiled them, if that is known.
func (a *Array) Node() *prim.Node {
	a.Queue.lock.Lock()
	defer a.Queue.lock.Unlock()
	if a.node == nil {
		return prim.Full(a.DType, a.Shape, 0)
	}
	a.Queue.use(a.node)
	return a.node
}

// Set gives the array new contents, of its own type.
func (a *Array) Set(n *prim.Node) {
	a.Queue.lock.Lock()
	defer a.Queue.lock.Unlock()
	a.set(n)
}

func (a *Array) set(n *prim.Node) {
	q := a.Queue
	if q.cells[n] == nil {
		q.cells[n] = &cell{}
		if !isComputed(n) {
			q.waiting = append(q.waiting, n)
		}
	}
	q.cells[n].holders++
	q.release(a.node)
	a.node = n
}

// IsPending reports whether the work for the contents has yet to be launched.
func (a *Array) IsPending() bool {
	a.Queue.lock.Lock()
	defer a.Queue.lock.Unlock()
	return a.node != nil && !isComputed(a.node)
}

// Pin says which units compute the contents, unless that has been said.
func (a *Array) Pin(homes prim.Units) {
	a.Queue.lock.Lock()
	defer a.Queue.lock.Unlock()
	if a.node != nil && a.node.Homes == 0 {
		a.node.Homes = homes
	}
}

// Replaces says that the array should take the memory of another, if nothing holds that when it is computed.
func (a *Array) Replaces(old *Array) {
	q := a.Queue
	q.lock.Lock()
	defer q.lock.Unlock()
	if a.node == nil || old.node == nil || a.DType != old.DType || a.Size() != old.Size() || isComputed(a.node) {
		return
	}
	// Of several writes in one program, the last takes the memory.
	q.cells[a.node].replaces = old.node
	if !isComputed(old.node) {
		q.cells[a.node].replaces = q.cells[old.node].replaces
	}
}

// Free gives up the contents. It may be called again.
func (a *Array) Free() {
	a.Queue.lock.Lock()
	defer a.Queue.lock.Unlock()
	a.Queue.release(a.node)
	a.node = nil
}

// Download runs the queue if the array or a check needs that, raises any fault, and copies the elements to data.
func (a *Array) Download(data []byte) {
	a.compute()
	a.Fetch(data)
}

func (a *Array) compute() {
	q := a.Queue
	q.lock.Lock()
	defer q.lock.Unlock()
	if a.node == nil {
		return
	}
	q.use(a.node)
	if !isComputed(a.node) || len(q.checks) > 0 {
		q.launch(true)
	}
	q.land(0)
	q.report()
}

// SyncQuietly computes the contents if it can, and leaves any fault for the next read.
func (a *Array) SyncQuietly() {
	// If other work has no room, the second launch is without that.
	for tries := 0; tries < 2 && a.IsPending(); tries++ {
		a.Node()
		a.Queue.SyncQuietly()
	}
}

// Fetch is Download for an array that is not pending. It waits for that alone, and holds up no other goroutine.
func (a *Array) Fetch(data []byte) {
	a.awaitOwner()
	switch n, b := a.source(); {
	case n == nil:
	case n.Op == prim.Host:
		copy(data, n.Data)
	case n.Op == prim.Constant:
		copy(data, unsafe.Slice((*byte)(unsafe.Pointer(&n.Attributes[0])), 8))
	default:
		a.Queue.backend.Download(b, unsafe.Pointer(&data[0]), len(data))
	}
}

// source returns the contents and one of their buffers, which stays good while the array is held.
func (a *Array) source() (*prim.Node, Buffer) {
	a.Queue.lock.Lock()
	defer a.Queue.lock.Unlock()
	a.Queue.exits++
	if a.node == nil {
		return nil, 0
	}
	c := a.Queue.cells[a.node]
	c.raiseIfSpoiled()
	if !isComputed(a.node) {
		panic("device: the array was not launched")
	}
	if a.node.Op != prim.Input {
		return a.node, 0
	}
	return a.node, c.blocks[c.units().First()].Buffer
}
