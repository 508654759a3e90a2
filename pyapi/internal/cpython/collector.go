//go:build cpython

package cpython

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// Garbage may grow by this much between collections, or by as much as the collector has to scan.
const garbageBytes = 16 << 20

// paceCollector adjusts the collector after each cycle. By default it lets
// garbage grow as large as the live heap, which here is mostly tensor buffers
// that Python releases itself: a large model would double resident memory.
func paceCollector() {
	if os.Getenv("GOGC") != "" {
		return
	}
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/heap:bytes"}}
	metrics.Read(samples)
	live, scanned := samples[0].Value.Uint64(), samples[1].Value.Uint64()
	// Go's smallest heap goal is 4 MiB at 100 percent.
	percent := int(max(100*max(garbageBytes, scanned)/max(live, 4<<20), 1))
	if percent != lastPercent {
		lastPercent = percent
		debug.SetGCPercent(percent)
	}
	runtime.AddCleanup(new(*int), func(struct{}) { paceCollector() }, struct{}{})
}

var lastPercent int
