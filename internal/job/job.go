// Package job is this process's place among those that a launcher started.
// Without a launcher the job has one process, which holds every rank, and MPI is never loaded.
//
// Processes work together in steps, which they take in program order. A step
// starts with each telling the others what it is about to do, so that data moves
// only between processes that agree, and so that whoever waits can say for whom.
package job

import (
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/meshcast/meshcast/internal/clib"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/mpi"
)

// Layout says which process holds which rank.
type Layout struct {
	Index, Count, RanksPerProcess int
}

// These are fixed once the package has been initialised.
var (
	// Here is the layout of this job, as this process sees it.
	Here = Layout{Count: 1, RanksPerProcess: math.MaxInt}
	// Checked says that processes compare source lines and digests.
	Checked bool
	// Seed is the same in every process, and differs from run to run.
	Seed = rand.Uint64()
	// Threads is this process's share of its host's cores.
	Threads = runtime.GOMAXPROCS(0)
	// IndexOnHost counts the processes before this one on its host.
	IndexOnHost int

	library     *mpi.Library
	world       *mpi.Comm
	collectives string
)

// ProcessOf returns the process that holds a rank.
func ProcessOf(rank int) int { return rank / Here.RanksPerProcess }

// JoinsDevices reports whether the user asked for collectives between processes' GPUs to be the GPUs' own.
func JoinsDevices() bool { return collectives == "nccl" && Here.Count > 1 }

// Library describes the MPI library in use, or is empty.
func Library() string {
	if library == nil {
		return ""
	}
	return fmt.Sprintf("%s (%s, with the ABI of %s)", library.Path, library.Version, library.ABI())
}

// SharesLibrary reports whether something else in the process started MPI, and so will end it.
func SharesLibrary() bool { return library != nil && !library.Owned() }

const defaultTimeout = 600 * time.Second

var timeout atomic.Int64

// SetTimeout sets how long a process waits for the others.
func SetTimeout(d time.Duration) { timeout.Store(int64(d)) }

// greeting is what each process tells the others at the start.
type greeting struct {
	Settings map[string]string
	Seed     uint64
	Host     string
	// Cores is the same for processes that compete for the same cores.
	Cores string
}

func agreeOnSettings() error {
	host, _ := os.Hostname()
	mine := greeting{map[string]string{}, Seed, host, fmt.Sprintf("%s %x", host, mpi.Affinity())}
	settings := [][2]string{
		{"MESHCAST_RANKS_PER_PROCESS", "1"}, {"MESHCAST_CHECKS", "1"}, {"MESHCAST_COLLECTIVES", "auto"},
	}
	for _, setting := range settings {
		mine.Settings[setting[0]] = clib.Setting(setting[0])
		if mine.Settings[setting[0]] == "" {
			mine.Settings[setting[0]] = setting[1]
		}
	}
	all, sharers := share(mine), 0
	for process, other := range all {
		for _, setting := range settings {
			if name := setting[0]; other.Settings[name] != all[0].Settings[name] {
				return fmt.Errorf("%s must be the same in every process, but it is %q in process 0 and %q in process %d",
					name, all[0].Settings[name], other.Settings[name], process)
			}
		}
		if other.Cores == mine.Cores {
			sharers++
		}
		if other.Host == host && process < Here.Index {
			IndexOnHost++
		}
	}
	Seed = all[0].Seed
	if os.Getenv("GOMAXPROCS") == "" {
		Threads = max(Threads/sharers, 1)
		// A started reshard needs a thread beside those that compute.
		runtime.GOMAXPROCS(Threads + 1)
	}
	return apply(mine.Settings)
}

func apply(settings map[string]string) error {
	ranks, err := strconv.Atoi(settings["MESHCAST_RANKS_PER_PROCESS"])
	if err != nil || ranks < 1 || ranks > math.MaxInt32 {
		return fmt.Errorf("MESHCAST_RANKS_PER_PROCESS must be a positive integer, got %q",
			settings["MESHCAST_RANKS_PER_PROCESS"])
	}
	checks := settings["MESHCAST_CHECKS"]
	if checks != "0" && checks != "1" {
		return fmt.Errorf("MESHCAST_CHECKS must be 0 or 1, got %q", checks)
	}
	collectives = settings["MESHCAST_COLLECTIVES"]
	if !slices.Contains([]string{"auto", "native", "direct", "nccl"}, collectives) {
		return fmt.Errorf("MESHCAST_COLLECTIVES must be auto, native, direct or nccl, got %q", collectives)
	}
	if collectives == "nccl" && ranks != 1 {
		return fmt.Errorf("MESHCAST_COLLECTIVES=nccl needs one rank in each process, but MESHCAST_RANKS_PER_PROCESS is %d", ranks)
	}
	if Here.Count > 1 {
		Here.RanksPerProcess, Checked = ranks, checks == "1"
	}
	return nil
}

// share returns every process's value, during start-up.
func share[T any](mine T) []T {
	encoded, err := json.Marshal(mine)
	if err != nil {
		panic(err)
	}
	step := Begin(Everyone(), Call{Op: "start-up", What: fmt.Sprintf("an exchange of %T", mine)}, Waiter{})
	defer step.End()
	all := make([]T, Here.Count)
	for process, text := range step.AllGatherBytes(encoded) {
		if err := json.Unmarshal(text, &all[process]); err != nil {
			panic(err)
		}
	}
	return all
}

// Offers returns the names that each process gives. Every process must call it, while its packages are initialised.
func Offers(names []string) [][]string {
	all := [][]string{names}
	if Here.Count > 1 && startError == nil {
		startError = fault.Try(func() { all = share(names) })
	}
	return all
}
