// Package job is this process's place among those that a launcher started.
// Without a launcher the job has one process, which holds every rank.
package job

import (
	"math"
	"sync/atomic"
	"time"
)

// Layout says which process holds which rank.
type Layout struct {
	Index, Count, RanksPerProcess int
}

// Here is the layout of this job, as this process sees it.
var Here = Layout{Count: 1, RanksPerProcess: math.MaxInt}

// ProcessOf returns the process that holds a rank.
func ProcessOf(rank int) int { return rank / Here.RanksPerProcess }

const defaultTimeout = 600 * time.Second

var timeout atomic.Int64

func init() { SetTimeout(defaultTimeout) }

// SetTimeout sets how long a process waits for the others.
func SetTimeout(d time.Duration) { timeout.Store(int64(d)) }
