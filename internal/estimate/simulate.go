package estimate

import (
	"cmp"
	"slices"

	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/schedule"
)

// simulation plays a log on a cluster.
type simulation struct {
	*Cluster
	*Estimate
	lanes
	memory
	queue []*waiting
	// pipeline is the one in progress, if any is. costs has those of one with no schedule.
	pipeline *pipelineRun
	costs    map[schedule.Action]*Cost
	// isDetailed keeps the timeline, which a search has no use for.
	isDetailed bool
}

// Simulate returns what a dry run would cost. Only with detailed set does it list its collectives and its timeline.
func Simulate(log *dry.Log, c *Cluster, detailed bool) *Estimate {
	s := play(log, c, detailed)
	last := slices.MaxFunc(s.clocks, func(a, b *clock) int { return cmp.Compare(a.end(), b.end()) })
	last.wait(last.end())
	s.Seconds, s.LinkSeconds, s.ExposedSeconds = last.now, last.onLink, last.exposed
	s.PeakBytes, s.Split = s.peak, splitOf(s.atPeak)
	return s.finish()
}

func play(log *dry.Log, c *Cluster, detailed bool) *simulation {
	s := &simulation{
		Cluster: c, Estimate: &Estimate{Cluster: *c, Reads: log.Reads},
		lanes: lanes{[]*clock{{}}, map[int]int{}}, isDetailed: detailed,
	}
	s.begin(log.Buffers)
	for _, e := range log.Events {
		switch {
		case e.Made != nil && !e.Made.Lasting && !e.Made.Computed:
			s.allocate(e.Made)
		case e.Freed != nil:
			s.drop(e.Freed)
		case e.Sync:
			s.flush(nil)
		case e.Awaits > 0:
			s.await(e.Awaits)
		case e.Kernel != nil:
			s.launch(e.Kernel)
		case e.Collective != nil:
			s.exchange(e.Collective)
		case e.Pipeline != nil:
			s.beginPipeline(e.Pipeline)
		case e.Action != nil:
			s.beginAction(*e.Action)
		case e.EndsAction:
			s.endAction()
		case e.EndsPipeline:
			s.endPipeline()
		}
	}
	s.flush(nil)
	return s
}

// await waits for a transit. A link takes them in order, so its earlier ones have ended too.
func (s *simulation) await(transit int) {
	for _, c := range s.clocksOf(0) {
		if !slices.ContainsFunc(c.arrivals, func(a arrival) bool { return a.transit == transit }) {
			continue
		}
		for ; len(c.arrivals) > 0 && c.arrivals[0].transit <= transit; c.arrivals = c.arrivals[1:] {
			c.wait(c.arrivals[0].end)
			if c.arrivals[0].source != nil {
				s.arrived(c.arrivals[0].source)
			}
		}
	}
}

func (s *simulation) launch(k *dry.Kernel) {
	s.Estimate.FLOPs += k.FLOPs
	// Every process issues every op.
	s.spend(k.Place, 0, s.Rates[perOp])
	if k.Deferrable {
		s.enqueue(k)
		return
	}
	if k.Reads == nil && k.Writes == nil {
		return
	}
	if s.hasDeadInputs() && !k.Small {
		s.flush(nil)
	} else {
		s.force(k.Reads)
	}
	for i, out := range k.Writes {
		if i < k.Replaces && len(k.Writes) == k.Replaces {
			s.replace(k.Reads[i].Buffer, out.Buffer, i > 0)
		}
		s.allocate(out.Buffer)
	}
	s.spend(k.Place, k.Stage, s.KernelSeconds(k))
}

func (s *simulation) spend(place dry.Place, stage int, seconds float64) {
	clocks := s.clocksOf(stage)
	switch {
	case !s.isDetailed || seconds == 0:
	case slices.Contains(clocks, s.shown()):
		s.noteWork(place, s.shown().now, seconds, s.live[s.fullest])
	default:
		s.noteOffstage(barName(place), seconds)
	}
	for _, c := range clocks {
		c.now += seconds
	}
}

