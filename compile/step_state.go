package compile

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/random"
)

// stepState is what a training step reads and writes besides its results.
type stepState struct {
	sources []*source
	grads   []*gradient
	draws   []*draws
	prelude []hostStep
	guards  []func() bool
	// code has the kernels of custom ops, which it holds.
	code []autograd.Callback
	// results counts the first outputs of the graph, which the caller gets.
	results int
	// constantBytes is the size of the inputs that are the same in each replay.
	constantBytes int
}

// source is a tensor whose value is an input of the program.
type source struct {
	value *value
	// It is a tensor that the state holds, the gradient of a leaf, or else an argument.
	tensor, gradOf *autograd.Tensor
	argument       int
	same           func(*autograd.Tensor) bool
	// written is the output that it gets, or -1.
	written int
}

// gradient is the place of a leaf's gradient.
type gradient struct {
	leaf *autograd.Tensor
	// read says that the step looked before it replaced anything, and found what it saw then. That is not held.
	read     bool
	found    *autograd.Tensor
	replaced bool
	// written is the output that replaces it, or -1 for none.
	written int
}

// draws is a step's use of one generator.
type draws struct {
	generator *random.Generator
	// first is the first draw of the call in progress.
	first random.Draw
	count uint64
}

// hostStep makes an input before any op runs or, with no value, only has an effect.
type hostStep struct {
	value   *value
	make    func() *dist.Value
	release func()
}

// resolve returns each source's tensor, which the scope holds, or nil if anything is not as the capture found it.
func (st *stepState) resolve(s *autograd.Scope, arguments []*autograd.Tensor) []*autograd.Tensor {
	if slices.ContainsFunc(st.guards, func(holds func() bool) bool { return !holds() }) {
		return nil
	}
	for _, g := range st.grads {
		if g.read && (s.Own([]*autograd.Tensor{g.leaf.Grad()})[0] == nil) != (g.found == nil) {
			return nil
		}
	}
	found, first := make([]*autograd.Tensor, len(st.sources)), map[*value]*autograd.Tensor{}
	for i, src := range st.sources {
		t := src.tensor
		if src.gradOf != nil {
			t = s.Own([]*autograd.Tensor{src.gradOf.Grad()})[0]
		} else if t == nil {
			t = arguments[src.argument]
		}
		if t == nil || !src.same(t) || first[src.value] != nil && !sameValue(t, first[src.value]) {
			return nil
		}
		found[i], first[src.value] = t, t
	}
	return found
}

func sameValue(a, b *autograd.Tensor) bool {
	data := a.Value()
	defer data.Release()
	return b.Holds(data)
}

// rewind gives the draws of the call in progress back to their generators.
func (st *stepState) rewind() {
	for _, d := range st.draws {
		d.generator.Rewind(d.first)
	}
}

// loseOnFailure, when deferred around an update, has the parameters that it writes raise an error if it fails.
func (st *stepState) loseOnFailure(sources []*autograd.Tensor) {
	if recovered := recover(); recovered != nil {
		var written []*autograd.Tensor
		for i, src := range st.sources {
			if src.written >= 0 && sources[i] != nil && sources[i].RequiresGrad() {
				written = append(written, sources[i])
			}
		}
		tape.Lose(written, recovered)
		panic(recovered)
	}
}

func (st *stepState) releaseAll() {
	for _, src := range st.sources {
		src.tensor.Release()
	}
	for _, step := range st.prelude {
		if step.release != nil {
			step.release()
		}
	}
	for _, code := range st.code {
		code.Release()
	}
}
