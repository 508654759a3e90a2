package autoplan

import (
	"cmp"
	"encoding/binary"
	"slices"
)

// The solver eliminates the choices in the order of the graph. What is left of them at any node is the layouts of the
// tensors that later nodes read, so only the cheapest way to each such frontier is kept. That is exact until there
// are more frontiers than the beam holds.

// choices has a layout for each parameter and input, and for the result of each gate that moves its tensor.
type choices map[*value]layout

type decision struct {
	earlier *decision
	node    int
	layouts []layout
}

type state struct {
	cost
	// frontier has the layout of each live value.
	frontier []layout
	decided  *decision
	// script has what was chosen at each node of a block, for the blocks that repeat it.
	// They have cost so much since the last began.
	script    map[int][]layout
	blockCost cost
}

// stage is what the solver knows of a node.
type stage struct {
	*node
	// fresh has the parameters and inputs that it reads first, which are put after the frontier. Then come its results.
	fresh []*value
	// operandsAt and kept have places in that list.
	operandsAt, kept []int
}

type solver struct {
	*costs
	stages []stage
	// price is the seconds that a byte is worth.
	price float64
	beam  int
	// isLate is asked between nodes.
	isLate  func() bool
	options map[uint64][]layout
	// With a base, the layouts may differ from that one's only in the parameters and the gates,
	// and on the mesh dim that is free.
	base *candidate
	free int
}

// keep is the choice at a gate that moves nothing.
const keep layout = 1 << 31

func stagesOf(g *graph) (stages []stage) {
	var live []*value
	for i, n := range g.nodes {
		st := stage{node: n}
		for _, v := range n.operands {
			if v.role != computed && v.first == i && !slices.Contains(st.fresh, v) {
				st.fresh = append(st.fresh, v)
			}
		}
		// A bias follows its matrix, and so comes after it.
		slices.SortStableFunc(st.fresh, func(a, b *value) int {
			return cmp.Compare(min(b.spec.NDim(), 2), min(a.spec.NDim(), 2))
		})
		all := slices.Concat(live, st.fresh, n.results)
		for _, v := range n.operands {
			st.operandsAt = append(st.operandsAt, slices.Index(all, v))
		}
		live = nil
		for at, v := range all {
			if v.last > i {
				live = append(live, v)
				st.kept = append(st.kept, at)
			}
		}
		stages = append(stages, st)
	}
	return stages
}

func (s *solver) weigh(c cost) float64 { return c.seconds + s.price*c.bytes }

// domain returns the layouts that a fresh value may take, given those of the values before it.
func (s *solver) domain(st *stage, v *value, known []layout) []layout {
	switch {
	case s.base != nil && v.role == input:
		return []layout{s.base.layoutOf(v)}
	case v.spec.IsDist() || v.role == constant:
		return []layout{layoutOf(v.spec)}
	case v.role == parameter && v.spec.NDim() < 2:
		weights, _ := st.matrix()
		if at := slices.Index(st.operands, weights); at >= 0 && st.operandsAt[at] < len(known) {
			return []layout{st.biasLayout(v, known[st.operandsAt[at]])}
		}
		return []layout{0}
	}
	// The filters of a convolution are cut by channel only, and an image up to its rows.
	axes := map[role]int{parameter: 2, input: 3}[v.role]
	if v.spec.NDim() == 3 {
		axes = 3
	}
	if s.base != nil {
		return slices.DeleteFunc(cuts(v.spec, s.shape, axes), func(l layout) bool {
			return l.with(s.free, replicate) != s.base.layoutOf(v).with(s.free, replicate).on(s.shape)
		})
	}
	key := values.HashOf(v.spec) + uint64(axes) //nolint:gosec // It is 2 or 3.
	if s.options[key] == nil {
		s.options[key] = cuts(v.spec, s.shape, axes)
	}
	return s.options[key]
}

// biasLayout cuts a vector wherever the node's matrix is cut by its features.
func (n *node) biasLayout(bias *value, ofMatrix layout) (l layout) {
	weights, features := n.matrix()
	for dim := range mostMeshDims {
		if features >= 0 && bias.spec.NDim() == 1 && bias.spec.Shape[0] == weights.spec.Shape[features] &&
			ofMatrix.at(dim) == firstShard+features {
			l = l.with(dim, firstShard)
		}
	}
	return l
}

