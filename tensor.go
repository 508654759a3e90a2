package meshcast

import (
	"errors"
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/printing"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/ops"
	"github.com/meshcast/meshcast/tensor"
)

// Tensor is a dense or distributed array.
type Tensor autograd.Tensor

// DType is the type of a tensor's elements.
//
// Methods:
//
//	CanCast(to DType) bool
//	Compute() DType
//	IsFloat() bool
//	IsHalf() bool
//	IsInteger() bool
//	IsUnsigned() bool
//	Limits() Limits
//	Size() int
//	String() string
//	Valid() bool
type DType = tensor.DType

// The element types.
const (
	Bool     = tensor.Bool
	Int8     = tensor.Int8
	Int16    = tensor.Int16
	Int32    = tensor.Int32
	Int64    = tensor.Int64
	Uint8    = tensor.Uint8
	Uint16   = tensor.Uint16
	Uint32   = tensor.Uint32
	Uint64   = tensor.Uint64
	Float16  = tensor.Float16
	BFloat16 = tensor.BFloat16
	Float32  = tensor.Float32
	Float64  = tensor.Float64
)

// Element is a Go type that tensors can be made from and read as.
type Element = tensor.Element

// inner returns the handle behind t, which must not be nil.
func (t *Tensor) inner() *autograd.Tensor {
	if t == nil {
		fault.Raise(fault.Type, "the tensor is nil")
	}
	return (*autograd.Tensor)(t)
}

// toInner keeps nil, both as the slice and in it.
func toInner(tensors []*Tensor) (inner []*autograd.Tensor) {
	for _, t := range tensors {
		inner = append(inner, (*autograd.Tensor)(t))
	}
	return inner
}

func fromInner(inner []*autograd.Tensor) (tensors []*Tensor) {
	for _, t := range inner {
		tensors = append(tensors, (*Tensor)(t))
	}
	return tensors
}

// FromSlice copies row-major data into a new dense tensor. Without a shape, it is a vector.
func FromSlice[T Element](data []T, shape ...int) *Tensor {
	if shape == nil {
		shape = []int{len(data)}
	}
	return fromSlice(data, slices.Clone(shape))
}

// Scalar returns a 0-d tensor.
func Scalar[T Element](value T) *Tensor { return fromSlice([]T{value}, tensor.Shape{}) }

func fromSlice[T Element](data []T, shape tensor.Shape) *Tensor {
	defer fault.Name("FromSlice")
	shape.Check("shape")
	if shape.Size() != len(data) {
		fault.Raise(fault.Value, "data must have the %d elements of shape %v, got %d", shape.Size(), shape, len(data))
	}
	var s tensor.Stream
	defer s.Close()
	t := autograd.Default.Constant(tensor.FromSlice(&s, data, shape))
	if device := autograd.Default.Device; device != CPU {
		defer t.Release()
		return (*Tensor)(tape.MoveTo(autograd.Default, t, device))
	}
	return (*Tensor)(t)
}

// Values returns a row-major copy of t's global value, converted to T.
func Values[T Element](t *Tensor) []T {
	global := t.inner().Scope().Read("Values", t.inner())
	defer global.Release()
	return tensor.ToSlice[T](global)
}

// Item returns the only element of t.
func (t *Tensor) Item() float64 { return t.inner().Scope().Item("Item", t.inner()).Float() }

// Shape returns the global length of each axis.
func (t *Tensor) Shape() []int { return append([]int{}, t.inner().Spec().Shape...) }

// NDim returns the number of axes.
func (t *Tensor) NDim() int { return t.inner().Spec().NDim() }

// Size returns the global number of elements.
func (t *Tensor) Size() int { return t.inner().Spec().Shape.Size() }

// DType returns the type of the elements.
func (t *Tensor) DType() DType { return t.inner().Spec().DType }

// String describes t's dtype, shape and layout. [Tensor.Format], which %v uses, shows the values too.
func (t *Tensor) String() string { return "Tensor(" + t.inner().Spec().String() + ")" }

// Format prints t's values, and then what [Tensor.String] says. A verb for numbers, such as %.2f, applies to each
// element, and %s prints no values. Of over 1000 elements it shows those at the ends of each axis. It never
// communicates, so it leaves out the values of a pending sum, and of a tensor with shards in other processes.
func (t *Tensor) Format(state fmt.State, verb rune) {
	var text string
	err := Try(func() {
		text = t.String()
		if verb == 's' || verb == 'q' {
			text = fmt.Sprintf(fmt.FormatString(state, verb), text)
		} else if values := printing.Values(t.inner(), fmt.FormatString(state, verb)); values != "" {
			text = fmt.Sprintf("Tensor(%s, %v)", values, t.inner().Spec())
		}
	})
	switch {
	case t == nil:
		text = "<nil>"
	case errors.Is(err, ErrReleased):
		text = "Tensor(released)"
	case err != nil:
		text = fmt.Sprintf("%s (%v)", text, err)
	}
	_, _ = fmt.Fprint(state, text)
}

// Limits is the range and the precision of a dtype, as DType.Limits returns them.
//
// Fields:
//
//	Bits int
//	Min, Max Scalar
//	Epsilon, SmallestNormal float64
type Limits = tensor.Limits

// ResultType returns the dtype that the arguments promote to. Each is a *Tensor, a DType, a bool or a number.
func ResultType(arguments ...any) DType {
	args := make([]bridge.Arg, len(arguments))
	for i, argument := range arguments {
		args[i] = pack(argument)
	}
	return ops.ResultType(args)
}

// BroadcastShapes returns the shape that all the given ones broadcast to.
func BroadcastShapes(shapes ...[]int) []int {
	return ops.BroadcastShapes(bridge.Pack(shapes).Object.(bridge.List))
}

// Generator is a source of random tensors. Their values depend on its seed and
// on the draws before them, never on layouts or threads.
type Generator random.Generator

// NewGenerator returns a generator for WithGenerator.
func NewGenerator(seed uint64) *Generator { return (*Generator)(random.New(seed)) }

func (g *Generator) inner() *random.Generator { return (*random.Generator)(g) }

// ManualSeed restarts the generator that ops use when they are given none.
func ManualSeed(seed uint64) { random.Default.Seek(random.Draw{Seed: seed}) }
