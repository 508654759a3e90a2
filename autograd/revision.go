package autograd

import (
	"math/rand/v2"
	"sync/atomic"

	"github.com/meshcast/meshcast/dist"
)

// revisions starts at random, so that no number that another process stored is mistaken for one of these.
var (
	revisions     atomic.Uint64
	firstRevision = rand.Uint64()
)

// Revision returns a number that no other tensor has, and that changes when t is written or moved.
func (machinery) Revision(t *Tensor) (revision uint64) {
	t.change(func() {
		if t.more().revision == 0 {
			t.extras.revision = revisions.Add(1)
		}
		revision = firstRevision + t.extras.revision
	})
	return revision
}

// swapValue takes a locked tensor.
func (t *Tensor) swapValue(with **dist.Value) {
	t.value, *with = *with, t.value
	if t.extras != nil {
		t.extras.revision = 0
	}
}
