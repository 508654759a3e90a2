package ops

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// ResultType returns the dtype that tensors, dtypes and scalars promote to.
func ResultType(args []bridge.Arg) tensor.DType {
	defer fault.Name("result_type")
	var result, fromScalars tensor.DType
	for i, a := range args {
		dtype, _ := a.Object.(tensor.DType)
		if t, ok := a.Object.(bridge.Tensor); ok {
			dtype = t.Spec().DType
		}
		switch promoted, ok := tensor.Promote(result, dtype); {
		case a.IsScalar():
			fromScalars = max(fromScalars, a.Scalar.DefaultDType())
		case !dtype.Valid():
			fault.Raise(fault.Type, "argument %d must be a tensor, a dtype or a number, got %v", i, a)
		case !ok:
			fault.Raise(fault.Type, "no dtype holds both %v and %v; cast one with astype", result, dtype)
		default:
			result = promoted
		}
	}
	if result == 0 {
		fault.Raise(fault.Value, "needs at least one tensor or dtype")
	}
	return autograd.PromoteScalars(result, fromScalars)
}

// BroadcastShapes returns the shape that all the given ones broadcast to.
func BroadcastShapes(args []bridge.Arg) tensor.Shape {
	defer fault.Name("broadcast_shapes")
	result := tensor.Shape{}
	for _, a := range args {
		shapeParam.Check(a)
		shape := tensor.Shape(a.Ints())
		shape.Check("shape")
		merged, ok := tensor.BroadcastShapes(result, shape)
		if !ok {
			fault.Raise(fault.Value, "shape %v does not broadcast with %v, which those before it give", shape, result)
		}
		result = merged
	}
	return result
}
