package bridge

import (
	"encoding/binary"
	"fmt"
	"reflect"
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

// Arg is one packed argument. The zero Arg is None.
type Arg struct {
	// Scalar is set for bools and numbers, which then need no allocation.
	Scalar tensor.Scalar
	// Object is anything else: a Tensor, string, tensor.DType, *dist.Mesh,
	// dist.Placement, List, Dict, Slice, Ellipsis, Default, Payload or Foreign.
	Object any
}

type (
	// Tensor is the caller's handle on a value.
	Tensor interface{ Spec() *dist.Spec }
	// List is a list or tuple of arguments.
	List []Arg
	// Dict holds keys and values, alternating.
	Dict []Arg
	// Slice is start:stop:step, each an integer or None.
	Slice [3]Arg
	// Ellipsis stands for the axes that an index leaves out.
	Ellipsis struct{}
	// Default asks for the parameter's default.
	Default struct{}
	// Foreign describes a value that no parameter accepts, for the error message.
	Foreign string
	// Payload is handed to an op's kernel and gradient unread. A recorded gradient retains it.
	Payload interface {
		Retain()
		Release()
	}
)

// MaxNesting bounds how deep lists may nest in one argument.
const MaxNesting = 4

// Pack turns a Go value into an Arg.
func Pack(value any) Arg { return pack(value, MaxNesting) }

// PackAll packs each value.
func PackAll(values []any) []Arg {
	args := make([]Arg, len(values))
	for i, value := range values {
		args[i] = Pack(value)
	}
	return args
}

func pack(value any, depth int) Arg {
	switch v := value.(type) {
	case nil:
		return Arg{}
	case Arg:
		return v
	case tensor.Scalar:
		return Arg{Scalar: v}
	case string, tensor.DType, dist.Placement, List, Dict, Slice, Ellipsis, Default, Foreign:
		return Arg{Object: v}
	case Tensor, *dist.Mesh, Payload:
		if r := reflect.ValueOf(v); r.Kind() == reflect.Pointer && r.IsNil() {
			return Arg{}
		}
		return Arg{Object: v}
	}
	switch r := reflect.ValueOf(value); {
	case r.Kind() == reflect.Bool:
		return Arg{Scalar: tensor.BoolScalar(r.Bool())}
	case r.CanInt():
		return Arg{Scalar: tensor.IntScalar(r.Int())}
	case r.CanUint():
		return Arg{Scalar: tensor.UintScalar(r.Uint())}
	case r.CanFloat():
		return Arg{Scalar: tensor.FloatScalar(r.Float())}
	case r.Kind() == reflect.Slice && depth > 0:
		items := make(List, r.Len())
		for i := range items {
			items[i] = pack(r.Index(i).Interface(), depth-1)
		}
		return Arg{Object: items}
	default:
		return Arg{Object: Foreign(r.Type().String())}
	}
}

// IsNone reports whether the argument is None.
func (a Arg) IsNone() bool { return a.Object == nil && !a.IsScalar() }

// IsScalar reports whether the argument is a bool or a number.
func (a Arg) IsScalar() bool { return a.Scalar.DType() != 0 }

// IsInt reports whether the argument is an integer that fits in an int64.
func (a Arg) IsInt() bool { return a.Scalar.DType() == tensor.Int64 }

// Ints returns an integer or a list of them as a slice.
func (a Arg) Ints() []int {
	if a.IsInt() {
		return []int{a.Scalar.Int()}
	}
	items := a.Object.(List)
	ints := make([]int, len(items))
	for i, item := range items {
		ints[i] = item.Scalar.Int()
	}
	return ints
}

// String describes the argument for an error message.
func (a Arg) String() string {
	switch object := a.Object.(type) {
	case nil:
		if a.IsNone() {
			return "None"
		}
		if text := a.Scalar.String(); a.Scalar.DType() != tensor.Float64 || strings.ContainsAny(text, ".eIN") {
			return text
		}
		return a.Scalar.String() + ".0"
	case Tensor:
		return "a tensor"
	case string:
		return strconv.Quote(fmt.Sprintf("%.40s", object))
	case *dist.Mesh:
		return "mesh " + object.String()
	case List:
		const shown = 8
		parts := make([]string, 0, shown+1)
		for _, item := range object[:min(len(object), shown)] {
			parts = append(parts, item.String())
		}
		if len(object) > shown {
			parts = append(parts, "...")
		}
		return "[" + strings.Join(parts, ", ") + "]"
	case Payload:
		return "a Generator or a callback"
	case Dict:
		return "a dict"
	case Slice:
		return "a slice"
	case Ellipsis:
		return "..."
	default:
		return fmt.Sprint(object)
	}
}

// AppendKey adds bytes that differ for any two arguments that could plan differently.
func (a Arg) AppendKey(key []byte) []byte {
	text := func(tag byte, s string) []byte {
		return append(binary.AppendUvarint(append(key, tag), uint64(len(s))), s...)
	}
	items := func(tag byte, all []Arg) []byte {
		key = binary.AppendUvarint(append(key, tag), uint64(len(all)))
		for _, item := range all {
			key = item.AppendKey(key)
		}
		return key
	}
	switch object := a.Object.(type) {
	case nil:
		return binary.AppendUvarint(append(key, byte(a.Scalar.DType())), a.Scalar.Bits())
	case List:
		return items('l', object)
	case Dict:
		return items('d', object)
	case Slice:
		return items(':', object[:])
	case tensor.DType:
		return append(key, 'y', byte(object))
	case string:
		return text('s', object)
	case *dist.Mesh:
		return text('m', object.Key())
	case dist.Placement:
		return text('p', object.String())
	case Tensor:
		return append(key, 't')
	case Ellipsis:
		return append(key, '.')
	default:
		return append(key, '?')
	}
}
