package mpi

import (
	"sync"
	"time"
	"unsafe"

	"github.com/meshcast/meshcast/internal/clib"
)

// keepSignalHandlers returns a function that puts back the handlers of now. MPI
// libraries install theirs without SA_ONSTACK, which turns a nil dereference in Go into a crash.
func keepSignalHandlers() (restore func()) {
	// A struct sigaction fits, and starts with the handler.
	type action [32]uintptr
	sigaction, saved := clib.Global("sigaction"), new([65]action)
	for signal := 1; signal < len(saved); signal++ {
		clib.Call(sigaction, uintptr(signal), 0, uintptr(unsafe.Pointer(&saved[signal])))
	}
	return func() {
		for signal := 1; signal < len(saved); signal++ {
			now := new(action)
			clib.Call(sigaction, uintptr(signal), 0, uintptr(unsafe.Pointer(now)))
			if now[0] != saved[signal][0] {
				clib.Call(sigaction, uintptr(signal), uintptr(unsafe.Pointer(&saved[signal])), 0)
			}
		}
	}
}

var (
	schedYield = sync.OnceValue(func() uintptr { return clib.Global("sched_yield") })
	usleep     = sync.OnceValue(func() uintptr { return clib.Global("usleep") })
)

// Yield offers this core to another process.
func Yield() { clib.Call(schedYield()) }

// Nap sleeps for less than Go's timers can.
func Nap(d time.Duration) { clib.Call(usleep(), uintptr(d.Microseconds())) }

// Affinity returns the mask of the cores that this process may run on, or zeros if the system does not say.
func Affinity() []byte {
	mask := make([]byte, 128)
	if get := clib.Global("sched_getaffinity"); get != 0 {
		clib.Call(get, 0, uintptr(len(mask)), uintptr(unsafe.Pointer(&mask[0])))
	}
	return mask
}

// Exit ends the process through C's exit, which runs MPI's exit handlers. Go's own
// way out skips them, so MPICH's launcher kills the other processes, and reports success.
func Exit(status int) { clib.Call(clib.Global("exit"), uintptr(status)) }
