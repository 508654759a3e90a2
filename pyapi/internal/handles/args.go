package handles

import (
	"math"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/random"
	_ "github.com/meshcast/meshcast/ops" // Registers the built-in ops.
	"github.com/meshcast/meshcast/tensor"
)

// Kind is mc_kind in meshcast.h.
type Kind int32

// The kinds of packed value.
const (
	KindNone Kind = iota
	KindBool
	KindInt
	KindUint
	KindFloat
	KindString
	KindDType
	KindHandle
	KindReplicate
	KindShard
	KindPartial
	KindList
	KindDict
	KindSlice
	KindEllipsis
	KindDefault
	KindForeign
)

// Packed has the layout of mc_value in meshcast.h.
type Packed struct {
	Kind  Kind
	Count int32
	Word  uint64
}

func (p *Packed) pointer() unsafe.Pointer {
	address := *(*unsafe.Pointer)(unsafe.Pointer(&p.Word))
	if p.Count < 0 || (p.Count > 0 && address == nil) {
		fault.Raise(fault.Value, "a packed string or list has count %d and pointer %p", p.Count, address)
	}
	return address
}

// Unpack appends the arguments that count C values describe.
func Unpack(args []bridge.Arg, values unsafe.Pointer, count int) []bridge.Arg {
	return unpack(args, values, count, bridge.MaxNesting)
}

func unpack(args []bridge.Arg, values unsafe.Pointer, count, depth int) []bridge.Arg {
	packed := unsafe.Slice((*Packed)(values), count)
	for i := range packed {
		switch p := &packed[i]; p.Kind {
		case KindHandle:
			args = append(args, handleArg(ID(p.Word)))
		case KindString, KindForeign:
			args = append(args, TextArg(p.Kind, string(unsafe.Slice((*byte)(p.pointer()), p.Count))))
		case KindList, KindDict, KindSlice:
			if depth == 0 {
				args = append(args, TextArg(KindForeign, "a list that nests too deeply"))
			} else {
				args = append(args, GroupArg(p.Kind, unpack(nil, p.pointer(), int(p.Count), depth-1)))
			}
		default:
			args = append(args, WordArg(p.Kind, p.Word))
		}
	}
	return args
}

// PackPlacement returns a placement as C sees it.
func PackPlacement(p dist.Placement) Packed {
	switch {
	case p.IsShard():
		return Packed{Kind: KindShard, Word: uint64(p.Axis())}
	case p.IsPartial():
		return Packed{Kind: KindPartial}
	default:
		return Packed{Kind: KindReplicate}
	}
}

// TextArg returns a string, or the description of a foreign value.
func TextArg(kind Kind, text string) bridge.Arg {
	if kind == KindForeign {
		return bridge.Arg{Object: bridge.Foreign(text)}
	}
	return bridge.Arg{Object: text}
}

// GroupArg returns a list, a dict or a slice.
func GroupArg(kind Kind, items []bridge.Arg) bridge.Arg {
	switch {
	case kind == KindList:
		return bridge.Arg{Object: bridge.List(items)}
	case kind == KindDict && len(items)%2 == 0:
		return bridge.Arg{Object: bridge.Dict(items)}
	case kind == KindSlice && len(items) == len(bridge.Slice{}):
		return bridge.Arg{Object: bridge.Slice(items)}
	default:
		return TextArg(KindForeign, "a dict or a slice with the wrong number of items")
	}
}

// WordArg returns an argument of any kind that fits in 64 bits.
func WordArg(kind Kind, word uint64) bridge.Arg {
	switch kind {
	case KindNone:
		return bridge.Arg{}
	case KindHandle:
		return handleArg(ID(word))
	case KindBool:
		return bridge.Arg{Scalar: tensor.BoolScalar(word != 0)}
	case KindInt:
		return bridge.Arg{Scalar: tensor.IntScalar(int64(word))}
	case KindUint:
		return bridge.Arg{Scalar: tensor.UintScalar(word)}
	case KindFloat:
		return bridge.Arg{Scalar: tensor.FloatScalar(math.Float64frombits(word))}
	case KindDType:
		return bridge.Arg{Object: tensor.DType(min(word, math.MaxUint8))}
	case KindReplicate:
		return bridge.Arg{Object: dist.Replicate()}
	case KindShard:
		return bridge.Arg{Object: dist.Shard(int(word))}
	case KindPartial:
		return bridge.Arg{Object: dist.Partial()}
	case KindEllipsis:
		return bridge.Arg{Object: bridge.Ellipsis{}}
	case KindDefault:
		return bridge.Arg{Object: bridge.Default{}}
	default:
		return TextArg(KindForeign, "a value of unknown kind")
	}
}

func handleArg(id ID) bridge.Arg {
	switch object := find(id); object.(type) {
	case *autograd.Tensor, *dist.Mesh, *random.Generator:
		return bridge.Arg{Object: object}
	default:
		return TextArg(KindForeign, "a handle that no op takes")
	}
}

// Op returns the built-in op with the given name.
func Op(name string) *autograd.Op {
	op := autograd.Lookup(name)
	if op == nil {
		fault.Raise(fault.Value, "no op is named %q", name)
	}
	return op
}

// DType checks a dtype that arrived as a number.
func DType(code int64) tensor.DType {
	if code < 0 || code > math.MaxUint8 || !tensor.DType(code).Valid() {
		fault.Raise(fault.Type, "dtype must be one of the mc_dtype values, got %d", code)
	}
	return tensor.DType(code)
}
