// Package api is the one description of the handle-level API. From each exported function, make generate writes a
// function of meshcast.h, one of package flat, which gopy binds, and a typed one of Python's meshcast._go.
//
// A function raises its errors, and has at most one result, which is named. Its types are these:
//
//	bool, int, int32, uint64, float64, string
//	DType, Path, Value     an mc_dtype and, only as arguments, a file's name and an mc_value
//	Tensor, Mesh, ...      handles: every other alias in types.go. A result passes its hold on the object to the caller
//	enumerations           a type of int32, whose constants count up from 0 and start with its first word
//	records                an exported struct of these types, or a pointer to one, which may be nil
//	[]T, OptionalList[T]   a list of any of those
//
// The comments here become the header's and Python's. A file's first comment heads its part of the header.
// What C has been given never changes, so a released record gains no field: add a function beside it.
// Where meshcast.h declares a function by hand, C gets that form, which package capi makes from the function here.
package api
