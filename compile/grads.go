package compile

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/tap"
)

// gradsRead has the gradient, or nil, that a call for inference found on each leaf that it asked. It holds the leaves.
type gradsRead map[*autograd.Tensor]*autograd.Tensor

// peekGrad returns a leaf's gradient without a hold.
func peekGrad(leaf *autograd.Tensor) *autograd.Tensor {
	grad := leaf.Grad()
	grad.Release()
	return grad
}

func (read gradsRead) areCurrent() bool {
	for leaf, found := range read {
		if peekGrad(leaf) != found {
			return false
		}
	}
	return true
}

func (read gradsRead) release() {
	for leaf := range read {
		leaf.Release()
	}
}

func (r *recorder) usedGrad(handle any, replaced bool) {
	r.lock.Lock()
	defer r.lock.Unlock()
	leaf := handle.(*autograd.Tensor)
	switch _, isRead := r.gradsRead[leaf]; {
	case !leaf.Predates(r.epoch):
		if seen, ok := r.tensors[leaf]; ok && slices.Contains(r.inputs, seen.value) {
			r.refuse("the call uses the gradient of an argument")
		}
	case replaced:
		r.refuse("the call replaces a gradient")
	case !isRead:
		r.gradsRead[leaf.Retain()] = peekGrad(leaf)
	}
}

// shareGrads gives aliases the gradients of their originals.
func shareGrads(originals, aliases []*autograd.Tensor) {
	// A capture around this call must not take it for a use of them.
	defer tap.WatchGrads(func(any, bool) {})()
	tap.Unheard(func() {
		for i, t := range originals {
			if grad := t.Grad(); grad != nil {
				tape.StoreGrad(aliases[i], grad)
			}
		}
	})
}
