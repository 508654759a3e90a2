// Package pool recycles large buffers.
//
// Buffers live on the Go heap, so one that is never given back is collected
// like any other value: forgetting costs speed, never safety.
package pool

import (
	"container/list"
	"math/bits"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"unsafe"

	"github.com/meshcast/meshcast/internal/ledger"
)

const (
	// MinBytes is the size from which pooling beats Go's own allocator.
	MinBytes = 4 << 10
	// The pool may hold this much beyond its share of the peak.
	slackBytes = 64 << 20
)

// Block is one buffer. Its contents are arbitrary when Get returns it.
type Block struct {
	data  []byte
	loan  *loan
	inLRU *list.Element
}

// loan outlives its Block, so that a collected Block can be written off.
type loan struct {
	bytes int
	entry ledger.Entry
}

// Entry returns the buffer's place in the ledger, which Put closes.
func (b *Block) Entry() *ledger.Entry { return &b.loan.entry }

// Pointer returns the start of the buffer, aligned to 64 bytes.
func (b *Block) Pointer() unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(b.data)) }

// Stats counts bytes in buffers of at least MinBytes.
type Stats struct {
	// Live is in use now, Peak is the most that Live has been, and Pooled waits for reuse.
	Live, Peak, Pooled int
}

var state = struct {
	sync.Mutex
	Stats
	// devices counts the buffers on other devices, and overallPeak is the most that there has been in all.
	devices     Stats
	overallPeak int
	free        map[int][]*Block
	lru         list.List
}{free: map[int][]*Block{}}

// sizeClass rounds up to one of eight sizes an octave.
func sizeClass(bytes int) int {
	step := max(1<<(bits.Len(uint(bytes))-1)>>3, 64)
	return (bytes + step - 1) &^ (step - 1)
}

// Get returns a buffer of at least the given size, or raises a Memory error.
func Get(bytes int) *Block {
	size := sizeClass(max(bytes, MinBytes))
	if b := reuse(size, bytes); b != nil {
		return b
	}
	expect(size)
	b := &Block{data: make([]byte, size), loan: &loan{}}
	preferHugePages(b.data)
	runtime.AddCleanup(b, writeOff, b.loan)
	state.Lock()
	defer state.Unlock()
	lend(b, bytes)
	trim(state.Peak + state.Peak/2 + slackBytes - state.Live)
	return b
}

// Check raises the error that Get would, for a size beyond any that has been live. It allocates nothing.
func Check(bytes int) {
	if bytes >= checkedBytes && bytes > Read().Peak {
		Require(sizeClass(bytes))
	}
}

func reuse(size, bytes int) *Block {
	state.Lock()
	defer state.Unlock()
	free := state.free[size]
	if len(free) == 0 {
		return nil
	}
	b := free[len(free)-1]
	unpool(b, len(free)-1)
	lend(b, bytes)
	return b
}

func lend(b *Block, bytes int) {
	b.loan.bytes = bytes
	state.Live += bytes
	state.Peak = max(state.Peak, state.Live)
	state.overallPeak = max(state.overallPeak, state.Live+state.devices.Live)
}

func unpool(b *Block, position int) {
	size := len(b.data)
	state.free[size] = slices.Delete(state.free[size], position, position+1)
	state.lru.Remove(b.inLRU)
	state.Pooled -= size
}

func writeOff(l *loan) {
	l.entry.Close()
	state.Lock()
	defer state.Unlock()
	state.Live -= l.bytes
}

// Put gives a buffer back. The caller must not touch it again.
func Put(b *Block) {
	b.loan.entry.Close()
	state.Lock()
	defer state.Unlock()
	state.Live -= b.loan.bytes
	b.loan.bytes = 0
	size := len(b.data)
	state.free[size] = append(state.free[size], b)
	b.inLRU = state.lru.PushBack(b)
	state.Pooled += size
}

// trim drops the least recently used buffers until at most limit bytes are pooled.
func trim(limit int) {
	for state.Pooled > max(limit, 0) {
		b := state.lru.Front().Value.(*Block)
		unpool(b, 0)
		returnPages(b.data)
	}
}

// Empty returns every pooled buffer to the operating system.
func Empty() {
	state.Lock()
	trim(0)
	state.Unlock()
	debug.FreeOSMemory()
}

// Read returns the current counts.
func Read() Stats {
	state.Lock()
	defer state.Unlock()
	return state.Stats
}

// CountOnDevice adds to the bytes that other devices hold.
func CountOnDevice(bytes int) {
	state.Lock()
	defer state.Unlock()
	state.devices.Live += bytes
	state.devices.Peak = max(state.devices.Peak, state.devices.Live)
	state.overallPeak = max(state.overallPeak, state.Live+state.devices.Live)
}

// ReadWithDevices returns the counts of the host and the other devices together, and of those alone,
// given what they pool.
func ReadWithDevices(pooled int) (overall, devices Stats) {
	state.Lock()
	defer state.Unlock()
	devices = Stats{state.devices.Live, state.devices.Peak, pooled}
	return Stats{state.Live + devices.Live, state.overallPeak, state.Pooled + pooled}, devices
}

// ResetPeak starts the peak again from the bytes that are live now.
func ResetPeak() {
	ledger.ResetPeak()
	state.Lock()
	defer state.Unlock()
	state.Peak, state.devices.Peak, state.overallPeak = state.Live, state.devices.Live, state.Live+state.devices.Live
}
