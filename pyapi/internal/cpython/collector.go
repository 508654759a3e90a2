//go:build cpython

package cpython

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync/atomic"
	"time"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/pool"
	_ "github.com/meshcast/meshcast/pyapi/internal/guest" // The interpreter keeps its own limits and modes.
)

// Garbage may grow by this much between collections, or by as much as the collector has to scan.
const garbageBytes = 16 << 20

// A loop of small ops makes that much in less than this time, and gets twice the room:
// each cycle slows it for a few milliseconds, however little there is to scan.
const busyCycle = 100 * time.Millisecond

// paceCollector adjusts the collector after each cycle. By default it lets
// garbage grow as large as the live heap, which here is mostly tensor buffers
// that Python releases itself: a large model would double resident memory.
func paceCollector() {
	spare := pool.Spare()
	memoryIsShort.Store(spare < smallObjectBytes)
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/heap:bytes"}}
	metrics.Read(samples)
	live, scanned := int(samples[0].Value.Uint64()), int(samples[1].Value.Uint64())
	wanted := scanned
	if time.Since(lastCycle) < busyCycle {
		wanted = max(wanted, 2*garbageBytes)
	}
	lastCycle = time.Now()
	// Go's smallest heap goal is 4 MiB at 100 percent.
	percent := max(100*max(garbageBytes, min(wanted, spare/2))/max(live, 4<<20), 1)
	if percent != lastPercent && os.Getenv("GOGC") == "" {
		lastPercent = percent
		debug.SetGCPercent(percent)
	}
	runtime.AddCleanup(new(*int), func(struct{}) { paceCollector() }, struct{}{})
}

var (
	lastPercent int
	lastCycle   time.Time
)

// Spare already leaves a margin that holds a cycle's garbage. Asking for much more would refuse
// small ops for good when address space is short, however much of the heap had been freed.
const smallObjectBytes = 1 << 20

// memoryIsShort stands in for a check on small tensors and graphs, which do not come from the pool.
var memoryIsShort atomic.Bool

func requireRoomForSmallObjects(op string) {
	defer fault.Name(op)
	pool.Require(smallObjectBytes)
	memoryIsShort.Store(false)
}
