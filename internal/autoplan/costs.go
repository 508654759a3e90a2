package autoplan

import (
	"encoding/binary"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/estimate"
	"github.com/meshcast/meshcast/internal/fault"
)

// cost is what adds up along the graph: time, forward and backward, and the bytes that are kept for the step.
type cost struct{ seconds, bytes float64 }

func (c cost) plus(other cost) cost { return cost{c.seconds + other.seconds, c.bytes + other.bytes} }

// outcome is what an op does with operands in some layouts.
// The runtime's own planner decides that, so a plan can bring it about.
type outcome struct {
	cost
	results []layout
	// operands has the layouts after any pending sums are reduced, which later ops then find done.
	operands []layout
	// pending has, for each operand, a bit for each mesh dim on which its gradient is left a pending sum.
	pending []uint8
}

// costs finds them by running single ops in a dry run that stays open.
type costs struct {
	*graph
	cluster *estimate.Cluster
	mesh    *dist.Mesh
	shape   []int
	scope   *autograd.Scope
	log     *dry.Log
	// outcomes has nil for what the op refuses.
	outcomes map[string]*outcome
	moves    map[move]float64
	key      []byte
}

type move struct {
	shape    uint64
	from, to layout
}

// spent returns the cost of what the dry run has done since it was last restarted.
func (c *costs) spent() (total cost) {
	for _, e := range c.log.Events {
		if e.Kernel != nil {
			total.seconds += c.cluster.KernelSeconds(e.Kernel)
		} else if e.Collective != nil {
			total.seconds += c.cluster.CollectiveSeconds(e.Collective)
		}
	}
	return total
}

func (c *costs) absent(s *autograd.Scope, spec *dist.Spec) *autograd.Tensor {
	return s.Wrap(values.Absent(spec, nil))
}

// moving returns the time of a reshard, without its gradient.
func (c *costs) moving(v *value, from, to layout) float64 {
	key := move{values.HashOf(v.spec), from & placementBits, to & placementBits}
	seconds, isKnown := c.moves[key]
	if !isKnown && key.from != key.to {
		s := c.scope.Inner("")
		defer s.Close()
		c.log.Restart()
		s.MoveLike(c.absent(s, key.from.of(v, c.mesh)), key.to.of(v, c.mesh))
		seconds = c.spent().seconds
		c.moves[key] = seconds
	}
	return seconds
}

// resharding returns the cost of a move and of its gradient's way back.
func (c *costs) resharding(v *value, from, to layout) cost {
	total := cost{seconds: c.moving(v, from, to)}
	if total.seconds > 0 && c.trains {
		total.bytes = float64(values.FirstBytes(to.of(v, c.mesh)))
	}
	if c.trains && v.needsGrad {
		total.seconds += c.moving(v, to.reduced(), from.reduced())
	}
	return total
}

// summing returns the time to all-reduce a tensor along a mesh dim.
func (c *costs) summing(v *value, l layout, dim int) float64 {
	return c.moving(v, l.reduced().with(dim, partial), l.reduced())
}

// holding returns the cost of a parameter, apart from its uses: its memory, and its update.
func (c *costs) holding(v *value, l layout) cost {
	spec := l.of(v, c.mesh)
	bytes := float64(values.FirstBytes(spec))
	if !c.trains || !v.needsGrad {
		return cost{bytes: bytes}
	}
	// AdamW reads four float32 numbers for each weight and writes three, and keeps two.
	const touched, kept = 28, 8
	elements := bytes / float64(spec.DType.Size())
	_, spread := values.ShareOf([]*dist.Spec{spec})
	own := cost{c.cluster.StreamSeconds(spread, touched*elements), 2*bytes + kept*elements}
	if ranks := float64(c.shape[0]); l.at(0) == replicate && ranks > 1 {
		// A stage may share out the update, and then gathers the weights. At stage 3 it shares out all the memory.
		own = cost{min(own.seconds, own.seconds/ranks+c.summing(v, l, 0)/2), own.bytes / ranks}
	}
	return own
}

// of returns the outcome of a node, or nil if its op refuses the layouts.
func (c *costs) of(n *node, operands []layout) *outcome {
	c.key = binary.AppendUvarint(c.key[:0], uint64(n.kind)) //nolint:gosec // It counts from 0.
	for _, l := range operands {
		c.key = binary.LittleEndian.AppendUint32(c.key, uint32(l.bare()))
	}
	if known, isKnown := c.outcomes[string(c.key)]; isKnown {
		return known
	}
	key, bare := string(c.key), make([]layout, len(operands))
	for i, l := range operands {
		bare[i] = l.bare()
	}
	var found *outcome
	if fault.Try(func() { found = c.run(n, bare) }) != nil {
		found = nil
	}
	c.outcomes[key] = found
	return found
}

func (c *costs) run(n *node, layouts []layout) *outcome {
	s := c.scope.Inner("")
	defer s.Close()
	s.NoGrad = !c.trains || n.isOutsideGraph
	operands := make([]*autograd.Tensor, len(layouts))
	var leaves []*autograd.Tensor
	for i, v := range n.operands {
		if same := slices.Index(n.operands, v); same < i {
			operands[i] = operands[same]
			continue
		}
		operands[i] = c.absent(s, layouts[i].of(v, c.mesh))
		if v.needsGrad && !s.NoGrad {
			operands[i].SetRequiresGrad(true)
			leaves = append(leaves, operands[i])
		}
		// The planner moves a parameter last.
		tape.Pin(operands[i], map[bool]uint8{true: 1}[v.weight != nil])
	}
	c.log.Restart()
	results := n.apply(s, operands)
	if reduced := c.afterSums(n, operands, layouts); reduced != nil {
		return reduced
	}
	found := &outcome{operands: layouts, pending: make([]uint8, len(layouts))}
	var roots, seeds []*autograd.Tensor
	for _, t := range results {
		found.results = append(found.results, layoutOf(t.Spec()))
		if t.RequiresGrad() {
			roots = append(roots, t)
		}
	}
	for _, b := range c.log.Buffers {
		if c.trains && !b.Lasting && !b.IsFreed() {
			found.bytes += float64(b.Bytes)
		}
	}
	for _, t := range roots {
		seeds = append(seeds, c.absent(s, t.Spec().On(t.Spec().Mesh, t.Spec().Placements.Reduced())))
	}
	if roots != nil {
		for i, grad := range s.Grad(roots, leaves, seeds, autograd.GradOptions{AllowUnused: true}) {
			at := slices.Index(operands, leaves[i])
			for dim := 0; grad != nil && dim < len(grad.Spec().Placements); dim++ {
				if grad.Spec().Placements[dim].IsPartial() && layouts[at].at(dim) != partial {
					found.pending[at] |= 1 << dim
				}
			}
		}
	}
	found.seconds = c.spent().seconds
	return found
}

// afterSums returns, if the op has reduced a pending sum, the outcome of that reduction and of the op on its result.
func (c *costs) afterSums(n *node, operands []*autograd.Tensor, layouts []layout) *outcome {
	after := slices.Clone(layouts)
	for i, t := range operands {
		data := t.Value()
		if sum := values.KnownSum(data); sum != nil {
			after[i] = layoutOf(sum)
		}
		data.Release()
	}
	if slices.Equal(after, layouts) {
		return nil
	}
	rest := c.of(n, after)
	if rest == nil {
		fault.Raise(fault.Value, "the op refuses its operands once they are summed")
	}
	whole := *rest
	for i, v := range n.operands {
		if slices.Index(n.operands, v) == i {
			whole.cost = whole.plus(c.resharding(v, layouts[i], after[i]))
		}
	}
	return &whole
}
