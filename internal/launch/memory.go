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

// EmptyCaches gives up the memory that waits for reuse, on every device.
func EmptyCaches(s *bridge.Settings) {
	for _, queue := range tensors.OpenQueues() {
		s.Block()
		queue.Trim()
	}
	pool.Empty()
}
