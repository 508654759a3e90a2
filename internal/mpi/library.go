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
	l.check(name, "", l.try(name, args...))
}

// try returns the function's error code.
//
//go:uintptrescapes
func (l *Library) try(name string, args ...uintptr) int32 {
	l.calls.Add(1)
	defer l.calls.Add(1)
	return int32(clib.Call(l.functions[name], args...))
}

func (l *Library) check(name, context string, code int32) {
	if code == 0 {
		return
	}
	text, length := make([]byte, 1024), new(int32)
	clib.Call(l.functions["Error_string"], uintptr(code),
		uintptr(unsafe.Pointer(&text[0])), uintptr(unsafe.Pointer(length)))
	message, _, _ := strings.Cut(string(text), "\x00")
	reason := fmt.Sprintf("MPI_%s failed%s: %s", name, context, message)
	if l.OnFailure != nil {
		l.OnFailure(reason)
	}
	fault.Raise(fault.Distributed, "%s", reason)
}

// CallInProgress returns a number that stands for the call which the library is in, or 0.
func (l *Library) CallInProgress() uint64 {
	calls := l.calls.Load()
	return calls * (calls % 2)
}

// ask calls a function whose only argument is its answer.
func (l *Library) ask(name string) int32 {
	answer := new(int32)
	l.call(name, uintptr(unsafe.Pointer(answer)))
	return *answer
}

// Start initialises MPI, unless something else in the process has, and returns a
// private communicator of all processes, whose messages cannot meet anyone else's.
// Both need every process. It calls wait until they have come, and gives up if that fails.
func (l *Library) Start(wait func() error) (world *Comm, err error) {
	defer fault.Catch(&err)
	if l.Finalized() {
		return nil, errors.New("MPI has been finalized already")
	}
	if l.ask("Initialized") == 0 {
		if err := l.initialise(wait); err != nil {
			return nil, err
		}
	}
	if l.ask("Query_thread") < l.threadSerialized {
		return nil, fmt.Errorf(
			"%s was started for one thread only; meshcast needs MPI_THREAD_SERIALIZED or MPI_THREAD_MULTIPLE", l.Path)
	}
	// The library may fill in the handle after this has given up, so it lives in l.
	copying := (&Request{library: l, peer: noPeer}).start("Comm_idup", l.world, uintptr(unsafe.Pointer(&l.private)))
	for !copying.Done() {
		if err := wait(); err != nil {
			return nil, err
		}
	}
	return l.newComm(l.private), nil
}

func (l *Library) initialise(wait func() error) error {
	defer keepSignalHandlers()()
	started := make(chan error, 1)
	l.finalize = make(chan chan struct{})
	go l.mainThread(started)
	for len(started) == 0 {
		if err := wait(); err != nil {
			return err
		}
	}
	return <-started
}

// mainThread exists because the standard has one thread make the first call and the last.
func (l *Library) mainThread(started chan<- error) {
	runtime.LockOSThread()
	started <- fault.Try(func() {
		l.call("Init_thread", 0, 0, uintptr(l.threadMultiple), uintptr(unsafe.Pointer(new(int32))))
		// An error that belongs to no communicator, such as a closed connection, goes to one of these.
		l.call("Comm_set_errhandler", l.world, l.errorsReturn)
		l.call("Comm_set_errhandler", l.self, l.errorsReturn)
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
