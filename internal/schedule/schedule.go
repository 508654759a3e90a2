// Package schedule has the orders in which a pipeline's positions work on micro-batches, as data.
//
// A stage is a run of the model's layers, and a position is a place along the pipeline's mesh dim.
// Stage s is at position s mod the number of positions.
package schedule

import (
	"cmp"
	"slices"

	"github.com/meshcast/meshcast/internal/fault"
)

// Kind is what an action does.
type Kind uint8

// Backward finds all of a stage's gradients, unless the schedule has Weights for those that no other stage waits for.
const (
	Forward Kind = iota
	Backward
	Weights
)

func (k Kind) String() string { return [...]string{"forward", "backward", "weights"}[k] }

// Action is a stage's work on one micro-batch.
type Action struct {
	Kind              Kind
	Stage, Microbatch int
}

// The schedules' names.
const (
	GPipe       = "gpipe"
	OneFOneB    = "1f1b"
	Interleaved = "interleaved"
	ZeroBubble  = "zero_bubble"
)

// Names lists them.
var Names = []string{GPipe, OneFOneB, Interleaved, ZeroBubble}

// Schedule has each position's actions, in order.
type Schedule [][]Action

// Check raises an error unless a schedule can put so many stages on the positions.
func Check(name string, stages, positions int) {
	switch {
	case !slices.Contains(Names, name):
		fault.Raise(fault.Value, "schedule must be one of %q, got %.40q", Names, name)
	case name == Interleaved && stages%positions != 0:
		fault.Raise(fault.Value,
			"split_at makes %d stages, but an interleaved schedule needs a multiple of the %d positions along the mesh dim", stages, positions)
	case name != Interleaved && stages != positions:
		fault.Raise(fault.Value,
			"split_at makes %d stages, but the mesh dim has %d positions; only the interleaved schedule gives a position several", stages, positions)
	}
}

// New returns a schedule that Check accepts.
func New(name string, stages, positions, microbatches int) Schedule {
	s := make(Schedule, positions)
	for position := range s {
		forwards, backwards, widest := inRounds(position, positions, stages/positions, microbatches)
		ahead := positions - 1 - position
		if name == GPipe {
			ahead = microbatches
		} else if stages > positions {
			ahead = 2*ahead + (stages/positions-1)*widest
		}
		s[position] = alternated(forwards, backwards, ahead)
		if name == ZeroBubble {
			s[position] = withWeights(s[position], position)
		}
	}
	return s
}

// inRounds lists a position's work. A round of micro-batches passes each of its stages before the next round starts.
// Rounds have at least a micro-batch for each position if they can, and the widest comes first.
func inRounds(position, positions, stages, microbatches int) (forwards, backwards []Action, widest int) {
	rounds := max(microbatches/positions, 1)
	widest = (microbatches + rounds - 1) / rounds
	for round, first := 0, 0; round < rounds; round++ {
		width := (microbatches + rounds - 1 - round) / rounds
		for own := range stages {
			for i := range width {
				forwards = append(forwards, Action{Forward, own*positions + position, first + i})
				backwards = append(backwards, Action{Backward, (stages-1-own)*positions + position, first + i})
			}
		}
		first += width
	}
	return forwards, backwards, widest
}

// alternated runs some forwards ahead, and from then on a backward after each.
func alternated(forwards, backwards []Action, ahead int) []Action {
	ahead = min(ahead, len(forwards))
	all := slices.Clone(forwards[:ahead])
	for i, backward := range backwards {
		if ahead+i < len(forwards) {
			all = append(all, forwards[ahead+i])
		}
		all = append(all, backward)
	}
	return all
}

// withWeights has the weights' gradients lag by some micro-batches, so that they fill the waits at the end.
// It is ZB-H1 of Qi, Wan, Huang and Lin (2023), in which no position holds more than the first does under 1F1B.
func withWeights(actions []Action, lag int) (all []Action) {
	var waiting []Action
	for _, a := range actions {
		all = append(all, a)
		if a.Kind == Backward {
			waiting = append(waiting, Action{Weights, a.Stage, a.Microbatch})
		}
		if len(waiting) > lag {
			all = append(all, waiting[0])
			waiting = waiting[1:]
		}
	}
	return append(all, waiting...)
}

// Splits reports whether the schedule has Weights.
func (s Schedule) Splits() bool {
	return slices.ContainsFunc(s[0], func(a Action) bool { return a.Kind == Weights })
}

// ForwardsOnly returns the schedule of a pass without gradients.
func (s Schedule) ForwardsOnly() Schedule {
	forwards := make(Schedule, len(s))
	for position, actions := range s {
		forwards[position] = slices.DeleteFunc(slices.Clone(actions), func(a Action) bool { return a.Kind != Forward })
	}
	return forwards
}

// Timed is an action with its place in a run.
type Timed struct {
	Action
	Position   int
	Start, End float64
}

// Ticks returns the durations for which schedules are made: a backward pass takes as long as two forward ones.
func (s Schedule) Ticks() func(Action) float64 {
	splits := s.Splits()
	return func(a Action) float64 {
		if a.Kind == Backward && !splits {
			return 2
		}
		return 1
	}
}

// Run returns all the actions in the order in which they start, if each starts as soon as it can.
// What an action sends arrives a delay after its end.
func (s Schedule) Run(duration, delay func(Action) float64) (all []Timed) {
	stages, microbatches, total := 0, 0, 0
	for _, actions := range s {
		for _, a := range actions {
			stages, microbatches, total = max(stages, a.Stage+1), max(microbatches, a.Microbatch+1), total+1
		}
	}
	// arrivals has, plus 1, when each forward's and each backward's result is there.
	arrivals := make([]float64, 2*stages*microbatches)
	arrival := func(kind Kind, stage, microbatch int) *float64 {
		return &arrivals[(int(kind)*stages+stage)*microbatches+microbatch]
	}
	done, free := make([]int, len(s)), make([]float64, len(s))
	for all = make([]Timed, 0, total); len(all) < total; {
		before := len(all)
		for position, actions := range s {
			for _, a := range actions[done[position]:] {
				ready := 1.0
				if a.Kind == Forward && a.Stage > 0 {
					ready = *arrival(Forward, a.Stage-1, a.Microbatch)
				} else if a.Kind == Backward && a.Stage < stages-1 {
					ready = *arrival(Backward, a.Stage+1, a.Microbatch)
				}
				if ready == 0 {
					break
				}
				start := max(free[position], ready-1)
				free[position] = start + duration(a)
				all = append(all, Timed{a, position, start, free[position]})
				done[position]++
				if a.Kind != Weights {
					*arrival(a.Kind, a.Stage, a.Microbatch) = free[position] + delay(a) + 1
				}
			}
		}
		if len(all) == before {
			panic("schedule: the positions wait for each other")
		}
	}
	// A later position goes first, so that an earlier one hears what it needs before it starts its own work.
	slices.SortStableFunc(all, func(a, b Timed) int {
		return cmp.Or(cmp.Compare(a.Start, b.Start), b.Position-a.Position)
	})
	return all
}

// Order is Run in Ticks, which is the order that every process follows.
func (s Schedule) Order() []Timed { return s.Run(s.Ticks(), func(Action) float64 { return 0 }) }
