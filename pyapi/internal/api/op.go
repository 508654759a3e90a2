// Ops whose kernel is a callback, and op libraries

package api

import (
	"errors"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/customop"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
	"github.com/meshcast/meshcast/pyapi/internal/native"
)

// Apply runs a built-in op by name.
func Apply(scope Scope, op string, args []Value) (results []Tensor) {
	return scope.Apply(nil, handles.Op(op), args)
}

// CustomOpDeclare makes an op with the sharding rule that docs/custom-ops.md explains.
// The inputs are the names of its tensors; without them, only the labels are checked.
func CustomOpDeclare(name, signature, split, summed string, inputs OptionalList[string]) (op DeclaredOp) {
	return customop.Declare(customop.Declaration{Name: name, Inputs: inputs, Signature: signature, Split: split, Summed: summed})
}

// Output is the global dtype and shape of one of a custom op's results.
type Output struct {
	DType DType
	Shape []int
}

// CustomOpApply runs such an op. Its kernel takes and returns one rank's dense pieces. Without outputs, the labels give them.
func CustomOpApply(scope Scope, op DeclaredOp, kernel Callback, backward OptionalCallback, outputs OptionalList[Output], inputs []Value) (results []Tensor) {
	if inC, ok := backward.(native.Callback); ok {
		backward = inC.AsGradient()
	}
	code := customop.Implementation{Kernel: kernel, Backward: backward}
	for _, out := range outputs {
		code.Outputs = append(code.Outputs, customop.Output{Shape: out.Shape, DType: out.DType})
	}
	return op.Apply(scope, code, inputs)
}

// CallbackCheck compares a callback in every layout with the dense run, and its gradient with finite differences.
// It says what is wrong, or gives an empty string.
func CallbackCheck(scope Scope, name string, callback Callback, inputs []Tensor) (problem string) {
	err := customop.Check(scope, name, callback, inputs)
	if mismatch := new(customop.Mismatch); errors.As(err, &mismatch) {
		return mismatch.Error()
	} else if err != nil {
		panic(err)
	}
	return ""
}

// LibraryOp is one op of a library, with the names of its tensors, and the names and defaults of its numbers.
type LibraryOp struct {
	Op                 NativeOp
	Name               string
	Inputs, Attributes []string
	Defaults           []float64
}

// OpLibraryLoad gives every op of a library, which stays loaded.
func OpLibraryLoad(path Path) (ops []LibraryOp) {
	defer fault.Name("load_op_library")
	return each(native.Load(path), func(op NativeOp) LibraryOp {
		p := op.Describe()
		return LibraryOp{op, p.Name, p.Inputs, p.Attributes, p.Defaults}
	})
}

// OpApply runs an op that is written in C, with a value for each of its attributes.
func OpApply(scope Scope, op NativeOp, inputs, attributes []Value) (results []Tensor) {
	p := op.Describe()
	defer fault.Name(p.Name)
	numbers := make([]float64, len(attributes))
	for i := range min(len(attributes), len(p.Attributes)) {
		(&bridge.Param{Name: p.Attributes[i], Kind: bridge.KindScalar}).Check(attributes[i])
		numbers[i] = attributes[i].Scalar.Float()
	}
	return op.Apply(scope, inputs, numbers)
}