// alternatives lists what can be chosen at a node: a layout for each fresh value, and last, a gate's target.
func (s *solver) alternatives(st *stage, from *state) [][]layout {
	all := [][]layout{nil}
	for _, v := range st.fresh {
		var next [][]layout
		for _, chosen := range all {
			// An op with many parameters, such as a join of them, gives the later ones no choice.
			options := s.domain(st, v, slices.Concat(from.frontier, chosen))
			for _, l := range options[:max(min(len(options), 4*s.beam/len(all)), 1)] {
				next = append(next, append(slices.Clip(chosen), l))
			}
		}
		all = next
	}
	if st.module == "" {
		return all
	}
	var next [][]layout
	for _, chosen := range all {
		arriving, v := slices.Concat(from.frontier, chosen)[st.operandsAt[0]], st.operands[0]
		targets := []layout{keep}
		for dim, ranks := range s.shape {
			for p := 0; ranks > 1 && (s.base == nil || dim == s.free) && p < firstShard+min(v.spec.NDim(), 4); p++ {
				l := arriving.reduced().with(dim, p)
				isLegal := p == replicate || p >= firstShard && l.fits(v.spec, s.shape, p-firstShard)
				if isLegal && l != arriving&placementBits && !slices.Contains(targets, l) {
					targets = append(targets, l)
				}
			}
		}
		for _, l := range targets {
			next = append(next, append(slices.Clip(chosen), l))
		}
	}
	return next
}

// advance returns the state after a node, or false if its op refuses the layouts.
func (s *solver) advance(i int, from *state, chosen []layout) (state, bool) {
	st, next := &s.stages[i], *from
	all := append(append(make([]layout, 0, len(from.frontier)+len(st.fresh)+len(st.results)), from.frontier...),
		chosen[:len(st.fresh)]...)
	for j, v := range st.fresh {
		if v.role == parameter {
			next.cost = next.plus(s.holding(v, chosen[j]))
		}
	}
	if st.op == nil {
		all = append(all, s.pass(st, &next, all[st.operandsAt[0]], chosen[len(st.fresh):]))
	} else {
		var few [8]layout
		operands := few[:0]
		for _, at := range st.operandsAt {
			operands = append(operands, all[at])
		}
		found := s.of(st.node, operands)
		if found == nil {
			return next, false
		}
		next.cost = next.plus(found.cost)
		for j, at := range st.operandsAt {
			if all[at].bare() != found.operands[j] {
				all[at] = found.operands[j]
			}
			all[at] = s.sumGradient(&next, st.operands[j], all[at], found.pending[j])
		}
		all = append(all, found.results...)
	}
	for j, at := range st.kept {
		all[j] = all[at]
	}
	next.frontier = all[:len(st.kept)]
	if len(chosen) > 0 {
		next.decided = &decision{from.decided, i, chosen}
	}
	return next, true
}

// pass takes a tensor through a gate, and returns its layout inside.
func (s *solver) pass(st *stage, next *state, arriving layout, target []layout) layout {
	if len(target) == 0 || target[0] == keep {
		return arriving
	}
	inside := target[0]
	next.cost = next.plus(s.resharding(st.operands[0], arriving, inside))
	for dim := range s.shape {
		if arriving.at(dim) >= firstShard && inside.at(dim) == replicate {
			inside |= scatters << dim
		}
	}
	return inside
}

// sumGradient counts the reduction of a gradient once, however many ops add to it.
func (s *solver) sumGradient(next *state, v *value, l layout, pending uint8) layout {
	for dim := 0; pending>>dim != 0; dim++ {
		if pending&(1<<dim) == 0 || l&(summed<<dim) != 0 {
			continue
		}
		seconds := s.summing(v, l, dim)
		if l&(scatters<<dim) != 0 || v.weight != nil && dim == 0 {
			// A reduce-scatter is half an all-reduce.
			seconds /= 2
		}
		next.seconds, l = next.seconds+seconds, l|summed<<dim
	}
	return l
}

