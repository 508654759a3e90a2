// Package dry keeps the log of a dry run: a call whose tensors are all put on the meta device, and put back afterwards.
//
// The log is the local program of the first rank, whose shards are the largest: its buffers, kernels and collectives.
// It belongs to a thread, as a tap.Listener does, and a capture may go on inside it.
package dry

import (
	"slices"
	"sort"
	"sync"

	"github.com/meshcast/meshcast/internal/schedule"
	"github.com/meshcast/meshcast/internal/thread"
)

// Use is what a buffer holds.
type Use uint8

// The uses. Inputs and temporaries count as activations.
const (
	Activation Use = iota
	Parameter
	Gradient
	State
	Uses
)

// Buffer is the memory of one value and its views.
type Buffer struct {
	Bytes int
	// Ranks are those that hold a part, or nil for all.
	Ranks []int
	Use   Use
	// Lasting buffers are there when the call begins. Computed ones come into being with the kernel that writes them.
	Lasting, Computed bool
	// Index is the buffer's place in its log.
	Index int

	log   *Log
	freed bool
}

// Spread says on which dims of a mesh the ranks have different data. The zero Spread is a dense tensor's.
type Spread struct {
	Shape []int
	Cut   uint32
	// Stage is 1 more than the first rank if the mesh is a stage of a pipeline, and otherwise 0.
	Stage int
}

// Access is a kernel's use of a buffer, which is nil if it is too small to count.
type Access struct {
	*Buffer
	Bytes int
}

// Kernel is one op's work on the first rank.
type Kernel struct {
	Op string
	Place
	Spread
	Reads, Writes []Access
	// FLOPs is for the global tensors, and Share the first rank's part of that.
	FLOPs, Share float64
	Elements     int
	// Width is the size of the first operand's elements.
	Width int
	// Replaces counts the first results that are written over the operands.
	Replaces int
	// A deferrable kernel may wait, and run in one pass with its neighbours. A small one runs on one thread.
	Deferrable, Small bool
}

// Collective is an exchange, with the fields that a trace gives it.
type Collective struct {
	Kind, MeshDim string
	Bytes         int
	Site          string
	NoRule        bool
	Place
	// The group has so many ranks, that far apart.
	Ranks, Stride int
	// Reads and Writes are the first rank's bytes, and From and To say which other ranks have as many of their own.
	Reads, Writes int
	From, To      Spread
	// One that runs in the background may have a Source, which it holds until it is awaited.
	InBackground bool
	Source       *Buffer
	// Transit counts those that were started in the background, up to this one.
	Transit int
}

// Place says on whose behalf work is done.
type Place struct {
	// Within is the op that the user called.
	Within, Module string
	Backward       bool
}

// Event has one field set. A buffer appears twice: when it is made, and when it is freed.
type Event struct {
	Made, Freed *Buffer
	Kernel      *Kernel
	Collective  *Collective
	// Awaits is the Transit of the collectives that must have ended.
	Awaits int
	// Sync runs the work that was deferred.
	Sync                     bool
	Pipeline                 *Pipeline
	Action                   *schedule.Action
	EndsPipeline, EndsAction bool
}

// Log is what a dry run has done so far.
type Log struct {
	// lock guards the events, since any thread may drop a tensor.
	lock    sync.Mutex
	Events  []Event
	Buffers []*Buffer
	// Reads counts the values that the call looked at, which were all taken to be zero.
	Reads int
	// Owner is the state of the package that swaps the tensors.
	Owner any
	// Next describes the collective that is about to be announced.
	Next         Collective
	InBackground bool
	Source       *Buffer
	Transits     int
	// NeedsNoSites saves the time to find the user's lines.
	NeedsNoSites bool

	isOver   bool
	modules  []string
	marks    []mark
	backward bool
	undo     []func()
	close    func()
}

// mark says that the nodes after some count were recorded in a module.
type mark struct {
	after  uint64
	module string
}

var logs, unlogged thread.Slot

// Current returns this thread's log, or nil. It is cheap enough for every op to ask.
func Current() *Log {
	if !logs.InUse() {
		return nil
	}
	return current()
}

