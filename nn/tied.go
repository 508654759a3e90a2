package nn

import (
	"fmt"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// offer is what a state dict has for a tensor under one of its names.
type offer struct {
	name string
	// source is as given, and converted is as the tensor is to have it.
	source, converted *autograd.Tensor
}

// warnIfUnequal tells the user that a tied tensor is about to lose one of its two values.
func warnIfUnequal(s *autograd.Scope, earlier, later offer) {
	a, b := earlier.source, later.source
	if a == b || a.Device() == tensor.Meta || b.Device() == tensor.Meta {
		return
	}
	// Dense sources are compared where they are, which needs no collective.
	if a.Spec().IsDist() || b.Spec().IsDist() || a.Spec().DType != b.Spec().DType || a.Device() != b.Device() {
		a, b = earlier.converted, later.converted
	}
	inner := withoutGrad(s, loadOp)
	defer inner.Close()
	tape.WorkOn(inner, a.Device())
	bothNaN := op.LogicalAnd(inner, op.NotEqual(inner, a, a), op.NotEqual(inner, b, b))
	same := op.All(inner, op.LogicalOr(inner, op.Equal(inner, a, b), bothNaN))
	if inner.Item(loadOp, same).Int() == 0 {
		s.Warn(fmt.Sprintf("%s: %s and %s are one tensor, but have different values; it takes that of %[3]s",
			loadOp, earlier.name, later.name))
	}
}