// solve returns the cheapest choices, or nil if there are none or the time is up.
func (s *solver) solve() (choices, cost) {
	states, repeats := []state{{}}, s.repeats()
	for i := 0; i < len(s.stages) && len(states) > 0; {
		if s.isLate() {
			return nil, cost{}
		}
		// The first of a run of blocks may differ from the rest, which all do as the second does.
		if len(repeats) > 0 && repeats[0][2].first == i {
			states, i, repeats = s.repeat(states, repeats[0]), repeats[0][len(repeats[0])-1].end, repeats[1:]
			continue
		}
		states, i = s.branch(states, i), i+1
	}
	if len(states) == 0 {
		return nil, cost{}
	}
	for i := range states {
		states[i].cost = states[i].plus(s.leftOver(&states[i]))
	}
	best := slices.MinFunc(states, func(a, b state) int { return cmp.Compare(s.weigh(a.cost), s.weigh(b.cost)) })
	return s.chosen(best.decided), best.cost
}

// leftOver returns the cost of reducing the results that are still pending sums.
func (s *solver) leftOver(end *state) (total cost) {
	var live []*value
	for _, st := range s.stages {
		for _, v := range slices.Concat(st.fresh, st.results) {
			if v.last == len(s.stages) {
				live = append(live, v)
			}
		}
	}
	for i, v := range live {
		total.seconds += s.moving(v, end.frontier[i], end.frontier[i].reduced())
	}
	return total
}

func (s *solver) branch(states []state, i int) (next []state) {
	places, key := map[string]int{}, []byte(nil)
	for j := range states {
		for _, chosen := range s.alternatives(&s.stages[i], &states[j]) {
			after, isLegal := s.advance(i, &states[j], chosen)
			if !isLegal {
				continue
			}
			key = key[:0]
			for _, l := range after.frontier {
				key = binary.LittleEndian.AppendUint32(key, uint32(l))
			}
			if at, isKnown := places[string(key)]; !isKnown {
				places[string(key)] = len(next)
				next = append(next, after)
			} else if s.weigh(after.cost) < s.weigh(next[at].cost)*(1-1e-12) {
				next[at] = after
			}
		}
	}
	if len(next) > s.beam {
		slices.SortStableFunc(next, func(a, b state) int { return cmp.Compare(s.weigh(a.cost), s.weigh(b.cost)) })
	}
	return next[:min(len(next), s.beam)]
}

// repeat takes each state through the third block and the later ones, with its choices in the second.
func (s *solver) repeat(states []state, run []*span) []state {
	for i := range states {
		states[i].script = map[int][]layout{}
		for d := states[i].decided; d != nil && d.node >= run[1].first; d = d.earlier {
			states[i].script[d.node-run[1].first] = d.layouts
		}
	}
	for done, block := range run[2:] {
		var next []state
		for _, st := range states {
			before, isLegal := st.cost, true
			for i := block.first; i < block.end && isLegal; i++ {
				st, isLegal = s.advance(i, &st, s.scripted(i, &st, st.script[i-block.first]))
			}
			st.blockCost = cost{st.seconds - before.seconds, st.bytes - before.bytes}
			if isLegal {
				next = append(next, st)
			}
		}
		left := float64(len(run) - 3 - done)
		projected := func(st state) float64 { return s.weigh(st.cost) + left*s.weigh(st.blockCost) }
		slices.SortStableFunc(next, func(a, b state) int { return cmp.Compare(projected(a), projected(b)) })
		states = nil
		for _, st := range next {
			if len(states) < s.beam/8 &&
				!slices.ContainsFunc(states,
					func(other state) bool { return slices.Equal(other.frontier, st.frontier) }) {
				states = append(states, st)
			}
		}
	}
	return states
}

// scripted returns the choice that an earlier block made, unless this one has other tensors to place,
// or some that are placed.
func (s *solver) scripted(i int, from *state, chosen []layout) []layout {
	st := &s.stages[i]
	isFixed := func(v *value) bool { return v.spec.IsDist() || v.role == constant }
	if len(chosen) == len(st.fresh)+min(len(st.module), 1) && !slices.ContainsFunc(st.fresh, isFixed) {
		return chosen
	}
	return s.alternatives(st, from)[0]
}

func (s *solver) chosen(last *decision) choices {
	all := choices{}
	for d := last; d != nil; d = d.earlier {
		st := &s.stages[d.node]
		for j, l := range d.layouts {
			if j < len(st.fresh) {
				all[st.fresh[j]] = l
			} else if l != keep {
				all[st.results[0]] = l
			}
		}
	}
	return all
}
