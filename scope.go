package meshcast

import (
	"context"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
)

// Scope holds the settings of a computation, and owns the tensors that it
// makes. Put a tensor [Tensor.In] a scope, and whatever is computed from it is
// in that scope too. An op whose arguments are in several takes the newest.
// Results that the program can no longer reach are freed along the way.
type Scope struct{ scope autograd.Scope }

// outerScope converts the pointer, so that a scope equals itself however it was reached. Scope
// wraps its value, since a type defined as autograd.Scope would export that one's fields.
func outerScope(s *autograd.Scope) *Scope { return (*Scope)(unsafe.Pointer(s)) }

// ScopeOption is a setting of a new scope.
type ScopeOption struct{ set func(*autograd.Scope) }

// NewScope returns a scope with the given settings.
func NewScope(options ...ScopeOption) *Scope { return outerScope(autograd.Default).Nest(options...) }

// Nest returns a scope that starts with the settings of s.
func (s *Scope) Nest(options ...ScopeOption) *Scope {
	nested := s.inner().Nest()
	tape.OwnAndSweep(nested)
	for _, option := range options {
		option.set(nested)
	}
	return outerScope(nested)
}

func (s *Scope) inner() *autograd.Scope {
	if s == nil {
		fault.Raise(fault.Type, "the scope is nil")
	}
	return &s.scope
}

// Close frees the scope's tensors, apart from kept ones. Using one afterwards is an error.
func (s *Scope) Close() { s.inner().Close() }

// In returns t as a member of the scope. Gradients flow through it.
func (t *Tensor) In(s *Scope) *Tensor {
	member := s.inner().Alias(t.inner())
	tape.HandOver(s.inner(), member)
	return (*Tensor)(member)
}

// Keep lets t outlive its scope, and returns it.
func (t *Tensor) Keep() *Tensor { return (*Tensor)(t.inner().Retain()) }

// NoGrad stops a scope from recording ops for backward.
func NoGrad() ScopeOption { return ScopeOption{func(s *autograd.Scope) { s.NoGrad = true }} }

// WithContext stops the work of a scope, and of those nested in it, once ctx is done. An op, a backward pass or a
// compiled call then panics with an [ErrInterrupted] that wraps ctx.Err(), even in the middle of a kernel.
// An update that has begun to write is finished first.
func WithContext(ctx context.Context) ScopeOption {
	if ctx == nil {
		panic(&Error{Kind: ErrType, Op: "WithContext", Message: "the context is nil"})
	}
	return ScopeOption{func(s *autograd.Scope) { tape.SetContext(s, ctx) }}
}

// Autocast has a scope run products in a 16-bit dtype, and sums, norms and losses in float32.
// The zero DType turns it off.
func Autocast(dtype DType) ScopeOption {
	if dtype != 0 && !dtype.IsHalf() {
		fault.Raise(fault.Type, "Autocast: dtype must be Float16 or BFloat16, got %v", dtype)
	}
	return ScopeOption{func(s *autograd.Scope) { s.Autocast = dtype }}
}

// Policy says what happens when a dense tensor meets a distributed one.
type Policy = bridge.Policy

// The conversion policies.
const (
	// PolicyAuto treats the dense tensor as replicated.
	PolicyAuto = bridge.PolicyAuto
	// PolicyWarn does so and logs it.
	PolicyWarn = bridge.PolicyWarn
	// PolicyError panics with an ErrConversion.
	PolicyError = bridge.PolicyError
)

// ConversionPolicy sets a scope's policy.
func ConversionPolicy(policy Policy) ScopeOption {
	return ScopeOption{func(s *autograd.Scope) { s.Policy = policy }}
}

// Scope returns the scope that t is in.
func (t *Tensor) Scope() *Scope { return outerScope(t.inner().Scope()) }

// Fusion says whether a scope defers elementwise work on large tensors, so that
// it can be fused. That is the default, and it changes no result.
func Fusion(on bool) ScopeOption { return ScopeOption{func(s *autograd.Scope) { s.NoFusion = !on }} }
