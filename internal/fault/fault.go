// Package fault defines the one error type that every layer raises.
//
// Tensor code panics with an *Error, and each public boundary turns that back
// into an error with Catch.
package fault

import (
	"errors"
	"fmt"
	"runtime/debug"
)

// Kind classifies an Error. Its values are the C ABI's status codes.
type Kind int32

// The kinds of error.
const (
	Type Kind = iota + 1
	Value
	Index
	Memory
	OS
	Mesh
	Conversion
	Distributed
	Checkpoint
	Autograd
	Interrupted
	Callback
	Handle
	Internal
	Overflow
	Device
)

var kindNames = [...]string{
	Type: "type", Value: "value", Index: "index", Memory: "memory", OS: "os", Mesh: "mesh",
	Conversion: "conversion", Distributed: "distributed", Checkpoint: "checkpoint",
	Autograd: "autograd", Interrupted: "interrupted", Callback: "callback", Handle: "handle",
	Internal: "internal", Overflow: "overflow", Device: "device",
}

// Error makes a Kind usable as the target of errors.Is.
func (k Kind) Error() string {
	if k < Type || int(k) >= len(kindNames) {
		return "unknown error"
	}
	return kindNames[k] + " error"
}

// Error is a failure with its kind and the op that it came from.
type Error struct {
	Kind    Kind
	Op      string
	Message string
	Cause   error
}

// Error returns the op and the message, with the names that the program's language has for them.
func (e *Error) Error() string { return Spell(e.Kind, e.Op, e.Message) }

// Spell puts a message after the op that it is about, if any. Both come with Python's names,
// which C shares. The Go API, which is no part of their libraries, replaces Spell as it is initialised.
var Spell = func(_ Kind, op, message string) string {
	if op == "" {
		return message
	}
	return op + ": " + message
}

// Is reports whether target is the error's Kind.
func (e *Error) Is(target error) bool { return target == error(e.Kind) }

// Unwrap returns the error that caused this one, if any.
func (e *Error) Unwrap() error { return e.Cause }

// New returns an Error that names no op yet.
func New(kind Kind, format string, args ...any) *Error {
	return &Error{Kind: kind, Message: fmt.Sprintf(format, args...)}
}

// Raise panics with a new Error. The op that is running adds its name.
func Raise(kind Kind, format string, args ...any) {
	panic(New(kind, format, args...))
}

// Name is deferred by an entry point, so that errors raised below it carry its name.
func Name(op string) {
	if r := recover(); r != nil {
		panic(Named(r, op))
	}
}

// Named adds op to a recovered value, if that is an Error without one.
func Named(recovered any, op string) any {
	if e, ok := recovered.(*Error); ok && e.Op == "" {
		e.Op = op
	}
	return recovered
}

// From turns a recovered value into an Error. Foreign panics become Internal errors.
func From(recovered any) *Error {
	var e *Error
	err, isError := recovered.(error)
	if isError && errors.As(err, &e) {
		return e
	}
	return &Error{
		Kind: Internal, Message: fmt.Sprintf("unexpected panic: %v\n%s", recovered, debug.Stack()), Cause: err,
	}
}

// Catch is deferred by a boundary that no panic may cross.
func Catch(err *error) {
	if r := recover(); r != nil {
		*err = From(r)
	}
}

// Try runs fn and returns the Error that it raises. Other panics pass through.
func Try(fn func()) (err error) {
	defer func() {
		if r := recover(); r != nil {
			e, ok := r.(*Error)
			if !ok {
				panic(r)
			}
			err = e
		}
	}()
	fn()
	return nil
}
