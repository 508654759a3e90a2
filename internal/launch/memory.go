package launch

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/pool"
)

// Memory returns the counts of all devices together, and of those other than the CPU.
func Memory() (overall, devices pool.Stats) {
	pooled := 0
	for _, queue := range tensors.OpenQueues() {
		pooled += queue.Pooled()
	}
	return pool.ReadWithDevices(pooled)
}

// CachedBytes returns an upper estimate of the plans, layouts and loaded programs that are kept for later calls.
func CachedBytes() int {
	bytes := values.CachedBytes()
	for _, queue := range tensors.OpenQueues() {
		bytes += queue.Cached()
	}
	return bytes
}

// EmptyCaches gives up what CachedBytes counts, and the memory that waits for reuse, on every device.
func EmptyCaches(s *bridge.Settings) {
	for _, queue := range tensors.OpenQueues() {
		s.Block()
		queue.Trim()
	}
	values.EmptyCaches()
	pool.Empty()
}
