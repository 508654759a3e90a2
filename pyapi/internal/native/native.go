// Package native lets the handle-level API, which has no cgo, reach the ops and callbacks that are written in C.
package native

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
)

// Parameters is what an op is called with: tensors, then numbers that have defaults.
type Parameters struct {
	Name               string
	Inputs, Attributes []string
	Defaults           []float64
}

// Op is a custom op written in C.
type Op interface {
	Describe() Parameters
	Apply(s *autograd.Scope, inputs []bridge.Arg, attributes []float64) []*autograd.Tensor
}

// Callback is a callback written in C, which must set each of its results.
type Callback interface {
	// AsGradient returns one that may leave any unset.
	AsGradient() autograd.Callback
}

// Load returns the ops of a shared library. The C ABI sets it while it initialises.
var Load func(path string) []Op
