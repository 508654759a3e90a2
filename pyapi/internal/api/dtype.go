package api

import (
	"github.com/meshcast/meshcast/ops"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// ResultType returns the name of the dtype that the arguments promote to.
func ResultType(args string) (name string, err error) {
	defer guard(&err)
	return ops.ResultType(decodeArgs(args)).String(), nil
}

// BroadcastShapes returns the shape that the arguments broadcast to.
func BroadcastShapes(args string) (shape string, err error) {
	defer guard(&err)
	return encode(ops.BroadcastShapes(decodeArgs(args))), nil
}

// CanCast reports whether one dtype promotes to another of its kind.
func CanCast(source, target int64) (ok bool, err error) {
	defer guard(&err)
	return handles.DType(source).CanCast(handles.DType(target)), nil
}

// DTypeLimits returns a dtype's bits, least and greatest value as text, epsilon and smallest normal number.
func DTypeLimits(dtype int64) (limits string, err error) {
	defer guard(&err)
	l := handles.DType(dtype).Limits()
	return encode([]any{l.Bits, l.Min.String(), l.Max.String(), l.Epsilon, l.SmallestNormal}), nil
}
