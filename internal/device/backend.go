// Package device holds the arrays of a device other than the CPU, and the work that waits to run on it.
//
// Ops only add primitives to a graph. When the host needs a result, everything that is still held is launched:
// on one unit as one program, and on several as pieces that are cut where data moves between units.
package device

import (
	"unsafe"

	"github.com/meshcast/meshcast/internal/prim"
)

// Buffer is memory that a Backend owns, on one unit.
type Buffer uintptr

// Roster says which units a process has.
type Roster struct {
	Count int
	// Joined says that collectives reach other processes' units. In the job's numbering, this one's start at First.
	Joined bool
	First  int
	// RefusesAtOnce says that Start raises if a program has no room,
	// so that one which has started fails only if the device breaks.
	RefusesAtOnce bool
	// Description names the units for a person.
	Description string
}

// Backend is what a device must be able to do. Its methods raise their errors.
// One runs at a time, apart from Download. Only that one waits for work to end.
type Backend interface {
	Sharer
	Roster() Roster
	Upload(unit int, t prim.Type, data unsafe.Pointer) Buffer
	Download(b Buffer, data unsafe.Pointer, bytes int)
	Copy(b Buffer, unit int) Buffer
	Free(b Buffer)
	// Load returns what runs each program. Those are good until the next Load.
	Load(programs []*prim.Program) []Executable
	// Pooled returns the bytes that the allocator keeps for reuse, and Cached those of loaded programs.
	Pooled() int
	Cached() int
	// Trim gives up both. No work is in flight.
	Trim()
}

// Executable is a compiled program.
type Executable interface {
	// Start runs it on one unit, or on this process's members of its collective, each with the arguments that
	// prim.Program describes. The caller must call wait once, which returns the failure of the run, if any.
	Start(units []int, arguments [][]Buffer) (results [][]Buffer, wait func() error)
	// ScratchBytes is what a run needs on each unit besides its arguments and results.
	ScratchBytes() int
}
