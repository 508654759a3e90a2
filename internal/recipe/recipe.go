// Package recipe is the log from which a meta tensor can be built for real.
package recipe

import (
	"sync/atomic"

	"github.com/meshcast/meshcast/tensor"
)

// Deepest bounds the steps behind one value, so that a loop on meta tensors holds bounded memory.
const Deepest = 4096

// Recipe says how a global value is computed. It knows no layouts, and counts its holders. A nil Recipe says nothing.
type Recipe struct {
	DType tensor.DType
	Shape tensor.Shape
	// Step is a tensor.Scalar that the value repeats, a real *dist.Value, or the *tap.Call whose result Slot it is.
	Step     any
	Slot     int
	Operands []*Recipe

	depth   int
	sharers atomic.Int32
}

// New returns a recipe that the caller holds, or nil if an operand has none. It takes over a hold on a real value.
func New(dtype tensor.DType, shape tensor.Shape, step any, slot int, operands ...*Recipe) *Recipe {
	r := &Recipe{DType: dtype, Shape: shape, Step: step, Slot: slot, Operands: operands}
	for _, operand := range operands {
		if operand == nil || operand.depth == Deepest {
			return nil
		}
		r.depth = max(r.depth, operand.depth+1)
	}
	for _, operand := range operands {
		operand.Retain()
	}
	return r
}

// Retain adds a holder, and returns r.
func (r *Recipe) Retain() *Recipe {
	if r != nil {
		r.sharers.Add(1)
	}
	return r
}

// Release removes a holder.
func (r *Recipe) Release() {
	if r == nil || r.sharers.Add(-1) != -1 {
		return
	}
	if real, ok := r.Step.(interface{ Release() }); ok {
		real.Release()
	}
	for _, operand := range r.Operands {
		operand.Release()
	}
}
