// Package parallel runs loops on a shared pool of worker goroutines.
//
// The caller always works on its own loop, so loops may nest and may start
// from many goroutines at once without deadlock.
package parallel

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/meshcast/meshcast/internal/fault"
	processes "github.com/meshcast/meshcast/internal/job"
)

// Waking a parked worker costs tens of microseconds, as much as a small matrix
// product, so workers keep looking for this long before they park.
const spinTime = 200 * time.Microsecond

// A goroutine that Python or C called is locked to its thread, where yielding costs two system calls.
const busyTime = 50 * time.Microsecond

const maxThreads = 1024

type job struct {
	body    func(int)
	tasks   int64
	claimed atomic.Int64
	stolen  atomic.Int64
	left    atomic.Int64
	failure atomic.Pointer[any]
	done    chan struct{}
}

var pool struct {
	sync.Mutex
	wake    sync.Cond
	jobs    []*job
	workers int
	posted  atomic.Uint64
	threads atomic.Int64
}

func init() {
	pool.wake.L = &pool.Mutex
	pool.threads.Store(int64(processes.Threads))
}

// Threads returns how many threads one loop may use.
func Threads() int { return int(pool.threads.Load()) }

// SetThreads sets how many threads one loop may use.
func SetThreads(n int) {
	defer fault.Name("set_num_threads")
	if n < 1 || n > maxThreads {
		fault.Raise(fault.Value, "n must be between 1 and %d, got %d", maxThreads, n)
	}
	pool.Lock()
	defer pool.Unlock()
	pool.threads.Store(int64(n))
	pool.wake.Broadcast()
}

// For calls body(0) to body(n-1), in any order and in parallel. If a call
// panics, tasks that have not started are skipped and the caller panics with
// the same value.
func For(n int, body func(task int)) {
	if n <= 1 || Threads() == 1 {
		for i := range n {
			body(i)
		}
		return
	}
	j := &job{body: body, tasks: int64(n), done: make(chan struct{})}
	j.left.Store(j.tasks)
	post(j)
	for task := 0; j.claim(); task++ {
		j.run(task)
	}
	withdraw(j)
	if !spin(func() bool { return j.left.Load() == 0 }) {
		<-j.done
	}
	if failure := j.failure.Load(); failure != nil {
		panic(*failure)
	}
}

func (j *job) claim() bool { return j.claimed.Add(1) <= j.tasks }

// work takes tasks from the end while the caller takes them from the start, so
// that in a run of similar loops each core meets the data that it has cached.
func (j *job) work() {
	for j.claim() {
		j.run(int(j.tasks - j.stolen.Add(1)))
	}
}

func (j *job) run(task int) {
	defer func() {
		if r := recover(); r != nil {
			failure := r
			j.failure.CompareAndSwap(nil, &failure)
		}
		if j.left.Add(-1) == 0 {
			close(j.done)
		}
	}()
	if j.failure.Load() == nil {
		j.body(task)
	}
}

func post(j *job) {
	pool.Lock()
	pool.jobs = append(pool.jobs, j)
	for ; pool.workers < Threads()-1; pool.workers++ {
		go worker(pool.workers)
	}
	pool.Unlock()
	pool.posted.Add(1)
	pool.wake.Broadcast()
}

func withdraw(j *job) {
	pool.Lock()
	defer pool.Unlock()
	i := slices.Index(pool.jobs, j)
	pool.jobs = slices.Delete(pool.jobs, i, i+1)
}

func worker(id int) {
	for {
		seen := pool.posted.Load()
		if j := take(id, false); j != nil {
			j.work()
		} else if id >= Threads()-1 || !spin(func() bool { return pool.posted.Load() != seen }) {
			take(id, true).work()
		}
	}
}

// take returns the oldest job with tasks left, if this worker is allowed to run.
func take(id int, wait bool) *job {
	pool.Lock()
	defer pool.Unlock()
	for {
		for _, j := range pool.jobs {
			if id < Threads()-1 && j.claimed.Load() < j.tasks {
				return j
			}
		}
		if !wait {
			return nil
		}
		pool.wake.Wait()
	}
}

// spin polls ready for at most spinTime.
func spin(ready func() bool) bool {
	for start := time.Now(); ; {
		for range 1024 {
			if ready() {
				return true
			}
		}
		if waited := time.Since(start); waited > spinTime {
			return false
		} else if waited > busyTime {
			runtime.Gosched()
		}
	}
}

// CeilDiv returns how many tasks of a size it takes to cover n items.
func CeilDiv(n, size int) int { return (n + size - 1) / size }
