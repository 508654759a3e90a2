package autograd

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/tensor"
)

// Op is the one record of an op. Its Python and Go functions, its entry in the
// reference and its checks all come from here.
type Op struct {
	Name string
	// Called, if set, stands for Name in Python, errors and traces. It is for a name that another op has too.
	Called string
	// Doc is one or more sentences that begin with a verb, such as "Returns".
	Doc    string
	Params []bridge.Param
	// Results is the length of the result tuple: 0 for one tensor, or ListResult.
	Results int
	// Define validates one kind of call and states its results, sharding rule,
	// kernel and gradient. It is cached by the operands' metadata and the attributes.
	Define func(d *Def)
	// Effects, if set, returns what a call does besides computing its results, given its arguments by name.
	Effects func(argument func(name string) bridge.Arg) Effects
	// View marks an op that only describes its first operand's memory anew.
	View bool
	// Copies, if set, picks out the calls of a View whose result is no view after all.
	Copies func(args []bridge.Arg) bool
	// Creates marks an op that makes a new leaf, whose Python function takes requires_grad and device.
	Creates bool
	// Gathers says when the op has to gather its input, if it ever does.
	Gathers string
	// Samples are argument lists for the checks, with a Sample for each tensor.
	Samples [][]any

	// Python lists where the function appears: "mc", "F", "linalg", "dist", or "Tensor" for a method.
	Python []string
	// Fields names the results, which Python then gets as a named tuple.
	Fields []string
	// TakesDim has Python accept PyTorch's dim and keepdim for axis and keepdims.
	TakesDim bool
	// Handwritten has the parameters of a function in mc or F that is written by hand, in place of the generated one.
	Handwritten string
	// Go is the name of the Go method or function. An op with none stays out of the Go API.
	Go string

	id           atomic.Uint64
	hidesLayouts bool
}

// ListResult is the Results of an op that returns any number of tensors.
const ListResult = -1

// Sample stands for a tensor of random values in an op's Samples.
type Sample struct {
	Shape tensor.Shape
	// DType is float64 if it is not set.
	DType tensor.DType
	// Values lie in [Low, High), or in [-2, 2) if both are zero.
	Low, High float64
}

var opCount atomic.Uint64

func (op *Op) identity() uint64 {
	if op.id.Load() == 0 {
		op.id.CompareAndSwap(0, opCount.Add(1))
	}
	return op.id.Load()
}

// Signature returns the op's name and parameters.
func (op *Op) Signature() bridge.Signature { return bridge.Signature{Name: op.Name, Params: op.Params} }

// builtins is written only while packages initialise.
var builtins = map[string]*Op{}

// awaited has the records that were referred to before they were registered.
var awaited = map[string]*Op{}

// builtin returns the record of a built-in op, which stays empty until it is registered. It is for package variables.
func builtin(name string) *Op {
	if builtins[name] == nil && awaited[name] == nil {
		awaited[name] = &Op{Name: name}
	}
	return cmp.Or(builtins[name], awaited[name])
}

// The ops that this package calls. It lies below internal/op.
var (
	addOp          = builtin("add")
	subtractOp     = builtin("subtract")
	multiplyOp     = builtin("multiply")
	divideOp       = builtin("divide")
	asTypeOp       = builtin("astype")
	reshardOp      = builtin("reshard")
	unshardOp      = builtin("unshard_dtensor")
	shardOp        = builtin("shard_tensor")
	broadcastOp    = builtin("broadcast_to")
	sumToOp        = builtin("sum_to")
	castGradientOp = builtin("cast_gradient")
	addGradientsOp = builtin("add_gradients")
)

// Register adds a built-in op, and returns its record. Call it only during initialisation.
func Register(op *Op) *Op {
	if builtins[op.Name] != nil {
		panic("autograd: op " + op.Name + " is registered twice")
	}
	if place := awaited[op.Name]; place != nil {
		// Copying a record is safe only now, before any call has given it an id.
		reflect.ValueOf(place).Elem().Set(reflect.ValueOf(op).Elem())
		op = place
	}
	builtins[op.Name] = op
	return op
}

// Ops returns the built-in ops, sorted by name.
func Ops() []*Op {
	return slices.SortedFunc(maps.Values(builtins), func(a, b *Op) int { return strings.Compare(a.Name, b.Name) })
}
