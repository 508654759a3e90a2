package estimate

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
)

var (
	tape     = autograd.Internal(friend.Key{})
	settings = bridge.Internal(friend.Key{})
)

// Estimate is what a call would cost on a cluster.
type Estimate struct {
	Cluster Cluster `json:"cluster"`
	Seconds float64 `json:"seconds"`
	// LinkSeconds is the time of all the collectives, and ExposedSeconds that for which kernels wait for them.
	LinkSeconds    float64 `json:"collective_seconds"`
	ExposedSeconds float64 `json:"exposed_seconds"`
	// Positions counts those of a pipeline that work side by side, if any do. The first is idle for IdleSeconds.
	Positions   int     `json:"positions,omitempty"`
	IdleSeconds float64 `json:"idle_seconds,omitempty"`
	// PeakBytes is the most that the fullest rank holds, and Split what that is made of.
	PeakBytes int   `json:"peak_bytes"`
	Split     Split `json:"memory"`
	// FLOPs is the work of all the ranks. What replicas repeat counts once.
	FLOPs float64 `json:"flops"`
	// Reads counts the values that the call looked at, which were taken to be zero.
	Reads       int          `json:"reads"`
	Collectives []Collective `json:"collectives"`
	// ByModule has the kernels' time, and ByCollective the collectives'. The longest come first.
	ByModule     []Total `json:"by_module"`
	ByCollective []Total `json:"by_collective"`
	// Timeline has the kernels of neighbouring modules joined, so that there are at most a few thousand bars.
	Timeline []Bar `json:"timeline"`
	// offstage has the time of the kernels that are not in the timeline,
	// which shows only the first stage of a pipeline.
	offstage map[string]float64
}

// Split is a rank's bytes, by what they hold. Inputs and temporaries count as activations.
type Split struct {
	Parameters  int `json:"parameters"`
	Gradients   int `json:"gradients"`
	State       int `json:"optimizer_state"`
	Activations int `json:"activations"`
}

func splitOf(u usage) Split {
	return Split{u[dry.Parameter], u[dry.Gradient], u[dry.State], u[dry.Activation]}
}

func (s Split) total() int { return s.Parameters + s.Gradients + s.State + s.Activations }

// Collective has the fields of a trace's, and when it runs.
type Collective struct {
	Kind    string  `json:"kind"`
	MeshDim string  `json:"mesh_dim"`
	Bytes   int     `json:"nbytes"`
	Op      string  `json:"op"`
	Site    string  `json:"site"`
	NoRule  bool    `json:"no_rule"`
	Start   float64 `json:"start"`
	Seconds float64 `json:"seconds"`
	// Overlaps says that kernels go on meanwhile.
	Overlaps bool `json:"overlaps"`
	// Offstage says that the timeline's ranks take no part.
	Offstage bool `json:"offstage,omitempty"`
}

// Total is the time of one module's kernels, or of one kind of collective.
type Total struct {
	Name    string  `json:"name"`
	Seconds float64 `json:"seconds"`
	Count   int     `json:"count"`
	Bytes   int     `json:"nbytes"`
}

// Bar is a stretch of kernels, and the most memory that the fullest rank has during it.
type Bar struct {
	Name     string  `json:"name"`
	Backward bool    `json:"backward"`
	Start    float64 `json:"start"`
	Seconds  float64 `json:"seconds"`
	Memory   Split   `json:"memory"`
}

// Of estimates a call, and changes no tensor.
func Of(s *autograd.Scope, c *Cluster, call func(s *autograd.Scope)) *Estimate {
	defer fault.Name("estimate")
	c.Check()
	log := tape.DryRun(s, func(s *autograd.Scope, _ *dry.Log) { call(s) })
	for _, b := range log.Buffers {
		if len(b.Ranks) > c.Devices() && !c.IsMeasured() {
			fault.Raise(fault.Value, "a tensor is on %d ranks, but the cluster has %d devices",
				len(b.Ranks), c.Devices())
		}
	}
	return Simulate(log, c, true)
}

