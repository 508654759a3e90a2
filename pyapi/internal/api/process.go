package api

import (
	"os"
	"time"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// Job returns the MPI Library in use and the Environment that child processes
// need, or raises the error that kept this process out of its job.
func Job() (description string, err error) {
	defer guard(&err)
	defer fault.Name("import meshcast")
	warning := job.TakeWarning()
	job.CheckStarted()
	environment := map[string]string{}
	if job.Library() != "" {
		environment[job.MemberVariable] = os.Getenv(job.MemberVariable)
	}
	return encode(map[string]any{"Library": job.Library(), "Environment": environment, "Shared": job.SharesLibrary(), "Warning": warning}), nil
}

// LeaveJob takes this process out of its job: now, or only if something else started MPI and is about to end it.
func LeaveJob(status int64, now bool) (ok bool, err error) {
	defer guard(&err)
	if now {
		job.Leave(int(status))
	} else {
		job.LeaveBeforeOthersFinalize(int(status))
	}
	return true, nil
}

// ProcessIndex returns this process's number in the job.
func ProcessIndex() (index int64, err error) {
	defer guard(&err)
	return int64(dist.ProcessIndex()), nil
}

// ProcessCount returns the number of processes in the job.
func ProcessCount() (count int64, err error) {
	defer guard(&err)
	return int64(dist.ProcessCount()), nil
}

// Barrier returns once every process has called it.
func Barrier(scope int64) (ok bool, err error) {
	defer guard(&err)
	defer fault.Name("barrier")
	handles.Scope(scope).Context("barrier").Barrier()
	return true, nil
}

// SetTimeout sets how long a collective waits for another process.
func SetTimeout(seconds float64) (ok bool, err error) {
	defer guard(&err)
	defer fault.Name("set_timeout")
	if !(seconds > 0) {
		fault.Raise(fault.Value, "seconds must be positive, got %v", seconds)
	}
	const century = 100 * 365 * 24 * 3600
	dist.SetTimeout(max(time.Duration(min(seconds, century)*float64(time.Second)), 1))
	return true, nil
}
