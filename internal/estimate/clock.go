package estimate

import (
	"maps"
	"slices"

	"github.com/meshcast/meshcast/internal/dry"
)

// clock is the time of some ranks that do the same: one stream of kernels, and one of collectives.
type clock struct {
	// now is when the kernels so far have ended, and linkFree when the collectives have.
	now, linkFree float64
	// onLink is the time of all the collectives, and exposed that for which kernels have waited.
	onLink, exposed float64
	// arrivals has the collectives in the background that nothing has waited for yet.
	arrivals []arrival
}

type arrival struct {
	end     float64
	source  *dry.Buffer
	transit int
}

func (c *clock) wait(until float64) {
	c.exposed += max(until-c.now, 0)
	c.now = max(c.now, until)
}

func (c *clock) end() float64 { return max(c.now, c.linkFree) }

// lanes has a clock for the ranks outside any pipeline, and then one for each stage that has cores of its own.
type lanes struct {
	clocks  []*clock
	byStage map[int]int
}

// laneOf tells apart the stages that work at the same time.
func (c *Cluster) laneOf(stage int) int {
	if c.IsMeasured() {
		return (stage - 1) / max(int(c.Rates[ranksPerProcess]), 1)
	}
	return stage
}

// ForPosition returns the cluster as a pipeline's position of so many ranks finds it,
// and how many positions share its cores.
func (c *Cluster) ForPosition(ranks int) (own *Cluster, sharing int) {
	together := int(c.Rates[ranksPerProcess])
	if !c.IsMeasured() || together <= ranks {
		return c, 1
	}
	alone := *c
	alone.Rates = maps.Clone(c.Rates)
	alone.Rates[ranksPerProcess] = float64(ranks)
	return &alone, together / ranks
}

// clocksOf returns those of a stage, or for work that is on none, all.
func (s *simulation) clocksOf(stage int) []*clock {
	if s.pipeline != nil {
		return []*clock{&s.pipeline.clock}
	}
	if stage == 0 {
		return s.clocks
	}
	lane := s.laneOf(stage)
	if s.byStage[lane] == 0 {
		own := *s.clocks[0]
		own.arrivals = slices.Clone(own.arrivals)
		s.byStage[lane] = len(s.clocks)
		s.clocks = append(s.clocks, &own)
	}
	return s.clocks[s.byStage[lane]:][:1]
}

// shown returns the clock of the timeline, which for a pipeline is its first stage's.
func (s *simulation) shown() *clock {
	if s.pipeline != nil {
		return &s.pipeline.clock
	}
	return s.clocks[min(1, len(s.clocks)-1)]
}