// barName has work outside any module go by the op that the user called.
func barName(place dry.Place) string { return cmp.Or(place.Module, "("+place.Within+")") }

func (e *Estimate) noteOffstage(name string, seconds float64) {
	if e.offstage == nil {
		e.offstage = map[string]float64{}
	}
	e.offstage[name] += seconds
}

func (e *Estimate) noteWork(place dry.Place, start, seconds float64, live usage) {
	bar := Bar{barName(place), place.Backward, start, seconds, splitOf(live)}
	last := len(e.Timeline) - 1
	if last >= 0 && e.Timeline[last].isFollowedBy(bar) && e.Timeline[last].Name == bar.Name {
		e.Timeline[last].absorb(bar)
	} else {
		e.Timeline = append(e.Timeline, bar)
	}
}

func (b *Bar) isFollowedBy(next Bar) bool {
	return b.Backward == next.Backward && next.Start-b.Start <= b.Seconds*(1+1e-9)
}

func (b *Bar) absorb(next Bar) {
	b.Seconds = next.Start + next.Seconds - b.Start
	if next.Memory.total() > b.Memory.total() {
		b.Memory = next.Memory
	}
}

func (e *Estimate) noteCollective(x *dry.Collective, start, seconds float64, overlaps, offstage bool) {
	e.Collectives = append(e.Collectives, Collective{
		x.Kind, x.MeshDim, x.Bytes, x.Within, x.Site, x.NoRule, start, seconds, overlaps, offstage,
	})
}

func (e *Estimate) finish() *Estimate {
	all := slices.Clip(e.Timeline)
	for _, name := range slices.Sorted(maps.Keys(e.offstage)) {
		all = append(all, Bar{Name: name, Seconds: e.offstage[name]})
	}
	e.ByModule = totals(all, func(b Bar) Total { return Total{b.Name, b.Seconds, 1, 0} })
	e.ByCollective = totals(e.Collectives, func(c Collective) Total {
		if c.MeshDim == "" {
			return Total{c.Kind, c.Seconds, 1, c.Bytes}
		}
		return Total{c.Kind + " on " + c.MeshDim, c.Seconds, 1, c.Bytes}
	})
	const mostBars = 2000
	if len(e.Timeline) <= mostBars {
		return e
	}
	bars := e.Timeline[:1]
	for _, bar := range e.Timeline[1:] {
		last := &bars[len(bars)-1]
		if bar.Start+bar.Seconds-last.Start > e.Seconds/mostBars {
			bars = append(bars, bar)
			continue
		}
		if bar.Seconds > last.Seconds {
			last.Name = bar.Name
		}
		last.absorb(bar)
	}
	e.Timeline = slices.Clip(bars)
	return e
}

func totals[T any](items []T, describe func(T) Total) (all []Total) {
	places := map[string]int{}
	for _, item := range items {
		one := describe(item)
		if i, isKnown := places[one.Name]; isKnown {
			all[i].Seconds += one.Seconds
			all[i].Count++
			all[i].Bytes += one.Bytes
		} else {
			places[one.Name] = len(all)
			all = append(all, one)
		}
	}
	slices.SortStableFunc(all, func(a, b Total) int { return cmp.Compare(b.Seconds, a.Seconds) })
	return all
}

// Encode returns an estimate or a cluster as JSON, which is how other languages hold them.
func Encode(value any) string {
	text, err := json.Marshal(value)
	if err != nil {
		fault.Raise(fault.Value, "the figures are not finite: %v", err)
	}
	return string(text)
}

// Decode is the reverse of Encode.
func Decode[T any](text string) *T {
	value := new(T)
	if err := json.Unmarshal([]byte(text), value); err != nil {
		fault.Raise(fault.Value, "the text is not what meshcast wrote: %v", err)
	}
	return value
}
