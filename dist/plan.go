package dist

import (
	"cmp"
	"slices"
	"sync"

	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/tensor"
)

// Problem is one call of an op, to be planned.
type Problem struct {
	// Mesh is nil if every input is dense.
	Mesh *Mesh
	// In holds each input's layout, or nil for a constant that every rank has.
	In []*Spec
	// Pinned marks the parameters among the inputs, which move only if they must.
	Pinned []bool
	// Out gives each result's shape and dtype. It is nil if only the kernel can tell.
	Out  []*Spec
	Rule Rule
	// Op and Attributes identify the call, in the same way in every process.
	Op         string
	Attributes []byte

	price price
}

// Plan says where an op's inputs must be, and where its results then are.
type Plan struct {
	In, Out []*Spec
	mesh    *Mesh
	// moves marks the inputs that are not yet in place.
	moves []bool
	// reduceNow marks results that are parts of a reduction other than a sum.
	reduceNow bool
	// roundsAddends has the kernel see the addends of a 16-bit pending sum in 16 bits.
	roundsAddends bool
	// ragged lets the kernel's results have other shapes than their boxes.
	ragged bool
	// runs has one local rank for each distinct run of the kernel, once that has been needed.
	runs     []int
	findRuns sync.Once
	// exchanged is the price of the op's own exchange.
	exchanged int

	// across marks a plan on a mesh in a job of several processes, and everywhere one that each runs whole.
	across, everywhere bool
	op                 string
	digest             uint64
}

// cost orders plans: parameters stay put, then the fewest bytes move, and then
// the earliest input keeps its layout. A pending sum that cannot pass has to be
// reduced whatever the plan, so it only breaks ties. An op's own exchange adds to the
// bytes, but does not count as communicating, so inputs that it can serve as they are stay so.
type cost struct {
	communicates, pinnedMoves, movedBytes, summedBytes int
	changed                                            []int
}

func (c cost) compare(other cost) int {
	return cmp.Or(
		cmp.Compare(c.communicates, other.communicates), cmp.Compare(c.pinnedMoves, other.pinnedMoves),
		cmp.Compare(c.movedBytes, other.movedBytes), cmp.Compare(c.summedBytes, other.summedBytes),
		slices.Compare(c.changed, other.changed))
}

// Past this many combinations, Solve improves one mesh dim at a time.
const exhaustiveLimit = 512

// Solve returns the cheapest plan. It looks at global metadata only, so every process finds the same one.
func Solve(p *Problem) *Plan {
	if p.Mesh == nil {
		return &Plan{In: p.In, Out: p.Out, moves: make([]bool, len(p.In))}
	}
	s := &solver{Problem: p}
	combinations := 1
	for dim := range p.Mesh.shape {
		s.options = append(s.options, p.options(dim))
		combinations = min(combinations*len(s.options[dim]), exhaustiveLimit+1)
	}
	choice := make([]int, len(s.options))
	if p.Mesh.Size() > fewRanks {
		// There a plan is dear to weigh, and none beats one that moves nothing.
		still := &solver{Problem: p, options: s.options, keepsInputs: true}
		still.tryAll(slices.Clone(choice), 0)
		if still.best != nil && still.bestCost.movedBytes == 0 {
			return still.finish()
		}
	}
	if combinations <= exhaustiveLimit {
		s.tryAll(choice, 0)
	} else {
		s.descend(choice)
	}
	return s.finish()
}

// StartFrom adapts a new plan to inputs that arrive in other layouts than it was solved for.
func (p *Plan) StartFrom(in []*Spec) {
	for i, spec := range in {
		p.moves[i] = spec != nil && !spec.SameLayout(p.In[i])
	}
}

// options returns the signatures worth trying on a mesh dim, all-replicated first.
func (p *Problem) options(dim int) []Signature {
	options := []Signature{{make(Placements, len(p.In)), make(Placements, len(p.Out))}}
	anySharded := slices.ContainsFunc(p.In, func(in *Spec) bool { return in != nil && in.Placements[dim].sharded })
	for _, s := range p.Rule.Signatures {
		usable := anySharded || slices.Contains(s.In, Partial())
		for i, want := range s.In {
			// A 0-d sum has been reduced already, so nothing is gained by keeping it pending.
			if in := p.In[i]; want.partial && (in == nil || in.NDim() == 0 || !in.Placements[dim].partial) {
				usable = false
			}
		}
		if usable {
			options = append(options, s)
		}
	}
	return options
}

type solver struct {
	*Problem
	options    [][]Signature
	best       *Plan
	bestCost   cost
	bestChoice []int
	// keepsInputs passes over the plans that move any.
	keepsInputs bool
}

