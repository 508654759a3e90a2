package mpi

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"unsafe"

	"github.com/meshcast/meshcast/internal/clib"
	"github.com/meshcast/meshcast/internal/fault"
)

// call raises an error unless the function succeeds.
//
//go:uintptrescapes
func (l *Library) call(name string, args ...uintptr) {
	code := int32(clib.Call(l.functions[name], args...))
	if code == 0 {
		return
	}
	text, length := make([]byte, 1024), new(int32)
	clib.Call(l.functions["Error_string"], uintptr(code), uintptr(unsafe.Pointer(&text[0])), uintptr(unsafe.Pointer(length)))
	message, _, _ := strings.Cut(string(text), "\x00")
	fault.Raise(fault.Distributed, "MPI_%s failed: %s", name, message)
}

// ask calls a function whose only argument is its answer.
func (l *Library) ask(name string) int32 {
	answer := new(int32)
	l.call(name, uintptr(unsafe.Pointer(answer)))
	return *answer
}

// Start initialises MPI, unless something else in the process has, and returns a
// private communicator of all processes, whose messages cannot meet anyone else's.
func (l *Library) Start() (world *Comm, err error) {
	defer fault.Catch(&err)
	if l.Finalized() {
		return nil, errors.New("MPI has been finalized already")
	}
	if l.ask("Initialized") == 0 {
		started := make(chan error)
		l.finalize = make(chan chan struct{})
		go l.mainThread(started)
		if err := <-started; err != nil {
			return nil, err
		}
	}
	if l.ask("Query_thread") < l.threadSerialized {
		return nil, fmt.Errorf("%s was started for one thread only; meshcast needs MPI_THREAD_SERIALIZED or MPI_THREAD_MULTIPLE", l.Path)
	}
	handle := new(uintptr)
	l.call("Comm_dup", l.world, uintptr(unsafe.Pointer(handle)))
	return l.newComm(*handle), nil
}

// mainThread exists because the standard has one thread make the first call and the last.
func (l *Library) mainThread(started chan<- error) {
	runtime.LockOSThread()
	started <- fault.Try(func() {
		defer keepSignalHandlers()()
		l.call("Init_thread", 0, 0, uintptr(l.threadMultiple), uintptr(unsafe.Pointer(new(int32))))
	})
	done := <-l.finalize
	clib.Call(l.functions["Finalize"])
	close(done)
	// The library's exit handlers may still use this thread's storage.
	select {}
}

// Owned reports whether Start initialised MPI, so that ending it falls to meshcast.
func (l *Library) Owned() bool { return l.finalize != nil }

// Finalized reports whether MPI has ended.
func (l *Library) Finalized() bool { return l.ask("Finalized") != 0 }

// Finalize ends MPI, which must be Owned.
func (l *Library) Finalize() {
	done := make(chan struct{})
	l.finalize <- done
	<-done
}

// Abort ends every process of the job.
func (l *Library) Abort(status int) { clib.Call(l.functions["Abort"], l.world, uintptr(status)) }
