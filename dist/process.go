package dist

import (
	"slices"
	"time"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/job"
)

// ProcessIndex returns this process's number in the job, which is 0 without a launcher.
func ProcessIndex() int {
	job.CheckStarted()
	return job.Here.Index
}

// ProcessCount returns the number of processes in the job, which is 1 without a launcher.
func ProcessCount() int {
	job.CheckStarted()
	return job.Here.Count
}

// ProcessOf returns the process that holds a rank.
func ProcessOf(rank int) int { return job.ProcessOf(rank) }

// HasRanks reports whether the job has room for a mesh of ranks 0 to n-1. A single process has room for any.
func HasRanks(n int) bool { return ProcessOf(n-1) < ProcessCount() }

func checkRanksExist(ranks []int) {
	if last := slices.Max(ranks); !HasRanks(last + 1) {
		count, each := job.Here.Count, job.Here.RanksPerProcess
		fault.Raise(fault.Mesh,
			"ids has rank %d, but the job has %d ranks (%d processes of %d); start %d processes, or set MESHCAST_RANKS_PER_PROCESS=%d",
			last, count*each, count, each, last/each+1, last/count+1)
	}
}

// SetTimeout sets how long a collective waits for another process before it raises an error.
func SetTimeout(timeout time.Duration) {
	defer fault.Name("set_timeout")
	if timeout <= 0 {
		fault.Raise(fault.Value, "the timeout must be positive, got %v", timeout)
	}
	job.SetTimeout(timeout)
}

// Barrier returns once every process of the job has called it, from any line.
func (c *Context) Barrier() {
	if ProcessCount() > 1 {
		call := c.call("a barrier")
		call.AnyLine = true
		job.Begin(job.Everyone(), call, c.waiter()).End()
	}
}

// AllGatherBytes returns what each process of the job passed, by process. Every
// process must call it with the same topic, and the lengths may differ. It is
// for sizes, checksums and errors, and is not traced.
func (c *Context) AllGatherBytes(topic string, mine []byte) [][]byte {
	if ProcessCount() == 1 {
		return [][]byte{mine}
	}
	l := c.connect(job.Everyone(), "an exchange of "+topic, nil)
	defer l.end()
	return l.AllGatherBytes(mine)
}
