// Processes

package api

import (
	"os"
	"time"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/job"
)

// Job is what a process knows of the job that a launcher started.
type Job struct {
	// Library is the MPI in use, and empty without a launcher.
	Library string
	// Environment has the variables that keep child processes out of the job.
	Environment []Pair
	// Shared says that something else in the process uses that MPI too.
	Shared bool
	// Warning tells of a likely mistake in how the process was started. Only the first caller gets it.
	Warning string
}

// JobDescribe describes the job, or fails with the error that kept this process out of it.
func JobDescribe() (described Job) {
	described.Warning = job.TakeWarning()
	job.CheckStarted()
	described.Shared = job.SharesLibrary()
	if described.Library = job.Library(); described.Library != "" {
		described.Environment = []Pair{{job.MemberVariable, os.Getenv(job.MemberVariable)}}
	}
	return described
}

// JobLeave takes this process out of its job: now, or only if something else started MPI and is about to end it.
func JobLeave(exitStatus int, now bool) {
	if now {
		job.Leave(exitStatus)
	} else {
		job.LeaveBeforeOthersFinalize(exitStatus)
	}
}

// ProcessIndex gives this process's number in the job, which is 0 without a launcher.
func ProcessIndex() (index int) { return dist.ProcessIndex() }

// ProcessCount gives the number of processes in the job.
func ProcessCount() (count int) { return dist.ProcessCount() }

// Barrier returns once every process has called it.
func Barrier(scope Scope) {
	defer fault.Name("barrier")
	scope.Context("barrier").Barrier()
}

// SetTimeout sets how long a collective waits for another process.
func SetTimeout(seconds float64) {
	defer fault.Name("set_timeout")
	if !(seconds > 0) {
		fault.Raise(fault.Value, "seconds must be positive, got %v", seconds)
	}
	const century = 100 * 365 * 24 * 3600
	dist.SetTimeout(max(time.Duration(min(seconds, century)*float64(time.Second)), 1))
}
