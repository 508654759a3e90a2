package meshcast

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
)

// RequireGrad has backward give the leaf t a gradient, and returns t.
func (t *Tensor) RequireGrad() *Tensor {
	t.SetRequiresGrad(true)
	return t
}

// SetRequiresGrad says whether backward should give the leaf t a gradient.
func (t *Tensor) SetRequiresGrad(on bool) { t.inner().SetRequiresGrad(on) }

// RequiresGrad reports whether backward reaches t.
func (t *Tensor) RequiresGrad() bool { return t.inner().RequiresGrad() }

// Grad returns the gradient that backward has collected for the leaf t, or nil. It is dense if t is.
func (t *Tensor) Grad() *Tensor { return (*Tensor)(t.inner().Grad()) }

// SetGrad replaces t's gradient, which it places as t is placed.
func (t *Tensor) SetGrad(g *Tensor) { scopeOf(t, g).SetGrad(t.inner(), (*autograd.Tensor)(g)) }

// ZeroGrad forgets t's gradient.
func (t *Tensor) ZeroGrad() { t.SetGrad(nil) }

// GradOption adjusts a backward pass.
type GradOption struct{ set func(*gradSettings) }

type gradSettings struct {
	autograd.GradOptions
	seeds []*Tensor
}

// Seeds gives each output the gradient to start from. An output with one element needs none.
func Seeds(seeds ...*Tensor) GradOption { return GradOption{func(s *gradSettings) { s.seeds = seeds }} }

// RetainGraph keeps the saved tensors, so that backward can run again.
func RetainGraph() GradOption { return GradOption{func(s *gradSettings) { s.RetainGraph = true }} }

// CreateGraph records the pass, so that its gradients can be differentiated.
func CreateGraph() GradOption {
	return GradOption{func(s *gradSettings) { s.CreateGraph, s.RetainGraph = true, true }}
}

// AllowUnused has Grad return nil for an input that the outputs do not depend on.
func AllowUnused() GradOption { return GradOption{func(s *gradSettings) { s.AllowUnused = true }} }

func gradSettingsOf(options []GradOption) (settings gradSettings) {
	for _, option := range options {
		option.set(&settings)
	}
	return settings
}

// Backward adds the gradient of t to every leaf that it depends on.
func (t *Tensor) Backward(options ...GradOption) {
	settings := gradSettingsOf(options)
	var seed *Tensor
	if len(settings.seeds) > 1 {
		panic(&Error{
			Kind: ErrValue, Op: "backward", Message: fmt.Sprintf("takes one seed, got %d", len(settings.seeds)),
		})
	} else if len(settings.seeds) == 1 {
		seed = settings.seeds[0]
	}
	scopeOf(t, seed).Backward(t.inner(), (*autograd.Tensor)(seed), settings.GradOptions)
}

// Grad returns the gradient of the outputs' sum for each input, and changes no leaf.
func Grad(outputs, inputs []*Tensor, options ...GradOption) []*Tensor {
	settings := gradSettingsOf(options)
	s := scopeOf(slices.Concat(outputs, settings.seeds)...)
	return fromInner(s.Grad(toInner(outputs), toInner(inputs), toInner(settings.seeds), settings.GradOptions))
}

// RegisterHook has backward call hook with t's gradient. A result that is not
// nil replaces the gradient. Calling remove takes the hook off again.
func (t *Tensor) RegisterHook(hook func(grad *Tensor) *Tensor) (remove func()) {
	if hook == nil {
		panic(&Error{Kind: ErrType, Op: "register_hook", Message: "hook is nil"})
	}
	return t.inner().RegisterHook(callback(func(args []*Tensor) []*Tensor { return []*Tensor{hook(args[0])} }))
}

// Function is a computation with a gradient of its own. Both directions see
// global tensors, and dense inputs are converted first.
type Function struct {
	Name string
	// Forward runs without gradients. It returns the results, and what Backward will need.
	Forward func(inputs []*Tensor) (results, saved []*Tensor)
	// Backward gets a gradient for each result, and returns one, or nil, for each input.
	Backward func(grads, saved []*Tensor) []*Tensor
}

// Apply runs the function.
func (f Function) Apply(inputs ...*Tensor) []*Tensor {
	if f.Forward == nil || f.Backward == nil {
		panic(&Error{Kind: ErrType, Op: f.Name, Message: "Forward and Backward must both be set"})
	}
	return fromInner(scopeOf(inputs...).ApplyFunction(autograd.Function{
		Name: f.Name, Inputs: numberedInputs(len(inputs)),
		Forward: callback(func(args []*Tensor) []*Tensor {
			results, saved := f.Forward(args)
			return slices.Concat(results, []*Tensor{nil}, saved)
		}),
		Backward: callback(func(args []*Tensor) []*Tensor {
			split := slices.Index(args, nil)
			return f.Backward(args[:split:split], args[split+1:])
		}),
	}, toInner(inputs)))
}

// Recompute returns fn's results, and keeps only its inputs for backward, which runs fn again. The default
// generator is wound back for that, so no other goroutine may draw from it meanwhile.
func Recompute(fn func(inputs []*Tensor) []*Tensor, inputs ...*Tensor) []*Tensor {
	if fn == nil {
		panic(&Error{Kind: fault.Type, Op: "recompute", Message: "fn must not be nil"})
	}
	return fromInner(scopeOf(inputs...).Recompute(callback(fn), toInner(inputs)))
}
