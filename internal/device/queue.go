// Package device holds the arrays of a device other than the CPU, and the work that waits to run on it.
//
// Ops only add primitives to a graph. When the host needs a result, everything that is still held
// runs as one local program, so ranks that share the device are unrolled into it with their collectives.
package device

import (
	"sync"
	"unsafe"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/prim"
)

// Buffer is memory that a Backend owns.
type Buffer uintptr

// Backend is what a device must be able to do. Its methods raise their errors, and one runs at a time.
type Backend interface {
	Upload(t prim.Type, data unsafe.Pointer) Buffer
	Download(b Buffer, data unsafe.Pointer, bytes int)
	Free(b Buffer)
	// Prepare returns what runs a program, which takes the arguments that prim.Program describes.
	Prepare(p *prim.Program) func(arguments []Buffer) []Buffer
}

const (
	// Numbers and options of up to this many bytes travel with each program that reads them.
	hostBytes = 256
	// The queue runs once this many arrays were made, or this much memory waits only for it.
	longestQueue  = 1 << 14
	mostDeadBytes = 1 << 30
)

// Queue is one device. Goroutines may share it.
type Queue struct {
	backend Backend

	lock  sync.Mutex
	cells map[*prim.Node]*cell
	// waiting lists the nodes that arrays have taken since the last run, oldest first.
	waiting []*prim.Node
	checks  []*Check
	// dead lists the buffers that only waiting work may still read.
	dead      []*prim.Node
	deadBytes int
}

// cell is what the queue knows of a node that an array holds, or that has memory.
type cell struct {
	holders int
	buffer  Buffer
	// failure is set instead of the buffer if the result was spoiled.
	failure *fault.Error
	// replaces is an input whose memory the result should take.
	replaces *prim.Node
}

// NewQueue returns an empty queue.
func NewQueue(backend Backend) *Queue { return &Queue{backend: backend, cells: map[*prim.Node]*cell{}} }

// Array is a variable that holds a node. Only its maker may write to it.
type Array struct {
	Queue *Queue
	prim.Type
	// node is nil until the first write, and after Free.
	node *prim.Node
}

// NewArray returns an array with arbitrary contents.
func (q *Queue) NewArray(t prim.Type) *Array { return &Array{Queue: q, Type: t} }

// Upload returns an array with a copy of row-major data.
func (q *Queue) Upload(t prim.Type, data []byte) *Array {
	a := q.NewArray(t)
	// A small weight gets a buffer, as it will have after an update, so that the first step needs no program of its own.
	if len(data) <= hostBytes && (t.Size() == 1 || !t.DType.IsFloat() || t.DType == prim.Float64) {
		a.Set(prim.NewHost(t, data))
		return a
	}
	a.node = prim.NewInput(t, data)
	q.lock.Lock()
	defer q.lock.Unlock()
	q.cells[a.node] = &cell{holders: 1, buffer: q.backend.Upload(t, unsafe.Pointer(&data[0]))}
	return a
}

// Node returns the array's contents. It raises the fault that spoiled them, if one did.
func (a *Array) Node() *prim.Node {
	a.Queue.lock.Lock()
	defer a.Queue.lock.Unlock()
	if a.node == nil {
		return prim.Full(a.DType, a.Shape, 0)
	}
	a.Queue.cells[a.node].raiseIfSpoiled()
	return a.node
}

func (c *cell) raiseIfSpoiled() {
	if c.failure != nil {
		repeated := *c.failure
		panic(&repeated)
	}
}

// Set gives the array new contents, of its own type.
func (a *Array) Set(n *prim.Node) {
	q := a.Queue
	q.lock.Lock()
	defer q.lock.Unlock()
	if q.cells[n] == nil {
		q.cells[n] = &cell{}
		if n.Op != prim.Host && n.Op != prim.Constant {
			q.waiting = append(q.waiting, n)
		}
	}
	q.cells[n].holders++
	q.release(a.node)
	a.node = n
}

// Replaces says that the array should take the memory of another, if nothing holds that when it is computed.
func (a *Array) Replaces(old *Array) {
	a.Queue.lock.Lock()
	defer a.Queue.lock.Unlock()
	if a.node != nil && old.node != nil && a.DType == old.DType && a.Size() == old.Size() {
		a.Queue.cells[a.node].replaces = old.node
	}
}

// Free gives up the contents. It may be called again.
func (a *Array) Free() {
	a.Queue.lock.Lock()
	defer a.Queue.lock.Unlock()
	a.Queue.release(a.node)
	a.node = nil
}

func (q *Queue) release(n *prim.Node) {
	c := q.cells[n]
	if c == nil {
		return
	}
	switch c.holders--; {
	case c.holders > 0:
	case c.buffer != 0 && len(q.waiting)+len(q.checks) > 0:
		q.dead, q.deadBytes = append(q.dead, n), q.deadBytes+n.Bytes()
	default:
		q.forget(n)
	}
}

func (q *Queue) forget(n *prim.Node) {
	if c := q.cells[n]; c != nil && c.holders == 0 {
		delete(q.cells, n)
		if c.buffer != 0 {
			q.backend.Free(c.buffer)
		}
	}
}

// Download runs the queue if the array needs that, and copies its elements to data.
func (a *Array) Download(data []byte) {
	q := a.Queue
	q.lock.Lock()
	defer q.lock.Unlock()
	n := a.node
	if n == nil {
		return
	}
	if c := q.cells[n]; c.buffer == 0 && c.failure == nil && n.Op != prim.Host && n.Op != prim.Constant || len(q.checks) > 0 {
		q.run()
	}
	switch q.cells[n].raiseIfSpoiled(); n.Op {
	case prim.Host:
		copy(data, n.Data)
	case prim.Constant:
		copy(data, unsafe.Slice((*byte)(unsafe.Pointer(&n.Attributes[0])), 8))
	default:
		q.backend.Download(q.cells[n].buffer, unsafe.Pointer(&data[0]), len(data))
	}
}

// IsLong reports whether so much waits that the queue should run.
func (q *Queue) IsLong() bool {
	q.lock.Lock()
	defer q.lock.Unlock()
	return len(q.waiting)+len(q.checks) > longestQueue || q.deadBytes > mostDeadBytes
}

// Sync computes every array that is still held, and raises the first fault that a check finds.
func (q *Queue) Sync() {
	q.lock.Lock()
	defer q.lock.Unlock()
	q.run()
}
