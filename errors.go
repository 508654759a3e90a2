package meshcast

import (
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/spelling"
)

func init() { fault.Spell = spelling.ForGo }

// Error is what a failed call panics with. Its text names the function and the argument as Go does.
// Its fields Op and Message have the names that every language shares, such as "matmul".
//
// Fields:
//
//	Kind Kind
//	Op string
//	Message string
//	Cause error
//
// Methods:
//
//	Error() string
//	Is(target error) bool
//	Unwrap() error
type Error = fault.Error

// ErrorKind classifies an Error. Test for one with errors.Is.
//
// Methods:
//
//	Error() string
type ErrorKind = fault.Kind

// The kinds of Error.
const (
	// ErrType is an argument of the wrong type or dtype.
	ErrType = fault.Type
	// ErrValue is a wrong shape, placement or other value.
	ErrValue = fault.Value
	// ErrIndex is an index or an axis out of range.
	ErrIndex = fault.Index
	// ErrOverflow is an integer that does not fit a tensor's dtype.
	ErrOverflow = fault.Overflow
	// ErrDevice is a device that does not work here, tensors on two devices, or a read of a meta tensor.
	ErrDevice = fault.Device
	// ErrMemory is an allocation that cannot be met.
	ErrMemory = fault.Memory
	// ErrMesh is arguments on different meshes.
	ErrMesh = fault.Mesh
	// ErrConversion is an implicit conversion under PolicyError.
	ErrConversion = fault.Conversion
	// ErrAutograd is a gradient that cannot be computed.
	ErrAutograd = fault.Autograd
	// ErrInterrupted is work that a scope's context stopped. The Error wraps the context's.
	ErrInterrupted = fault.Interrupted
	// ErrReleased is the use of a tensor after its scope closed.
	ErrReleased = fault.Handle
	// ErrCheckpoint is a file that is missing or damaged, or does not fit what it is loaded into.
	ErrCheckpoint = fault.Checkpoint
	// ErrOS is a read or a write that the operating system refused.
	ErrOS = fault.OS
	// ErrDistributed is processes that disagree, stall, leave or cannot start.
	ErrDistributed = fault.Distributed
)

// Try runs fn and returns the *Error that it panics with, or nil. Other panics pass through.
func Try(fn func()) error { return fault.Try(fn) }
