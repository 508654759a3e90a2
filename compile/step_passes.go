package compile

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/tensor"
)

// planStep optimises a training step, splits it into its two phases, and plans the life of each buffer.
func (p *program) planStep(backwardFrom int) {
	captured := len(p.nodes)
	for i, n := range p.nodes {
		n.inForward = i < backwardFrom
	}
	var notes []string
	note := func(pass string, count int, what string) {
		notes = append(notes, fmt.Sprintf("%s: %d %s", pass, count, what))
	}
	note("unused ops", p.prune(), "removed")
	note("head and loss", fuseHeads(&p.graph), "fused with their gradients")
	note("cheap results", recomputeCheap(&p.graph), "computed again in backward, and not kept for it")
	note("updates", p.splitPhases(), "made in place, once nothing can fail")
	p.planLives(p.firstPhase)
	p.notes = append([]string{fmt.Sprintf("captured %d ops, of which a replay runs %d", captured, len(p.nodes))},
		notes...)
}

// overwritten returns the operands that an update replaces.
func (n *node) overwritten() []*value {
	if n.call == nil {
		return nil
	}
	return n.operands()[:n.call.Updates]
}

// splitPhases moves to the end the updates after which nothing can raise, with all that depends on them.
// The others leave the old weights as they are. It returns how many it moved.
func (p *program) splitPhases() (updates int) {
	risky := map[*value]bool{}
	leadsToRisk := func(n *node) bool { return slices.ContainsFunc(n.results, func(v *value) bool { return risky[v] }) }
	for _, n := range slices.Backward(p.nodes) {
		if n.effects()&autograd.MayRaise != 0 || leadsToRisk(n) {
			for _, v := range n.operands() {
				risky[v] = true
			}
		}
	}
	late := map[*value]bool{}
	var first, second []*node
	for _, n := range p.nodes {
		isUpdate := len(n.overwritten()) > 0 && !leadsToRisk(n)
		if !isUpdate && !slices.ContainsFunc(n.operands(), func(v *value) bool { return late[v] }) {
			first = append(first, n)
			continue
		}
		second = append(second, n)
		if isUpdate {
			updates++
		}
		bytes := 0
		for _, v := range n.results {
			late[v] = true
			if v.device == tensor.CPU && v.spec != nil {
				bytes += values.HeldBytes(v.spec)
			}
		}
		p.secondPhaseBytes = max(p.secondPhaseBytes, 2*bytes)
	}
	p.nodes = append(first, second...)
	p.firstPhase = len(first)
	p.findDonated()
	return updates
}

// findDonated lists the sources that the second phase overwrites, and that share their value with no other.
func (p *program) findDonated() {
	sharers, overwritten := map[*value]int{}, map[*value]bool{}
	for _, src := range p.step.sources {
		sharers[src.value]++
	}
	for _, n := range p.nodes[p.firstPhase:] {
		for _, v := range n.overwritten() {
			overwritten[v] = true
		}
	}
	p.donated = map[*value]int{}
	for i, src := range p.step.sources {
		if src.written >= 0 && src.tensor != nil && overwritten[src.value] && sharers[src.value] == 1 {
			p.donated[src.value] = i
		}
	}
}

// Smaller results are not worth a second launch.
const leastRecomputedBytes = 64 << 10

// recomputeCheap finds the results of one pass over memory, such as activations and norms, that backward
// reads while it also keeps their operands. It has backward compute them again, and returns how many there were.
func recomputeCheap(g *graph) (count int) {
	firstLate, lastUse := map[*value]int{}, map[*value]int{}
	for i, n := range g.nodes {
		for _, v := range n.operands() {
			if _, seen := firstLate[v]; !seen && !n.inForward {
				firstLate[v] = i
			}
			lastUse[v] = i
		}
	}
	for _, v := range g.outputs {
		delete(firstLate, v)
	}
	again, before := map[*value]*value{}, map[int][]*node{}
	for _, n := range g.nodes {
		if !n.inForward || !n.call.OnePass || len(n.results) != 1 || n.effects() != 0 {
			continue
		}
		result := n.results[0]
		at, isRead := firstLate[result]
		isFreedEarlier := func(v *value) bool {
			return again[v] != nil || lastUse[v] < at && !v.isSource && v.spec.Bytes() > result.spec.Bytes()/16
		}
		// A compiler for another device plans this itself.
		if !isRead || result.device != tensor.CPU || result.spec.Bytes() < leastRecomputedBytes ||
			slices.ContainsFunc(n.operands(), isFreedEarlier) {
			continue
		}
		again[result] = &value{spec: result.spec}
		twin := newNode(n.op, n.args, again[result])
		twin.call = n.call
		before[at] = append(before[at], twin)
		count++
	}
	var nodes []*node
	for i, n := range g.nodes {
		nodes = append(append(nodes, before[i]...), n)
		if !n.inForward {
			n.args = settings.MapArgs(n.args, func(a bridge.Arg) bridge.Arg {
				if twin := again[valueOf(a)]; twin != nil {
					return twin.arg()
				}
				return a
			})
		}
	}
	g.nodes = nodes
	g.prune()
	return count
}
