package bridge

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/meshcast/meshcast/internal/friend"
)

// Action is one part of a pipeline's step: a stage's work on one micro-batch.
type Action struct {
	// Kind is "forward", "backward", or where a schedule leaves the weights' gradients until later, "weights".
	Kind              string
	Stage, Microbatch int
	// Position is the stage's place along the pipeline's mesh dim.
	Position int
	// Tick is when the schedule starts it, if each forward takes 1, and Ticks how long it takes then.
	Tick, Ticks int
	// Start and End say when this process did its part, since the process began.
	Start, End time.Duration
}

// Schedule returns the actions of pipelines so far, in order.
func (t *Trace) Schedule() []Action {
	t.lock.Lock()
	defer t.lock.Unlock()
	return slices.Clone(t.actions)
}

// TimeAction serves meshcast's own packages. It starts an action in the open traces, and returns what ends it.
func (s *Settings) TimeAction(_ friend.Key, a Action) (end func()) {
	a.Start = time.Since(clockStart)
	return func() {
		a.End = time.Since(clockStart)
		s.record(func(t *Trace) {
			if len(t.actions) < maxSpans {
				t.actions = append(t.actions, a)
			}
		})
	}
}

func (a Action) label() string { return fmt.Sprintf("%s%d", strings.ToUpper(a.Kind[:1]), a.Microbatch) }

// drawSchedule has a line for each position in the last step, or nothing if there was none.
func drawSchedule(actions []Action) string {
	const mostTicks = 96
	first := 0
	for i, a := range actions {
		if a.Tick == 0 {
			first = i
		}
	}
	var lines [][]string
	width := 0
	for _, a := range actions[first:] {
		for len(lines) <= a.Position {
			lines = append(lines, nil)
		}
		line := lines[a.Position]
		line = append(append(line, slices.Repeat([]string{"."}, max(a.Tick-len(line), 0))...), a.label())
		lines[a.Position], width = append(line, slices.Repeat([]string{"-"}, a.Ticks-1)...), max(width, len(a.label()))
	}
	var text strings.Builder
	for position, line := range lines {
		row := fmt.Sprintf("\nposition %d:", position)
		for _, cell := range line[:min(len(line), mostTicks)] {
			row += fmt.Sprintf(" %-*s", width, cell)
		}
		text.WriteString(strings.TrimRight(row, " "))
		if len(line) > mostTicks {
			text.WriteString(" and so on")
		}
	}
	return text.String()
}

// actionEvents gives each position a track, after all those of ops.
func actionEvents(actions []Action) (events []event) {
	const firstTrack = 1 << 20
	named := map[int]bool{}
	for _, a := range actions {
		if !named[a.Position] {
			named[a.Position] = true
			events = append(events, trackName(firstTrack+a.Position, fmt.Sprintf("pipeline position %d", a.Position)))
		}
		events = append(events, event{
			Name: a.label(), Category: "schedule", Phase: "X", Time: microseconds(a.Start),
			Duration: new(microseconds(a.End - a.Start)),
			Track:    firstTrack + a.Position,
			Args:     map[string]any{"kind": a.Kind, "stage": a.Stage, "microbatch": a.Microbatch},
		})
	}
	return events
}
