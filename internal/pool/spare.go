package pool

import (
	"sync/atomic"

	"github.com/meshcast/meshcast/internal/fault"
)

// Go's own out-of-memory failure is fatal, so the system is asked each time that this much is newly allocated.
const checkedBytes = 32 << 20

var uncheckedBytes atomic.Int64

// expect raises a Memory error if a new buffer is due a check, and fails it.
func expect(bytes int) {
	if uncheckedBytes.Add(int64(min(bytes, checkedBytes))) >= checkedBytes {
		Require(bytes)
		uncheckedBytes.Store(0)
	}
}

// Require raises a Memory error unless that many more bytes can be allocated.
func Require(bytes int) {
	if available(bytes) {
		return
	}
	Empty()
	if !available(bytes) {
		fault.Raise(fault.Memory, "cannot allocate %d bytes (%.1f GiB)", bytes, float64(bytes)/(1<<30))
	}
}

func available(bytes int) bool { return bytes <= Spare() && (bytes < checkedBytes || mappable(bytes)) }
