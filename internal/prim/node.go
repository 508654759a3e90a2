// Package prim holds the primitives in which a rank's work is stated for devices other than the CPU.
//
// A Node is one primitive with its operands: data, with no closures. The functions that make nodes trust
// their arguments, as kernels do, and broadcast as NumPy does. A Program is a graph of them in running order.
package prim

import (
	"hash/crc32"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
)

// DType has the values of tensor.DType, which lies above this package.
type DType uint8

// The element types.
const (
	Bool DType = iota + 1
	Int8
	Int16
	Int32
	Int64
	Uint8
	Uint16
	Uint32
	Uint64
	Float16
	BFloat16
	Float32
	Float64
	DTypeCount
)

// Size returns the bytes in one element.
func (t DType) Size() int { return [...]int{0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8}[t] }

// IsFloat reports whether t is a floating-point type.
func (t DType) IsFloat() bool { return t >= Float16 }

// IsSigned reports whether t is a signed integer type.
func (t DType) IsSigned() bool { return t >= Int8 && t <= Int64 }

// Type is the dtype and the shape of an array.
type Type struct {
	DType DType
	Shape []int
}

// Size returns the number of elements.
func (t Type) Size() int {
	size := 1
	for _, n := range t.Shape {
		size *= n
	}
	return size
}

// Bytes returns the size of the elements.
func (t Type) Bytes() int { return t.Size() * t.DType.Size() }

// Op names a primitive.
type Op uint8

// The primitives. Those from Negate to Atan2 work element by element.
const (
	// Input is an array that a device holds, and Host a few bytes that travel with the call.
	Input Op = iota
	Host
	Constant
	Iota
	Negate
	Abs
	Sign
	Not
	Floor
	Ceil
	Round
	Sqrt
	Exp
	Expm1
	Log
	Log1p
	Sin
	Cos
	Tan
	Tanh
	Erf
	Erfc
	Add
	Subtract
	Multiply
	Divide
	Remainder
	Power
	Maximum
	Minimum
	And
	Or
	Xor
	ShiftLeft
	ShiftRight
	Atan2
	Equal
	NotEqual
	Less
	LessEqual
	Select
	Convert
	Bitcast
	Reshape
	Transpose
	Broadcast
	Slice
	Reverse
	Concat
	Update
	Reduce
	Product
	Convolution
	Flash
	ArgSort
	Take
	Put
	AddAt
	// Checked is its first operand, which is spoiled if the check that is its second one fails.
	Checked
	// Placed is its operand, computed on the units that are its Homes.
	Placed
	// Call stands for the outputs of a Body, and Result is one of them.
	Call
	Result
	// The collectives have an operand for each member, and come last.
	AllReduce
	AllGather
	ReduceScatter
	AllToAll
	OpCount
)

// Node is an array, and how it is computed.
type Node struct {
	Op Op
	Type
	Operands []*Node
	// Attributes are the primitive's own; the function that makes it says what they are.
	Attributes []int
	// Data has the elements of a Host node.
	Data []byte
	// Digest is equal for nodes that compute the same from the same inputs, in any process.
	Digest uint64
	// Serial grows with each node that is made, so it orders work as the user's program did.
	Serial uint64
	// Homes has the units that compute it. With none, it is computed wherever it is needed.
	Homes Units
	body  *Body
}

var serials atomic.Uint64

// LastSerial returns that of the newest node.
func LastSerial() uint64 { return serials.Load() }

func mix(digest, word uint64) uint64 {
	digest = (digest ^ word) * 0x9e3779b97f4a7c15
	return digest ^ digest>>29
}

func newNode(op Op, t Type, attributes []int, operands ...*Node) *Node {
	requireRoom(op, t, operands)
	digest := mix(uint64(op)+1, uint64(t.DType))
	for _, list := range [...][]int{t.Shape, attributes} {
		for _, n := range list {
			digest = mix(digest, uint64(n))
		}
	}
	for _, operand := range operands {
		digest = mix(digest, operand.Digest)
	}
	return &Node{Op: op, Type: t, Operands: operands, Attributes: attributes, Digest: digest, Serial: serials.Add(1)}
}

var castagnoli = sync.OnceValue(func() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) })

// NewInput stands for a device's copy of the data, or with nil, for contents that are like no others.
func NewInput(t Type, data []byte) *Node {
	n := newNode(Input, t, nil)
	n.Digest = mix(n.Digest, uint64(crc32.Checksum(data, castagnoli())))
	if data == nil {
		n.Digest = rand.Uint64()
	}
	return n
}

// NewHost returns a small array that is an operand of its program, so that new values need no new compilation.
func NewHost(t Type, data []byte) *Node {
	n := NewInput(t, data)
	n.Op, n.Data = Host, slices.Clone(data)
	return n
}

// Computed makes n an Input, once a device holds its result.
func (n *Node) Computed() { n.Op, n.Operands, n.Attributes, n.body = Input, nil, nil, nil }

// Bits returns a 0-d constant with the given bits, which are its only attribute.
func Bits(dtype DType, bits uint64) *Node {
	if size := dtype.Size(); size < 8 {
		bits &= 1<<(8*size) - 1
	}
	return newNode(Constant, Type{DType: dtype}, []int{int(bits)})
}

// Number returns a 0-d constant for a bool, an int, an int64, a uint64 or a float64.
func Number(dtype DType, value any) *Node {
	var exact uint64
	var near float64
	switch v := value.(type) {
	case bool:
		if v {
			exact, near = 1, 1
		}
	case int:
		exact, near = uint64(v), float64(v)
	case int64:
		exact, near = uint64(v), float64(v)
	case uint64:
		exact, near = v, float64(v)
	default:
		exact, near = uint64(int64(v.(float64))), v.(float64)
	}
	switch {
	case dtype == Float64:
		return Bits(dtype, math.Float64bits(near))
	case dtype.IsFloat():
		return Bits(Float32, uint64(math.Float32bits(float32(near)))).As(dtype)
	default:
		return Bits(dtype, exact)
	}
}

// Full returns an array in which every element is the same Number.
func Full(dtype DType, shape []int, value any) *Node { return Number(dtype, value).BroadcastTo(shape) }

// Positions returns each element's int64 index along an axis, which is its only attribute.
func Positions(shape []int, axis int) *Node { return newNode(Iota, Type{Int64, shape}, []int{axis}) }

// IsFill reports whether n only repeats one constant.
func (n *Node) IsFill() bool {
	for n.Op == Broadcast || n.Op == Reshape || n.Op == Convert {
		n = n.Operands[0]
	}
	return n.Op == Constant
}