func current() *Log {
	log, _ := logs.Get().(*Log)
	return log
}

// Start opens a log on this goroutine, which must call Stop. It hides any that was open until then.
func Start() *Log {
	l := &Log{modules: []string{""}}
	l.close = logs.Set(l)
	return l
}

// Stop closes the log, and undoes the run.
func (l *Log) Stop() {
	l.lock.Lock()
	l.isOver = true
	l.lock.Unlock()
	defer l.close()
	// The undoing is no part of any log.
	defer logs.Set(nil)()
	for _, undo := range slices.Backward(l.undo) {
		undo()
	}
	l.undo, l.close, l.Owner = nil, nil, nil
}

// Unlogged runs work on meta that is no part of this thread's dry run, if it has one, and stands for no memory.
func Unlogged(work func()) {
	defer unlogged.Set(true)()
	if Current() != nil {
		defer logs.Set(nil)()
	}
	work()
}

// IsUnlogged reports whether this thread is in such work.
func IsUnlogged() bool { return unlogged.InUse() && unlogged.Get() != nil }

// OnStop has Stop undo something. The latest comes first.
func (l *Log) OnStop(undo func()) { l.undo = append(l.undo, undo) }

// Restart forgets what has happened, and takes the buffers that are left to have been there all along.
func (l *Log) Restart() {
	l.lock.Lock()
	defer l.lock.Unlock()
	var left []*Buffer
	for _, b := range l.Buffers {
		if !b.freed {
			b.Lasting = true
			b.Index = len(left)
			left = append(left, b)
		}
	}
	l.Events, l.Buffers, l.Reads = l.Events[:0], left, 0
}

// Add appends an event.
func (l *Log) Add(e Event) {
	l.lock.Lock()
	defer l.lock.Unlock()
	l.Events = append(l.Events, e)
}

// Make notes a new buffer.
func (l *Log) Make(bytes int, ranks []int) *Buffer {
	b := &Buffer{Bytes: bytes, Ranks: ranks, Index: len(l.Buffers), log: l}
	l.Buffers = append(l.Buffers, b)
	l.Add(Event{Made: b})
	return b
}

// Free notes the end of a buffer. Any thread may call it.
func (b *Buffer) Free() {
	b.log.lock.Lock()
	defer b.log.lock.Unlock()
	if !b.log.isOver {
		b.freed = true
		b.log.Events = append(b.log.Events, Event{Freed: b})
	}
}

// IsFreed reports whether the buffer has ended.
func (b *Buffer) IsFreed() bool {
	b.log.lock.Lock()
	defer b.log.lock.Unlock()
	return b.freed
}

// In reports whether the buffer, which may be nil, is this log's.
func (b *Buffer) In(l *Log) bool { return b != nil && b.log == l }

// Enter begins a module's call, when so many nodes have been recorded for backward.
func (l *Log) Enter(module string, nodes uint64) {
	l.modules = append(l.modules, module)
	l.marks = append(l.marks, mark{nodes, module})
}

// Leave ends the innermost call.
func (l *Log) Leave(nodes uint64) {
	l.modules = l.modules[:max(len(l.modules)-1, 1)]
	l.marks = append(l.marks, mark{nodes, l.modules[len(l.modules)-1]})
}

// Differentiate charges work, until done, to the backward pass of the module that recorded a node.
func (l *Log) Differentiate(node uint64) (done func()) {
	module, was := "", l.backward
	if i := sort.Search(len(l.marks), func(i int) bool { return l.marks[i].after >= node }); i > 0 {
		module = l.marks[i-1].module
	}
	l.modules = append(l.modules, module)
	l.backward = true
	return func() { l.modules, l.backward = l.modules[:len(l.modules)-1], was }
}

// IsInBackward reports whether a node is being differentiated.
func (l *Log) IsInBackward() bool { return l.backward }

// Here returns the place of work for an op that the user called.
func (l *Log) Here(within string) Place {
	return Place{within, l.modules[len(l.modules)-1], l.backward}
}
