package compile

import (
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fused"
)

// digest identifies how a constant is computed, so that programs for different shapes share it.
type digest [sha256.Size]byte

type constant struct {
	*value
	digest digest
}

func (c constant) isWeight() bool { return c.node.op == fused.Group }

// constantsAhead returns what a pruned graph computes from externals before a replay: the constants that a replay
// reads, and those that nothing reads, which are there because they may raise.
func constantsAhead(g *graph) (found []constant) {
	isRead, isReplayed := map[*value]bool{}, map[*value]bool{}
	for _, v := range g.outputs {
		isReplayed[v] = true
	}
	for _, n := range g.nodes {
		for _, v := range n.operands() {
			isRead[v], isReplayed[v] = true, isReplayed[v] || !n.isConstant()
		}
	}
	digests := map[*value]digest{}
	for _, n := range g.nodes {
		if !n.isConstant() {
			continue
		}
		isUnused := !slices.ContainsFunc(n.results, func(v *value) bool { return isRead[v] || isReplayed[v] })
		for i, v := range n.results {
			if isReplayed[v] || isUnused && i == 0 {
				found = append(found, constant{v, digestOf(v, digests)})
			}
		}
	}
	return found
}

func digestOf(v *value, known map[*value]digest) digest {
	if d, ok := known[v]; ok {
		return d
	}
	text := fmt.Appendf(nil, "%p %v %v", v.external, v.spec, v.device)
	if n := v.node; n != nil {
		text = fmt.Appendf(text, "%v", n.inPlace)
		text = appendRecipe(text, n, v, func(operand *value) string {
			return fmt.Sprintf("%x", digestOf(operand, known))
		})
	}
	known[v] = sha256.Sum256(text)
	return known[v]
}

// appendRecipe adds bytes that identify one result of a node, given names for its operands.
func appendRecipe(text []byte, n *node, result *value, name func(*value) string) []byte {
	args := settings.MapArgs(n.args, func(a bridge.Arg) bridge.Arg {
		if v := valueOf(a); v != nil {
			a.Object = name(v)
		}
		return a
	})
	text = fmt.Appendf(text, " %p %d ", n.op, slices.Index(n.results, result))
	return bridge.Arg{Object: bridge.List(args)}.AppendKey(text)
}

// constants holds what has been computed from externals.
type constants map[digest]*computed

// computed holds the values that it was made from. A write to one of those
// externals then cannot be in place, and so shows as a new value.
type computed struct {
	tensor  *autograd.Tensor
	sources map[*autograd.Tensor]*dist.Value
}

func (c *computed) isStale() bool {
	for external, data := range c.sources {
		if !external.Holds(data) {
			return true
		}
	}
	return false
}

func (c *computed) release() {
	c.tensor.Release()
	for external, data := range c.sources {
		data.Release()
		external.Release()
	}
}

// resolve returns a program's externals and constants, computing those that are missing or stale. The scope holds them.
func (all *constants) resolve(s *autograd.Scope, p *program, other *variant) map[*value]any {
	if *all == nil {
		*all = constants{}
	}
	known := make(map[*value]any, len(p.externals)+len(p.ahead)+len(p.nodes))
	for _, v := range p.externals {
		known[v] = s.Own([]*autograd.Tensor{other.externalFor(v).external.Retain()})[0]
	}
	for _, ahead := range p.ahead {
		c := other.leafFor(ahead)
		if old := (*all)[c.digest]; old != nil && old.isStale() {
			old.release()
			delete(*all, c.digest)
		}
		if (*all)[c.digest] == nil {
			checkInterrupt(s)
			(*all)[c.digest] = compute(s, c.value)
		}
		known[ahead.value] = s.Own([]*autograd.Tensor{(*all)[c.digest].tensor.Retain()})[0]
	}
	return known
}

func compute(s *autograd.Scope, wanted *value) *computed {
	temporaries := s.Nest()
	temporaries.Owning = true
	defer temporaries.Close()
	steps, known := forReplay(temporaries), map[*value]any{}
	var evaluate func(v *value)
	evaluate = func(v *value) {
		switch {
		case known[v] != nil:
		case v.node == nil:
			// The alias keeps this value, whatever another thread writes meanwhile.
			known[v] = temporaries.Alias(v.external)
		default:
			for _, operand := range v.node.operands() {
				evaluate(operand)
			}
			for i, t := range v.node.run(steps, known) {
				known[v.node.results[i]] = temporaries.Own([]*autograd.Tensor{placed(steps, t, v.node.results[i])})[0]
			}
		}
	}
	evaluate(wanted)
	c := &computed{autograd.Default.Alias(known[wanted].(*autograd.Tensor)), map[*autograd.Tensor]*dist.Value{}}
	for v, t := range known {
		if v.node == nil {
			c.sources[v.external.Retain()] = t.(*autograd.Tensor).Value()
		}
	}
	return c
}

// sweep frees the constants that none of the programs reads.
func (all *constants) sweep(programs []*program) {
	read := map[digest]bool{}
	for _, p := range programs {
		for _, c := range p.ahead {
			read[c.digest], read[p.last.leafFor(c).digest] = true, true
		}
	}
	for key, c := range *all {
		if !read[key] {
			c.release()
			delete(*all, key)
		}
	}
}
