package api

import (
	"time"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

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
