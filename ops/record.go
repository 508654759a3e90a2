package ops

import (
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/tensor"
)

// Short names for what every record uses.
type (
	record  = autograd.Op
	def     = autograd.Def
	call    = autograd.Call
	handle  = autograd.Tensor
	local   = dist.Local
	params  = []bridge.Param
	samples = [][]any
)

var (
	tape     = autograd.Internal(friend.Key{})
	onMesh   = tape.OnMesh
	hasParam = tape.HasParam
	tensors  = tensor.Internal(friend.Key{})
	sequence = autograd.Sequence
	usesIn   = autograd.UsesIn
	usesOut  = autograd.UsesOut
)

// register adds a built-in op. Its Define sees no layouts: it passes a function from a layout_ file to onMesh.
func register(r *record) *record {
	tape.HideLayouts(r)
	return autograd.Register(r)
}

// step returns the record of a kernel that only other ops run. The caller sets its Define.
func step(name string, operands ...bridge.Param) *record {
	r := &record{Name: name, Params: operands}
	tape.HideLayouts(r)
	return r
}

// Where a Python function appears.
var (
	inMain        = []string{"mc"}
	inFunctional  = []string{"F"}
	asMethod      = []string{"Tensor"}
	mainAndMethod = []string{"mc", "Tensor"}
)

func param(name string, kind bridge.Kind) bridge.Param { return bridge.Param{Name: name, Kind: kind} }

func tensorParam(name string) bridge.Param { return param(name, bridge.KindTensor) }

var (
	xParam        = tensorParam("x")
	shapeParam    = param("shape", bridge.KindInts)
	dtypeParam    = param("dtype", bridge.KindDType).Or(nil).Keyword()
	axesParam     = param("axis", bridge.KindInts).Or(nil)
	lastAxisParam = param("axis", bridge.KindInt).Or(-1)
	keepdimsParam = param("keepdims", bridge.KindBool).Or(false).Keyword()
)

// goName turns snake_case into CamelCase.
func goName(name string) string {
	var camel strings.Builder
	for word := range strings.SplitSeq(name, "_") {
		camel.WriteString(strings.ToUpper(word[:1]) + word[1:])
	}
	return camel.String()
}

// reals stands for a float tensor in an op's samples.
func reals(shape ...int) autograd.Sample { return autograd.Sample{Shape: shape} }

// within stands for a float tensor with values in [low, high).
func within(low, high float64, shape ...int) autograd.Sample {
	return autograd.Sample{Shape: shape, Low: low, High: high}
}

// indices stands for an int64 tensor with values below n.
func indices(n int, shape ...int) autograd.Sample {
	return autograd.Sample{Shape: shape, DType: tensor.Int64, High: float64(n)}
}

// flags stands for a bool tensor.
func flags(shape ...int) autograd.Sample { return autograd.Sample{Shape: shape, DType: tensor.Bool} }

func requireDType(d *def, operand int, accepts func(tensor.DType) bool, expected string) {
	if dtype := d.In(operand).DType; !accepts(dtype) {
		fault.Raise(fault.Type, "%s must have %s dtype, got %v; cast it with astype", d.Label(operand), expected, dtype)
	}
}

func requireFloat(d *def, operand int) {
	requireDType(d, operand, tensor.DType.IsFloat, "a floating-point")
}

func requireInteger(d *def, operand int) {
	requireDType(d, operand, tensor.DType.IsInteger, "an integer")
}

func requireDims(d *def, operand, least int) {
	if in := d.In(operand); in.NDim() < least {
		fault.Raise(fault.Value, "%s must have %d or more dimensions, got shape %v", d.Label(operand), least, in.Shape)
	}
}

// floatOr returns dtype if it is a float, and otherwise the default float.
func floatOr(dtype tensor.DType) tensor.DType {
	if dtype.IsFloat() {
		return dtype
	}
	return tensor.Float32
}

// labelsExcept labels ndim axes with their own numbers, and the listed ones as never cut.
func labelsExcept(ndim int, whole ...int) []int {
	labels := sequence(ndim)
	for _, axis := range whole {
		labels[axis] = dist.Whole
	}
	return labels
}
