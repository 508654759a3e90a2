package compile

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
)

const writtenTwice = "the call writes to an argument that it also reaches in another way"

// twin is an argument under capture. The body gets an alias, so that the program can tell its uses of
// the argument from those of the same tensor by another name. Each sees what was written through the other.
type twin struct {
	original, alias *autograd.Tensor
	// shared is the value that both had last. It is not held.
	shared *dist.Value
}

func newTwin(original, alias *autograd.Tensor) *twin {
	w := &twin{original, alias, alias.Value()}
	w.shared.Release()
	return w
}

// catchUp gives one of the two whatever was written to the other, and reports whether anything was.
func (w *twin) catchUp(t *autograd.Tensor) bool {
	other := w.alias
	if t == other {
		other = w.original
	}
	if other.Holds(w.shared) {
		return false
	}
	w.shared = other.Value()
	t.Replace(w.shared)
	return true
}

// passGradOn makes the caller's tensor a leaf, with its gradient, if the body made one of the alias.
func (w *twin) passGradOn() {
	if w.alias.RequiresGrad() && w.alias.IsLeaf() && !w.original.RequiresGrad() {
		w.original.SetRequiresGrad(true)
		tape.StoreGrad(w.original, w.alias.Grad())
	}
}

// writesTwice reports whether one tensor stands for two sources, of which the step writes either.
func (st *stepState) writesTwice(tensors []*autograd.Tensor) bool {
	for i, src := range st.sources {
		if src.tensor != nil || src.gradOf != nil {
			continue
		}
		rest := tensors[i+1:]
		if j := slices.Index(rest, tensors[i]); j >= 0 && max(src.written, st.sources[i+1+j].written) >= 0 {
			return true
		}
	}
	return false
}
