package job

import (
	"errors"
	"fmt"
	"log"
	"math"
	"os"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/meshcast/meshcast/internal/clib"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/mpi"
)

const (
	joinVariable    = "MESHCAST_JOIN"
	timeoutVariable = "MESHCAST_TIMEOUT"
	stayOut         = "to use meshcast outside the job, set " + joinVariable + "=0 before it is imported"
	// A start that takes longer than this says what it is waiting for.
	slowStart = 20 * time.Second
)

var (
	// startError is why a launched process could not join its job.
	startError error
	// stranded is set if this process gave up in the middle of MPI's start, so that MPI cannot end in good order.
	stranded bool
	warning  atomic.Pointer[string]
)

// The job starts here, because kernels, generators and the worker pool depend on it.
func init() {
	SetTimeout(defaultTimeout)
	switch setting := os.Getenv(joinVariable); setting {
	case "0":
	case "", "1":
		if l := findLauncher(os.Getenv); l != nil {
			startError = join(l)
		} else if text := foreignLauncherWarning(os.Getenv); text != "" {
			warning.Store(&text)
		}
	default:
		startError = fmt.Errorf("%s must be 0 or 1, got %q", joinVariable, setting)
	}
}

// CheckStarted raises an error if a launcher started this process but it could not join the others.
// It logs the warning, unless a host language has taken that.
func CheckStarted() {
	if startError != nil {
		fault.Raise(fault.Distributed, "%v", startError)
	}
	if warning.Load() != nil {
		if text := TakeWarning(); text != "" {
			log.Print("meshcast: ", text)
		}
	}
}

// TakeWarning returns what the user should know about how this process was started, if anything, and only once.
func TakeWarning() string {
	if text := warning.Swap(nil); text != nil {
		return *text
	}
	return ""
}

func join(l *launcher) (err error) {
	if clib.Static {
		// An error could go unseen, since a dense program never asks about its job.
		fmt.Fprintf(os.Stderr,
			"meshcast: %s started this process, but the program was built with the tag meshcast_static, "+
				"which leaves out MPI, so each process would be a whole job; build it without the tag, or set %s=0 if that is meant\n",
			l.name, joinVariable)
		os.Exit(1)
		return nil
	}
	defer fault.Catch(&err)
	if err := readTimeout(); err != nil {
		return err
	}
	if pid := ancestorInJob(); pid != "" {
		return fmt.Errorf("this process inherited its place in the job from process id %s, which has started MPI there already; %s", pid, stayOut)
	}
	if library, err = l.openLibrary(); err != nil {
		return err
	}
	if world, err = library.Start(l.patience()); err != nil {
		return err
	}
	// One MPI's library under another's launcher makes each process a job of its own.
	if l.size > 0 && world.Size != l.size {
		return fmt.Errorf("%s started %d processes (%s), but %s sees %d; %s",
			l.name, l.size, l.variable, Library(), world.Size, libraryRemedy)
	}
	if err := os.Setenv(MemberVariable, membership(os.Getenv)); err != nil {
		return err
	}
	Here.Index, Here.Count = world.Rank, world.Size
	peers = make([]peer, Here.Count)
	library.OnFailure = func(reason string) { breakJob(Names([]int{Here.Index}) + " says that " + reason) }
	go watchLibrary()
	if pid := os.Getpid(); library.Owned() {
		clib.OnExit(func(status int) {
			if os.Getpid() == pid {
				Leave(status)
			}
		})
	}
	return agreeOnSettings()
}

func readTimeout() error {
	text := os.Getenv(timeoutVariable)
	if text == "" {
		return nil
	}
	seconds, err := strconv.ParseFloat(text, 64)
	if err != nil || math.IsNaN(seconds) || seconds <= 0 {
		return fmt.Errorf("%s must be a positive number of seconds, got %q", timeoutVariable, text)
	}
	const century = 100 * 365 * 24 * 3600
	SetTimeout(max(time.Duration(min(seconds, century)*float64(time.Second)), 1))
	return nil
}

// patience returns a function that passes a little time while MPI starts, and fails when the timeout is over.
func (l *launcher) patience() func() error {
	start, limit, said := time.Now(), time.Duration(timeout.Load()), false
	rule := fmt.Sprintf("every process that %s starts must import meshcast; %s", l.name, stayOut)
	return func() error {
		waited := time.Since(start)
		if waited > limit {
			stranded = true
			late := fmt.Sprintf("the other processes did not join within the timeout of %v (%s changes it)",
				limit, timeoutVariable)
			return errors.New(late + ": " + rule)
		}
		if waited > slowStart && !said {
			said = true
			fmt.Fprintf(os.Stderr, "meshcast: still waiting for the other processes, for up to %v: %s\n", limit, rule)
		}
		mpi.Nap(min(max(waited/32, shortestNap), longestNap))
		return nil
	}
}
