package job

import (
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/mpi"
)

const (
	// MPI's own waits spin, which starves the process that they wait for if it shares the core.
	// So a wait yields the core for this long, and then sleeps between polls.
	yieldTime      = 2 * time.Millisecond
	crowdedTime    = 50 * time.Millisecond
	shortestNap    = 50 * time.Microsecond
	longestNap     = 2 * time.Millisecond
	listenInterval = 10 * time.Millisecond
	timeForAnswers = time.Second
	probeInterval  = time.Second
)

// crowdedUntil is set when a yield lost the core to long work. A sleeper gets it back sooner.
var crowdedUntil time.Time

// wait is one spell of waiting for other processes.
type wait struct {
	*Step
	// missing has the processes that it waits for.
	missing                        []int
	since, listened, probed, asked time.Time
	// elsewhere has the calls of members that arrived for something else.
	elsewhere map[int]string
}

func (s *Step) newWait() *wait {
	now := time.Now()
	return &wait{Step: s, since: now, listened: now, probed: now}
}

func (w *wait) disagree(process int, n *note) {
	if w.elsewhere == nil {
		w.elsewhere = map[int]string{}
	}
	w.elsewhere[process] = n.text
}

// idle passes a little time, and raises an error if there is no point in waiting longer.
func (w *wait) idle() {
	now := time.Now()
	waited := now.Sub(w.since)
	checkInterrupt(w.waiter.Interrupt)
	if now.Sub(w.listened) > listenInterval {
		w.listened = now
		w.review(now)
	} else if waited < yieldTime && now.After(crowdedUntil) && (w.waiter.Turn == nil || awaited.Load() > 0) {
		mpi.Yield()
		if time.Since(now) > yieldTime {
			crowdedUntil = now.Add(crowdedTime)
		}
	} else {
		mpi.Nap(min(max(waited/32, shortestNap), longestNap))
	}
}

func (w *wait) status() string {
	if len(w.missing) == 0 {
		return w.text
	}
	return w.text + ", waiting for " + Names(w.missing)
}

// review hears from every process, answers those that ask, and gives up when it is time.
func (w *wait) review(now time.Time) {
	checkUsable()
	sendPosts()
	listenToAll()
	var gone []int
	for process := range peers {
		p := &peers[process]
		if p.asked {
			p.asked = false
			tell([]int{process}, &note{kind: answering, text: w.status()})
		}
		if p.gaveUp != nil {
			w.giveUp(p.gaveUp.text)
		}
		// Data may still be on its way from a process that has left, but an arrival cannot be.
		if p.left != nil && slices.Contains(w.missing, process) && len(p.inbox) == 0 && len(w.flights) == 0 {
			gone = append(gone, process)
		}
	}
	w.probe(now)
	limit := time.Duration(timeout.Load())
	grace := min(timeForAnswers, limit/4)
	if w.asked.IsZero() && (gone != nil || w.elsewhere != nil || now.Sub(w.since) > limit-grace-2*listenInterval) {
		w.ask(now)
	}
	if w.asked.IsZero() {
		return
	}
	overdue := now.Sub(w.asked) > grace
	switch silent := w.silent(); {
	case w.elsewhere != nil && (overdue || silent == nil):
		w.giveUp(differentCalls + ":" + w.whereabouts())
	case gone != nil && (overdue || silent == nil):
		w.giveUp(Names(gone) + " exited early, while others still need it:" + w.whereabouts())
	case overdue && silent != nil:
		w.giveUp(fmt.Sprintf("%s did not arrive within the timeout of %v (set_timeout changes it):%s",
			Names(silent), limit, w.whereabouts()))
	case overdue:
		w.giveUp(fmt.Sprintf("the processes waited for each other until the timeout of %v; each must make the same calls in the same order:%s",
			limit, w.whereabouts()))
	}
}

// probe has the library try the connections that the wait depends on, less often as it goes on.
func (w *wait) probe(now time.Time) {
	if now.Sub(w.probed) < max(probeInterval, now.Sub(w.since)/16) {
		return
	}
	w.probed = now
	awaited := w.missing
	if len(awaited) == 0 {
		awaited = w.Processes
	}
	tell(slices.DeleteFunc(slices.Clone(awaited), func(process int) bool { return peers[process].left != nil }),
		&note{kind: probing})
}

func (w *wait) ask(now time.Time) {
	w.asked = now
	for process := range peers {
		peers[process].status = ""
	}
	tell(Everyone().Processes, &note{kind: asking, text: w.status()})
}

// silent lists the processes of which nothing is known.
func (w *wait) silent() (processes []int) {
	for process := range peers {
		if w.whereabout(process) == "" {
			processes = append(processes, process)
		}
	}
	return processes
}

func (w *wait) whereabout(process int) string {
	switch p := &peers[process]; {
	case process == Here.Index:
		return w.status()
	case w.elsewhere[process] != "":
		return w.elsewhere[process]
	case p.left != nil:
		return p.left.text
	default:
		return p.status
	}
}

func (w *wait) whereabouts() string {
	return Table(Everyone().Processes, func(process int) string {
		if text := w.whereabout(process); text != "" {
			return text
		}
		return "no answer: stopped, or busy outside any collective"
	})
}

func (w *wait) giveUp(reason string) {
	breakJob(reason)
	fault.Raise(fault.Distributed, "%s", reason)
}

// watchLibrary ends the process when a call that should return at once has not within the timeout, as
// when a library keeps trying a connection that has closed. Nothing can be raised from inside such a call.
func watchLibrary() {
	const interval = 250 * time.Millisecond
	var last uint64
	// Counting ticks leaves out any time for which the process was suspended.
	var stuck time.Duration
	for range time.Tick(interval) {
		call := library.CallInProgress()
		if call == 0 || call != last {
			last, stuck = call, 0
			continue
		}
		limit := time.Duration(timeout.Load())
		stuck += interval
		if stuck-timeForAnswers > limit {
			fmt.Fprintf(os.Stderr, "meshcast: %s ends the job: a call to MPI did not return within the timeout of %v; "+
				"a connection may have closed\n", Names([]int{Here.Index}), limit)
			os.Exit(1)
		}
	}
}