func (s *simulation) exchange(x *dry.Collective) {
	s.flush(nil)
	clocks, seconds, start := s.clocksOf(x.From.Stage), s.CollectiveSeconds(x), 0.0
	if x.From.Stage != x.To.Stage && x.From.Stage > 0 && x.To.Stage > 0 {
		clocks = slices.Compact(slices.Concat(clocks, s.clocksOf(x.To.Stage)))
	}
	if s.crosses(x, seconds) {
		if s.isDetailed {
			s.noteCollective(x, clocks[0].now, seconds, true, false)
		}
		return
	}
	// On a CPU, the cores that would compute do the copying.
	isHidden := x.InBackground && !s.IsMeasured()
	for _, c := range clocks {
		start = max(start, c.end())
	}
	if s.isDetailed {
		s.noteCollective(x, start, seconds, isHidden, !slices.Contains(clocks, s.shown()))
	}
	for _, c := range clocks {
		// Only stages that trade with each other wait for each other.
		if x.From.Stage == 0 || x.To.Stage == 0 {
			start = c.end()
		}
		c.linkFree, c.onLink = start+seconds, c.onLink+seconds
		// Within one process, a collective ends at once.
		if x.InBackground && (isHidden || s.Devices() > 1) {
			c.arrivals = append(c.arrivals, arrival{c.linkFree, x.Source, x.Transit})
			if x.Source != nil {
				s.of(x.Source).isTravelling = true
			}
		}
		if !isHidden {
			c.wait(c.linkFree)
		}
	}
}

// waiting is a kernel in the queue of deferred work, as tensor's queue has it.
type waiting struct {
	*dry.Kernel
	// producers has, for each operand, the work that has yet to compute it.
	producers []*waiting
	isNeeded  bool
}

func (s *simulation) enqueue(k *dry.Kernel) {
	w := &waiting{Kernel: k, producers: make([]*waiting, len(k.Reads))}
	for i, in := range k.Reads {
		if in.Buffer != nil {
			s.of(in.Buffer).readers++
			w.producers[i] = s.of(in.Buffer).producer
		}
	}
	for _, out := range k.Writes {
		if out.Buffer != nil {
			s.of(out.Buffer).producer = w
		}
	}
	const queueLength, deadBytes, deadShare = 256, 16 << 20, 4
	s.queue = append(s.queue, w)
	if len(s.queue) > queueLength || s.dead > max(deadBytes, deadShare*k.Elements*max(k.Width, 1)) {
		s.flush(nil)
	}
}

func (s *simulation) force(reads []dry.Access) {
	var roots []*waiting
	for _, in := range reads {
		if in.Buffer != nil && s.of(in.Buffer).producer != nil {
			roots = append(roots, s.of(in.Buffer).producer)
		}
	}
	if roots != nil {
		s.flush(roots)
	}
}

// flush runs the roots and what they need, or with none, all that is still held.
// A result that nothing else will read is never stored.
func (s *simulation) flush(roots []*waiting) {
	for _, w := range slices.Backward(s.queue) {
		isHeld := slices.ContainsFunc(w.Writes, func(out dry.Access) bool {
			return out.Buffer == nil || !s.of(out.Buffer).isDropped
		})
		w.isNeeded = w.isNeeded || slices.Contains(roots, w) || roots == nil && isHeld
		if w.isNeeded {
			for _, producer := range w.producers {
				if producer != nil {
					producer.isNeeded = true
				}
			}
		}
	}
	var run []*waiting
	s.queue = slices.DeleteFunc(s.queue, func(w *waiting) bool {
		if w.isNeeded || roots == nil {
			run = append(run, w)
		}
		return w.isNeeded || roots == nil
	})
	s.runTogether(run)
}

func (s *simulation) runTogether(run []*waiting) {
	uses := map[*dry.Buffer]int{}
	for _, w := range run {
		for _, in := range w.Reads {
			uses[in.Buffer]++
		}
	}
	// What the pass has read or made is in the cache for the kernels that follow.
	inCache := map[*dry.Buffer]bool{}
	for _, w := range run {
		bytes := 0
		for _, in := range w.Reads {
			if in.Buffer != nil && !inCache[in.Buffer] {
				inCache[in.Buffer], bytes = true, bytes+in.Bytes
			}
		}
		for _, in := range w.Reads {
			uses[in.Buffer]--
			if in.Buffer != nil {
				s.doneReading(in.Buffer)
			}
		}
		for _, out := range w.Writes {
			if out.Buffer == nil {
				continue
			}
			held := s.of(out.Buffer)
			if held.producer == w {
				held.producer = nil
			}
			inCache[out.Buffer] = true
			if w.isNeeded && (!held.isDropped || held.readers > uses[out.Buffer]) {
				s.allocate(out.Buffer)
				bytes += out.Bytes
			}
		}
		if w.isNeeded {
			s.spend(w.Place, w.Stage, s.pass(w.Spread, s.arithmetic(w.Kernel), float64(bytes)))
		}
	}
}