func (s *solver) tryAll(choice []int, dim int) {
	if dim == len(choice) {
		s.try(choice)
		return
	}
	for choice[dim] = range s.options[dim] {
		if !s.keepsInputs || s.keeps(s.options[dim][choice[dim]], dim) {
			s.tryAll(choice, dim+1)
		}
	}
}

// keeps reports whether a signature has the inputs where they are on a mesh dim. A 0-d one is everywhere.
func (s *solver) keeps(signature Signature, dim int) bool {
	for i, in := range s.In {
		if in != nil && in.NDim() > 0 && in.Placements[dim] != signature.In[i] {
			return false
		}
	}
	return true
}

func (s *solver) descend(choice []int) {
	s.try(choice)
	for previous := (*Plan)(nil); previous != s.best; {
		previous = s.best
		for dim := range choice {
			copy(choice, s.bestChoice)
			for choice[dim] = range s.options[dim] {
				s.try(choice)
			}
		}
	}
}

func (s *solver) try(choice []int) {
	place := func(specs []*Spec, side func(Signature) Placements) []*Spec {
		placed := slices.Clone(specs)
		for i, spec := range specs {
			if spec != nil {
				placements := make(Placements, len(choice))
				for dim, option := range choice {
					placements[dim] = side(s.options[dim][option])[i]
				}
				placed[i] = spec.On(s.Mesh, placements)
			}
		}
		return placed
	}
	plan := &Plan{
		In:  place(s.In, func(s Signature) Placements { return s.In }),
		Out: place(s.Out, func(s Signature) Placements { return s.Out }),
	}
	replicated := slices.Max(choice) == 0
	if !replicated && s.Rule.Legal != nil && !s.Rule.Legal(plan.In, plan.Out) {
		return
	}
	c := s.costOf(plan)
	if s.price != nil {
		least := c
		least.movedBytes = 0
		if !s.wouldImprove(least) {
			return
		}
		var direct bool
		plan.exchanged, direct = s.price(plan.In, plan.Out)
		if direct {
			c.movedBytes = 0
		}
		c.movedBytes += plan.exchanged
	}
	if s.wouldImprove(c) {
		s.best, s.bestCost, s.bestChoice = plan, c, slices.Clone(choice)
	}
}

func (s *solver) wouldImprove(c cost) bool { return s.best == nil || c.compare(s.bestCost) < 0 }

// costOf leaves out the op's own exchange.
func (s *solver) costOf(plan *Plan) cost {
	c := cost{changed: make([]int, len(s.In))}
	for i, in := range s.In {
		if in == nil || in.NDim() == 0 {
			continue
		}
		hops := findRoute(in, plan.In[i]).hops
		c.changed[i] = len(hops)
		for _, h := range hops {
			switch h.kind {
			case "":
				continue
			case AllReduce, ReduceScatter:
				c.summedBytes += h.bytes
			default:
				c.movedBytes += h.bytes
				if s.Pinned[i] {
					c.pinnedMoves++
				}
			}
			c.communicates = 1
		}
	}
	return c
}

func (s *solver) finish() *Plan {
	plan := s.best
	plan.mesh = s.Mesh
	for i, in := range s.In {
		plan.moves = append(plan.moves, in != nil && !in.SameLayout(plan.In[i]))
		if in.Equal(plan.In[i]) {
			// The two then share their boxes.
			plan.In[i] = in
		}
	}
	for i, out := range plan.Out {
		for dim, p := range out.Placements {
			if p.partial && s.Rule.Reduction != tensor.Sum {
				p.reduction, plan.reduceNow = s.Rule.Reduction, true
				plan.Out[i] = out.On(out.Mesh, plan.Out[i].Placements.With(dim, p))
			}
		}
	}
	plan.across = s.Mesh.reach != nil
	if plan.across {
		plan.everywhere, plan.op, plan.digest = plan.allZeroD(), s.Op, job.Hash(s.Op+" "+string(s.Attributes))
	}
	return plan
}

// positions visits every rank the first time, which work on meta never has to.
func (p *Plan) positions() []int {
	p.findRuns.Do(p.listRuns)
	return p.runs
}

func (p *Plan) listRuns() {
	switch {
	case p.mesh == nil:
		p.runs = []int{0}
	case len(p.mesh.local) > 0 || !p.across || p.everywhere:
		p.runs = slices.Clone(p.mesh.local[:min(len(p.mesh.local), 1)])
		for _, out := range p.Out {
			p.runs = append(p.runs, out.Distinct()...)
		}
		slices.Sort(p.runs)
		p.runs = slices.Compact(p.runs)
	}
}
