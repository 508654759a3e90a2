package job

import (
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/meshcast/meshcast/internal/fault"
)

// Call is what a process is about to do.
type Call struct {
	// Op is what the user called, and What the collective that it needs.
	Op, What string
	File     string
	Line     int
	// AnyLine lets processes come from different lines.
	AnyLine bool
	// Digest sums up what the data was made from, and Recipe how.
	Digest, Recipe uint64
}

// At says where the call was made, if that is known.
func (c *Call) At() string {
	if c.File == "" {
		return ""
	}
	return " at " + c.File + ":" + strconv.Itoa(c.Line)
}

func (c *Call) String() string { return c.Op + c.At() + " (" + c.What + ")" }

// identity is the same for calls that match. Hosts may keep a script in different folders.
func (c *Call) identity() uint64 {
	if c.AnyLine || !Checked {
		return Hash(c.What)
	}
	return Hash(c.Op + " " + filepath.Base(c.File) + ":" + strconv.Itoa(c.Line) + " " + c.What)
}

// Waiter says how to wait for other processes.
type Waiter struct {
	Interrupt *atomic.Bool
	// Turn is set for work in the background, which reserved it and will end it.
	Turn *Turn
}

// Step is one collective that a group has agreed on.
type Step struct {
	*Group
	// Digests has each member's, in the order of Processes.
	Digests []uint64
	// SameRecipe says that all members have one.
	SameRecipe bool
	waiter     Waiter
	turn       *Turn
	text       string
	flights    []flight
}

// Begin returns once every process of the group, which has this one, has made the same call.
// The caller must End the step.
func Begin(group *Group, call Call, waiter Waiter) *Step {
	s := &Step{Group: group, waiter: waiter, turn: waiter.Turn, text: call.String()}
	if s.turn == nil {
		s.turn = Reserve()
	}
	begun := false
	defer func() {
		if begun {
			return
		}
		s.End()
		if waiter.Turn == nil {
			NoteSetback()
		}
	}()
	s.turn.wait(waiter.Interrupt)
	raiseUnraised(waiter)
	checkUsable()
	mine := &note{
		kind: arrived, failures: failures, group: group.id, call: call.identity(),
		digest: call.Digest, recipe: call.Recipe, text: s.text,
	}
	tell(group.Processes, mine)
	s.agree(s.meet(mine), mine)
	begun = true
	return s
}

// meet returns each member's next note.
func (s *Step) meet(mine *note) []*note {
	notes := make([]*note, len(s.Processes))
	notes[slices.Index(s.Processes, Here.Index)] = mine
	for w := s.newWait(); ; {
		w.missing = w.missing[:0]
		for i, process := range s.Processes {
			if notes[i] == nil {
				notes[i] = next(process)
			}
			switch n := notes[i]; {
			case n == nil:
				w.missing = append(w.missing, process)
			case n.kind == failed:
				// Every member gets this note in place of an arrival, so none of them goes on.
				announceFailure(n)
				fault.Raise(n.errorKind, "%s", n.text)
			case n.group != mine.group || n.call != mine.call:
				w.disagree(process, n)
			}
		}
		if len(w.missing) == 0 && !slices.ContainsFunc(notes, func(n *note) bool { return n.group != mine.group }) {
			return notes
		}
		w.idle()
	}
}

const differentCalls = "the processes reached different collectives, but each must make the same calls in the same order"

// agree uses up the notes. After a mismatch within one group, its processes are still in line.
func (s *Step) agree(notes []*note, mine *note) {
	s.SameRecipe = !slices.ContainsFunc(notes, func(n *note) bool { return n.recipe != mine.recipe })
	for i, process := range s.Processes {
		s.Digests = append(s.Digests, notes[i].digest)
		if process != Here.Index {
			peers[process].inbox = slices.Delete(peers[process].inbox, 0, 1)
		}
	}
	if slices.ContainsFunc(notes, func(n *note) bool { return n.call != mine.call }) {
		fault.Raise(fault.Distributed, "%s:%s", differentCalls, Table(s.Processes, func(process int) string {
			return notes[slices.Index(s.Processes, process)].text
		}))
	}
}

// abandoned has the requests that never ended, and the owners of their buffers.
var abandoned []any

// End finishes the step, and reports whether its buffers are free. If data is still
// in flight the job cannot go on, and it keeps the buffers' owners for good.
func (s *Step) End(owners ...any) (free bool) {
	free = len(s.flights) == 0
	if !free {
		abandoned = append(abandoned, s.flights, owners)
		breakJob(Names([]int{Here.Index}) + " failed in the middle of " + s.text)
	}
	if s.turn.before.Load() == nil {
		_ = fault.Try(tellIfBroken)
	}
	if s.waiter.Turn == nil {
		s.turn.End()
	}
	return free
}
