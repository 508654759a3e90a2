package kvcache

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/job"
)

// history has, for each write, what the buffers were then made from. Processes compare that, and a kernel
// that writes in place does not change it. Tokens that one process added and forgot again leave no mark.
type history []write

type write struct {
	length  int
	digests [2][2]uint64
}

const writerName = "an earlier write to a KVCache"

func (h *history) record(length int, sources []*autograd.Tensor, buffers ...*dist.Value) {
	if !job.Checked || !buffers[0].Spec.IsDist() {
		*h = nil
		return
	}
	from := make([]*dist.Value, len(sources))
	for i, t := range sources {
		from[i] = t.Value()
		defer from[i].Release()
	}
	w := write{length: length}
	for i, buffer := range buffers {
		buffer.DerivedFrom(writerName, from...)
		w.digests[i] = values.Digests(buffer)
	}
	*h = append(*h, w)
}

// dropBefore forgets the writes that no rewind to this length or a later one needs.
func (h *history) dropBefore(length int) {
	for len(*h) > 1 && (*h)[0].length < length {
		*h = (*h)[1:]
	}
}

// rewind takes back the writes that lie wholly past a length.
func (h *history) rewind(length int, buffers ...*dist.Value) {
	for n := len(*h); n > 1 && (*h)[n-2].length >= length; n-- {
		*h = (*h)[:n-1]
		for i, buffer := range buffers {
			values.RestoreDigests(buffer, (*h)[n-2].digests[i], writerName)
		}
	}
}
