package meshcast

import (
	"log"
	"sync"
	"sync/atomic"
	"time"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/job"
)

// ErrDistributed is the kind of Error for processes that disagree, stall, leave or cannot start.
const ErrDistributed = fault.Distributed

// Main runs a program's main function so that it also works under a launcher, where
// it then waits for the other processes and exits. Go runs no library's code when
// main returns, and a launcher kills the job when one process leaves without notice.
func Main(main func()) {
	insideMain.Store(true)
	main()
	if job.Here.Count > 1 {
		Exit(0)
	}
}

// Exit is os.Exit for a program that may run under a launcher. A status other than 0 ends the whole job.
func Exit(status int) { job.Exit(status) }

var insideMain atomic.Bool

var warnOutsideMain = sync.OnceFunc(func() {
	if job.Here.Count > 1 && job.Here.Index == 0 && !insideMain.Load() {
		log.Print("meshcast: under a launcher, wrap the body of main in meshcast.Main; otherwise the first process to finish gets the others killed")
	}
})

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
