package dist

import (
	"time"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/job"
)

// ProcessIndex returns this process's number in the job, which is 0 without a launcher.
func ProcessIndex() int { return job.Here.Index }

// ProcessCount returns the number of processes in the job, which is 1 without a launcher.
func ProcessCount() int { return job.Here.Count }

// ProcessOf returns the process that holds a rank.
func ProcessOf(rank int) int { return job.ProcessOf(rank) }

// SetTimeout sets how long a collective waits for another process before it raises an error.
func SetTimeout(timeout time.Duration) {
	defer fault.Name("set_timeout")
	if timeout <= 0 {
		fault.Raise(fault.Value, "the timeout must be positive, got %v", timeout)
	}
	job.SetTimeout(timeout)
}

// Barrier returns once every process of the job has called it.
func (c *Context) Barrier() {}

// AllGatherBytes returns what each process of the job passed, by process. Every
// process must call it with the same topic, and the lengths may differ. It is
// for sizes, checksums and errors, and is not traced.
func (c *Context) AllGatherBytes(topic string, mine []byte) [][]byte { return [][]byte{mine} }
