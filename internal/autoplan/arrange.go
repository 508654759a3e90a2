package autoplan

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/schedule"
)

// arrangement is a way to run a trial: its cuts, its schedule and what it recomputes.
// Its figures are sums of the passages.
type arrangement struct {
	*trial
	schedule string
	// starts has the first segment of each stage, and then their count.
	starts       []int
	isRecomputed []bool
	seconds      float64
	peak         int
}

// upkeep is what a segment's parameters cost in a step: their memory with the state, that of their gradients,
// and their sums and update.
type upkeep struct {
	bytes, gradients int
	seconds          float64
}

func sumOf(all []upkeep) (total upkeep) {
	for _, each := range all {
		total = upkeep{total.bytes + each.bytes, total.gradients + each.gradients, total.seconds + each.seconds}
	}
	return total
}

func (t *trial) upkeepOf(part *segment) (own upkeep) {
	// AdamW reads four float32 numbers for each weight and writes three.
	const touched = 7
	shape, updated, summed, gathered := t.mesh.Shape(), 0, 0, 0
	for _, v := range part.parameters {
		l := t.layoutOf(v)
		bytes := values.FirstBytes(l.of(v, t.mesh))
		own.bytes += bytes
		if !v.needsGrad {
			continue
		}
		// A narrow weight has a wide copy beside its two moments.
		wide, sharing := bytes/v.spec.DType.Size()*v.spec.DType.Compute().Size(), 1
		state := map[bool]int{false: 2, true: 3}[wide > bytes] * wide
		if t.stage > 0 && l.at(t.data) == replicate {
			sharing, summed, gathered = shape[t.data], summed+wide, gathered+bytes
		}
		own.bytes, own.gradients, updated = own.bytes+state/sharing, own.gradients+wide, updated+wide/sharing
	}
	own.seconds = t.cluster.StreamSeconds(dry.Spread{}, float64(touched*updated))
	if summed > 0 {
		moving := func(kind dist.CollectiveKind, bytes int) float64 {
			return t.cluster.CollectiveSeconds(&dry.Collective{
				Kind: string(kind), Bytes: bytes, Reads: bytes, Writes: bytes,
				Ranks: shape[t.data], Stride: t.stride(t.data),
			})
		}
		own.seconds += moving(dist.ReduceScatter, summed) + moving(dist.AllGather, gathered)
	}
	return own
}

// partition cuts weights into runs, none empty, so that the heaviest is as light as it can be.
// It returns where each starts, and the end.
func partition(weights []float64, parts int) []int {
	sums := make([]float64, len(weights)+1)
	for i, weight := range weights {
		sums[i+1] = sums[i] + weight
	}
	// needed has how many runs within a bound the first so many weights need.
	needed := make([]int, len(sums))
	suffices := func(bound float64) bool {
		for first, end := 0, 1; end < len(sums); end++ {
			for sums[end]-sums[first] > bound {
				first++
			}
			if first == end {
				return false
			}
			needed[end] = needed[first] + 1
		}
		return needed[len(weights)] <= parts
	}
	low, bound := 0.0, sums[len(weights)]
	for range 40 {
		if middle := (low + bound) / 2; suffices(middle) {
			bound = middle
		} else {
			low = middle
		}
	}
	suffices(bound)
	starts := make([]int, parts+1)
	starts[parts] = len(weights)
	// Each run comes as near to the mean of those that are left as the bound allows.
	for part := parts - 1; part > 0; part-- {
		end, least := starts[part+1], math.Inf(1)
		for first := end - 1; first >= part && sums[end]-sums[first] <= bound; first-- {
			off := math.Abs(sums[end] - sums[first] - sums[end]/float64(part+1))
			if needed[first] <= part && off <= least {
				starts[part], least = first, off
			}
		}
	}
	return starts
}

// arrange returns a trial's quickest arrangement within a limit that takes less than a bound, or nil.
// With a limit of 0, it returns the one with the least peak.
func (f *search) arrange(t *trial, limit, bound float64) (best *arrangement) {
	fits := false
	var times, sizes []float64
	for i, p := range t.passages(false) {
		times = append(times, p.efforts[schedule.Forward].seconds+
			p.efforts[schedule.Backward].seconds+p.efforts[schedule.Weights].seconds)
		sizes = append(sizes, float64(t.upkeeps[i].bytes+t.upkeeps[i].gradients))
	}
	try := func(name string, stages int) {
		// Stages take equally long, unless that leaves one with too many parameters.
		for _, weights := range [][]float64{times, sizes} {
			f.priced.Add(1)
			a := &arrangement{
				trial: t, schedule: name, starts: partition(weights, stages), isRecomputed: make([]bool, len(weights)),
			}
			order := schedule.New(name, stages, t.positions, a.sample())
			if f.fit(a, order, limit) {
				// A gain that is too small to trust does not pay for a less usual schedule.
				fits, a.seconds = true, a.time(order, bound)
				if a.seconds < bound {
					best, bound = a, 0.995*a.seconds
				}
				return
			}
			if limit == 0 && (best == nil || a.peak < best.peak) {
				best = a
			}
		}
	}
	try(schedule.OneFOneB, t.positions)
	if t.positions > 1 && fits {
		try(schedule.ZeroBubble, t.positions)
		for each := 2; each*t.positions <= len(times); each += 1 + each/4 {
			try(schedule.Interleaved, each*t.positions)
		}
	}
	return best
}

