package meshcast

import (
	"time"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
)

// ProcessIndex returns this process's number in the job, which is 0 without a launcher.
func ProcessIndex() int { return dist.ProcessIndex() }

// ProcessCount returns the number of processes in the job, which is 1 without a launcher.
func ProcessCount() int { return dist.ProcessCount() }

// Barrier returns once every process has called it, from any line.
func Barrier() error {
	return fault.Try(func() {
		defer fault.Name("barrier")
		autograd.Default.Context("barrier").Barrier()
	})
}

// SetTimeout sets how long a collective waits for another process. It starts at ten minutes.
func SetTimeout(timeout time.Duration) { dist.SetTimeout(timeout) }
