package estimate

import (
	"slices"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/schedule"
)

// A pipeline's actions are priced one after another, and then put where their schedule has them.

// Cost is what one action takes.
type Cost struct {
	Seconds float64
	// Delay is how long what it sends to another stage is on its way.
	Delay float64
	// Kept is the memory that it leaves, and Crest the most that it adds meanwhile,
	// on the first rank of the first mesh.
	Kept, Crest int

	flops, onLink, exposed float64
	// gains and crests are Kept and Crest for each mesh.
	gains, crests []usage
	bars          []Bar
	collectives   []Collective
}

// pipelineRun is a pipeline while its events are played.
type pipelineRun struct {
	*dry.Pipeline
	clock
	costs map[schedule.Action]*Cost
	// atStart has the memory before it. The rest is as the action in progress found it.
	atStart     []usage
	action      schedule.Action
	before      clock
	live        []usage
	flops       float64
	bars        []Bar
	collectives []Collective
}

func (s *simulation) beginPipeline(p *dry.Pipeline) {
	s.flush(nil)
	s.pipeline = &pipelineRun{Pipeline: p, costs: map[schedule.Action]*Cost{}, atStart: slices.Clone(s.live)}
}

func (s *simulation) beginAction(a schedule.Action) {
	r := s.pipeline
	r.action, r.before, r.live = a, r.clock, slices.Clone(s.live)
	r.flops, r.bars, r.collectives = s.Estimate.FLOPs, s.Timeline, s.Collectives
	s.Timeline, s.Collectives, s.crests, r.costs[a] = nil, nil, slices.Clone(s.live), &Cost{}
}

func (s *simulation) endAction() {
	s.flush(nil)
	r := s.pipeline
	c := r.costs[r.action]
	c.Seconds = r.now - r.before.now
	c.onLink = r.onLink - r.before.onLink
	c.exposed = r.exposed - r.before.exposed
	c.flops = s.Estimate.FLOPs - r.flops
	for i, was := range r.live {
		c.gains, c.crests = append(c.gains, s.live[i].less(was)), append(c.crests, s.crests[i].less(was))
	}
	c.Kept, c.Crest, c.bars, c.collectives = c.gains[0].total(), c.crests[0].total(), s.Timeline, s.Collectives
	for i := range c.bars {
		c.bars[i].Start -= r.before.now
	}
	for i := range c.collectives {
		c.collectives[i].Start -= r.before.now
	}
	s.Estimate.FLOPs, s.Timeline, s.Collectives, s.crests = r.flops, r.bars, r.collectives, nil
}

// crosses reports whether a collective is a send between a pipeline's stages, which holds up neither.
// It notes the delay.
func (s *simulation) crosses(x *dry.Collective, seconds float64) bool {
	r := s.pipeline
	if r == nil || x.Kind != string(dist.SendRecv) || x.From.Stage == x.To.Stage || !x.InBackground {
		return false
	}
	sender := r.action
	// The first micro-batch fetches what it needs, and later ones send it ahead.
	if own := r.Stages[sender.Stage%len(r.Stages)]; sender.Kind == schedule.Forward && x.To.Stage == own {
		sender.Stage--
	}
	if c := r.costs[sender]; c != nil {
		c.Delay += seconds
	}
	return true
}

func (s *simulation) endPipeline() {
	r := s.pipeline
	s.pipeline = nil
	if r.Schedule == nil {
		s.costs = r.costs
		return
	}
	for _, a := range r.arrivals {
		if a.source != nil {
			s.arrived(a.source)
		}
	}
	costOf := func(a schedule.Action) *Cost {
		a.Microbatch = r.Like[a.Microbatch]
		return r.costs[a]
	}
	clocks, start := make([]*clock, len(r.Stages)), 0.0
	for position, stage := range r.Stages {
		clocks[position] = s.clocksOf(stage)[0]
		start = max(start, clocks[position].now)
	}
	lanes, order := len(slices.Compact(slices.Clone(clocks))), r.Schedule.Order()
	timed := order
	if lanes > 1 {
		s.Positions = max(s.Positions, lanes)
		// Positions that share cores take turns.
		slowed := float64(len(clocks)) / float64(lanes)
		timed = r.Schedule.Run(func(a schedule.Action) float64 { return slowed * costOf(a).Seconds },
			func(a schedule.Action) float64 { return costOf(a).Delay })
	}
	starts := map[schedule.Action]float64{}
	for _, a := range timed {
		c, own := costOf(a.Action), clocks[a.Position]
		if wait := start + a.Start - own.now; lanes > 1 && wait > 0 {
			own.now += wait
			if own == s.shown() {
				s.IdleSeconds += wait
			}
		}
		starts[a.Action], own.now = own.now, own.now+c.Seconds
		own.onLink, own.exposed, s.Estimate.FLOPs = own.onLink+c.onLink, own.exposed+c.exposed, s.Estimate.FLOPs+c.flops
	}
	live := r.atStart
	for _, a := range order {
		c := costOf(a.Action)
		for i := range live {
			s.noteLive(i, live[i].plus(c.crests[i]))
			live[i] = live[i].plus(c.gains[i])
		}
		if s.isDetailed {
			s.noteAction(c, starts[a.Action], clocks[a.Position] == s.shown(), live[s.fullest])
		}
	}
}

func (s *simulation) noteAction(c *Cost, start float64, isShown bool, live usage) {
	for _, x := range c.collectives {
		x.Start, x.Offstage = x.Start+start, !isShown
		s.Collectives = append(s.Collectives, x)
	}
	for _, bar := range c.bars {
		bar.Start += start
		if !isShown {
			s.noteOffstage(bar.Name, bar.Seconds)
			continue
		}
		if full := splitOf(live); full.total() > bar.Memory.total() {
			bar.Memory = full
		}
		s.Timeline = append(s.Timeline, bar)
	}
}

// Costs returns those of the actions in a log whose only pipeline has no schedule.
func Costs(log *dry.Log, c *Cluster) map[schedule.Action]*Cost { return play(log, c, false).costs }