// sample is how many micro-batches are scheduled.
// Each further one adds the time of the busiest position, and no memory.
func (a *arrangement) sample() int { return min(a.microbatches, 4*a.positions) }

// effortOf returns that of an action.
// One of Backward includes the weights' gradients, unless the schedule has them apart.
func (a *arrangement) effortOf(kind schedule.Kind, stage int) (total effort) {
	first, end := a.starts[stage], a.starts[stage+1]
	// Nothing waits for the first stage, which so leaves all for later.
	isApart := a.schedule == schedule.ZeroBubble && stage > 0
	if a.schedule == schedule.ZeroBubble && stage == 0 && kind == schedule.Backward {
		return total
	}
	for i := range end - first {
		at := end - 1 - i
		if kind == schedule.Forward {
			at = first + i
		}
		efforts := &a.passages(a.isRecomputed[at])[at].efforts
		if kind == schedule.Forward || isApart {
			total = total.then(efforts[kind])
		} else {
			total = total.then(efforts[schedule.Backward]).then(efforts[schedule.Weights])
		}
	}
	return total
}

// lastKind is that of a stage's last action for a micro-batch.
func (a *arrangement) lastKind() schedule.Kind {
	if a.schedule == schedule.ZeroBubble {
		return schedule.Weights
	}
	return schedule.Backward
}

// effortsOf fills in, by stage and kind, those of a position's actions.
// The last for a micro-batch frees all that the others keep.
func (a *arrangement) effortsOf(position int, all [][3]effort) {
	last := a.lastKind()
	for stage := position; stage < len(all); stage += a.positions {
		kept := 0
		for kind := schedule.Forward; kind <= last; kind++ {
			all[stage][kind] = a.effortOf(kind, stage)
			kept += all[stage][kind].kept
		}
		all[stage][last].kept -= kept
	}
}

// segmentsOf lists a position's, and sums their upkeep.
func (a *arrangement) segmentsOf(position int) (own []int, total upkeep) {
	var upkeeps []upkeep
	for stage := position; stage+1 < len(a.starts); stage += a.positions {
		for i := a.starts[stage]; i < a.starts[stage+1]; i++ {
			own = append(own, i)
			upkeeps = append(upkeeps, a.upkeeps[i])
		}
	}
	return own, sumOf(upkeeps)
}

// fit recomputes as few of each position's first segments as it needs to, and reports whether all positions then fit.
func (f *search) fit(a *arrangement, order schedule.Schedule, limit float64) bool {
	efforts := make([][3]effort, len(a.starts)-1)
	for position, actions := range order {
		own, lasting := a.segmentsOf(position)
		own = slices.DeleteFunc(own, func(i int) bool { return len(f.segments[i].blocks) == 0 })
		peak := func() int {
			a.effortsOf(position, efforts)
			var run effort
			for _, action := range actions {
				run = run.then(efforts[action.Stage][action.Kind])
			}
			// The gradients count from the start.
			// That leaves room for what the passages miss, and so saves a second verdict.
			return lasting.bytes + lasting.gradients + run.crest
		}
		if float64(lasting.bytes+lasting.gradients) > limit && limit > 0 {
			return false
		}
		for ; len(own) > 0 && (limit == 0 || float64(peak()) > limit); own = own[1:] {
			a.isRecomputed[own[0]] = true
		}
		a.peak = max(a.peak, peak())
		if float64(a.peak) > limit && limit > 0 {
			return false
		}
	}
	return limit > 0
}

// time returns that of a step, or if that is plainly not below a bound, the bound.
func (a *arrangement) time(order schedule.Schedule, bound float64) (seconds float64) {
	efforts, tails := make([][3]effort, len(a.starts)-1), make([]float64, a.positions)
	var busiest, inTurns float64
	slowed := float64(min(a.sharing, a.positions))
	for position := range order {
		a.effortsOf(position, efforts)
		busy := 0.0
		for stage := position; stage < len(efforts); stage += a.positions {
			for _, e := range efforts[stage] {
				busy += e.seconds
			}
		}
		_, lasting := a.segmentsOf(position)
		whole := busy*float64(a.microbatches) + lasting.seconds
		tails[position], busiest, inTurns = slowed*lasting.seconds, max(busiest, slowed*busy), inTurns+whole
		if whole >= bound {
			return bound
		}
	}
	if a.sharing >= a.positions {
		return inTurns
	}
	duration := func(action schedule.Action) float64 { return slowed * efforts[action.Stage][action.Kind].seconds }
	delay := func(action schedule.Action) float64 {
		from := action.Stage
		if action.Kind != schedule.Forward {
			from--
		}
		if from < 0 || from+1 == len(efforts) {
			return 0
		}
		rank := func(stage int) int { return stage % a.positions * a.stride(a.dim) }
		return a.cluster.SendSeconds(rank(from), rank(from+1), a.passages(false)[a.starts[from+1]-1].sent)
	}
	for _, action := range order.Run(duration, delay) {
		seconds = max(seconds, action.End+tails[action.Position])
	}
	return seconds + busiest*float64(a.microbatches-a.sample())
}
