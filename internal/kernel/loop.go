// Package kernel holds the inner loops. They know nothing of shapes, threads or ranks.
package kernel

import (
	"unsafe"

	"golang.org/x/exp/constraints"
)

// Number is an element type that Go can compute in.
type Number interface {
	constraints.Integer | constraints.Float
}

// Loop computes n contiguous results from up to three contiguous inputs. The
// output may be one of the inputs.
type Loop func(n int, out, a, b, c unsafe.Pointer)

// Slice views n elements at p.
func Slice[T any](p unsafe.Pointer, n int) []T { return unsafe.Slice((*T)(p), n) }

// Unary makes a Loop from a function over slices.
func Unary[T, R any](f func(out []R, a []T)) Loop {
	return func(n int, out, a, _, _ unsafe.Pointer) { f(Slice[R](out, n), Slice[T](a, n)) }
}

// Binary makes a Loop from a function over slices.
func Binary[T, R any](f func(out []R, a, b []T)) Loop {
	return func(n int, out, a, b, _ unsafe.Pointer) { f(Slice[R](out, n), Slice[T](a, n), Slice[T](b, n)) }
}

// Ternary makes a Loop from a function over slices. Its first input may have its own type.
func Ternary[C, T any](f func(out []T, a []C, b, c []T)) Loop {
	return func(n int, out, a, b, c unsafe.Pointer) {
		f(Slice[T](out, n), Slice[C](a, n), Slice[T](b, n), Slice[T](c, n))
	}
}

// Each makes a Loop from a function of one element.
func Each[T, R any](f func(T) R) Loop { return Unary(each(f)) }

func each[T, R any](f func(T) R) func(out []R, a []T) {
	return func(out []R, a []T) {
		for i, x := range a {
			out[i] = f(x)
		}
	}
}

// EachPair makes a Loop from a function of two elements.
func EachPair[T, R any](f func(T, T) R) Loop {
	return Binary(func(out []R, a, b []T) {
		for i, x := range a {
			out[i] = f(x, b[i])
		}
	})
}
