package meshcast

import (
	"fmt"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/customop"
)

// CustomOpDef describes an op of your own.
type CustomOpDef struct {
	Name string
	// Inputs names the tensor inputs, for traces and errors.
	Inputs []string
	// Signature labels the axes of the inputs and outputs, as in "bh,h->bh", with
	// "..." for leading ones. Without it, inputs and outputs are replicated.
	Signature string
	// Split lists the labels that may be sharded, and Summed those that, when
	// sharded, make the result a pending sum.
	Split, Summed string
	// Kernel gets one rank's dense pieces, which may be empty, and returns that rank's results.
	Kernel func(pieces []*Tensor) []*Tensor
	// Backward is optional. It gets global tensors, and returns a gradient, or nil, for each input.
	Backward func(grads, inputs []*Tensor) []*Tensor
	// Infer is optional. Without it, shapes come from the labels and dtypes from the first input.
	Infer func(inputs []*Tensor) []Output
}

// Output is the global shape and the dtype of a custom op's result.
//
// Fields:
//
//	Shape tensor.Shape
//	DType tensor.DType
type Output = customop.Output

// CustomOp is validated, converted, sharded and differentiated as the built-in ops are.
type CustomOp struct {
	def CustomOpDef
	op  *customop.Op
}

// NewCustomOp checks a definition and returns its op.
func NewCustomOp(def CustomOpDef) *CustomOp {
	if def.Kernel == nil || len(def.Inputs) == 0 {
		panic(&Error{Kind: ErrValue, Op: def.Name, Message: "Kernel and Inputs must both be set"})
	}
	return &CustomOp{def, customop.Declare(customop.Declaration{
		Name: def.Name, Inputs: def.Inputs, Signature: def.Signature, Split: def.Split, Summed: def.Summed,
	})}
}

// Call runs an op that has one result.
func (c *CustomOp) Call(inputs ...*Tensor) *Tensor {
	results := c.CallAll(inputs...)
	if len(results) != 1 {
		panic(&Error{Kind: ErrValue, Op: c.def.Name, Message: fmt.Sprintf("has %d results; use CallAll", len(results))})
	}
	return results[0]
}

// CallAll runs the op and returns all its results.
func (c *CustomOp) CallAll(inputs ...*Tensor) []*Tensor {
	code := customop.Implementation{Kernel: callback(c.def.Kernel)}
	if c.def.Backward != nil {
		code.Backward = callback(func(args []*Tensor) []*Tensor {
			split := len(args) - len(c.def.Inputs)
			return c.def.Backward(args[:split:split], args[split:])
		})
	}
	if c.def.Infer != nil && len(inputs) == len(c.def.Inputs) {
		code.Outputs = c.def.Infer(inputs)
	}
	return fromInner(c.op.Apply(scopeOf(inputs...), code, pack(inputs).Object.(bridge.List)))
}

// Mismatch is the error that CheckOp returns for a wrong rule or gradient.
//
// Fields:
//
//	Name, Layout, Problem string
//	Cause error
//
// Methods:
//
//	Error() string
//	Unwrap() error
type Mismatch = customop.Mismatch

// CheckOp runs fn, such as a CustomOp's CallAll, with its inputs in every layout
// on several small meshes. Results and gradients must equal the dense run's, the
// dense gradient must agree with finite differences, and the inputs must stay
// as they were. If some inputs require a gradient, only theirs are checked.
//
// It returns a *Mismatch that names the layout and the difference, or fn's own
// *Error if the dense run fails. Nothing else may use the default generator meanwhile.
func CheckOp(fn func(inputs ...*Tensor) []*Tensor, inputs ...*Tensor) error {
	if fn == nil {
		return &Error{Kind: ErrType, Op: "CheckOp", Message: "fn is nil"}
	}
	return customop.Check(scopeOf(inputs...), "CheckOp",
		callback(func(args []*Tensor) []*Tensor { return fn(args...) }), toInner(inputs))
}
