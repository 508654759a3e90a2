package compile

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/kvcache"
)

const (
	// maxPrograms is how many programs a Compiled keeps. The one that ran longest ago makes room.
	maxPrograms = 16
	// maxSpareBytes bounds what the programs hold besides weights, packed or not, and besides the last one's needs.
	maxSpareBytes = 256 << 20
)

// key says which calls a program serves.
type key struct {
	// kinds has all that is known of the inputs and the scope, but for the shapes.
	kinds, shapes, state string
}

func (k key) withState(state string) key {
	k.state = state
	return k
}

// isRelated reports whether two keys differ in their shapes at most.
func (k key) isRelated(other key) bool { return k.kinds == other.kinds && k.state == other.state }

// find returns the most recent program for a key that is still good, and its variant. The test runs with c locked.
func (c *Compiled) find(k key, isGood func(*program, *variant) bool) (*program, *variant) {
	c.lock.Lock()
	defer c.lock.Unlock()
	for i, p := range slices.Backward(c.programs) {
		v := p.variants[k.shapes]
		if p.isRelated(k) && (v != nil || p.shapes == k.shapes) && isGood(p, v) {
			c.use(i, v)
			return p, v
		}
	}
	return nil, nil
}

// use makes a program and its variant the most recent, and frees the constants of the variant before.
func (c *Compiled) use(i int, v *variant) {
	p := c.programs[i]
	c.programs, c.report = append(slices.Delete(c.programs, i, i+1), p), p.report
	c.report.served = 1 + len(p.variants)
	if v == nil {
		return
	}
	before := p.last
	p.clock++
	if p.last, v.used = v, p.clock; before != nil && before != v && len(before.leaves) > 0 {
		c.constants.sweep(c.programs)
	}
}

// keep stores what came of a capture, and counts it.
func (c *Compiled) keep(s *autograd.Scope, p *program) {
	switch {
	case p.refusal != "":
		c.eagerCalls.Add(1)
	case p.step == nil && p.hasAttention() && c.join(p):
		p.release()
		return
	default:
		c.captures.Add(1)
	}
	c.store(s, p)
}

// join has a kept program serve the shapes of a fresh one, if any can.
func (c *Compiled) join(fresh *program) bool {
	c.lock.Lock()
	defer c.lock.Unlock()
	for i, p := range slices.Backward(c.programs) {
		if !p.isRelated(fresh.key) || p.shapes == fresh.shapes || p.refusal != "" || !p.fits(nil) {
			continue
		}
		if v := p.variantFor(fresh); v != nil {
			p.drop(fresh.shapes)
			p.add(fresh.shapes, v)
			c.use(i, v)
			return true
		}
	}
	return false
}

// store adds a program, and computes its constants now so that its first replay is like the rest.
// A step may have several for one key, such as with gradients to add to and without.
func (c *Compiled) store(s *autograd.Scope, p *program) {
	c.lock.Lock()
	defer c.lock.Unlock()
	c.report = p.report
	if p.step == nil {
		c.evictAll(func(old *program) bool { return old.key == p.key })
	}
	for _, old := range c.programs {
		if old.isRelated(p.key) {
			old.drop(p.shapes)
		}
	}
	c.programs = append(c.programs, p)
	for len(c.programs) > maxPrograms || c.spareBytes() > maxSpareBytes {
		oldest := c.programs[0]
		c.evictAll(func(old *program) bool { return old == oldest })
	}
	c.constants.sweep(c.programs)
	c.constants.resolve(s, p, nil)
}

// spareBytes counts what only the programs before the most recent hold. It takes global sizes, so that every
// process keeps the same programs.
func (c *Compiled) spareBytes() (bytes int) {
	counted := map[any]bool{}
	for i, p := range slices.Backward(c.programs) {
		own := len(p.nodes)*nodeBytes + p.variantBytes
		count := func(what any, size int) {
			if !counted[what] {
				counted[what], own = true, own+size
			}
		}
		for _, ahead := range p.ahead {
			if ahead.spec != nil && !ahead.isWeight() {
				count(ahead.digest, ahead.spec.Bytes())
			}
		}
		for _, v := range p.externals {
			if tape.IsFromHost(v.external) {
				count(v.external, v.spec.Bytes())
			}
		}
		if p.step != nil {
			own += p.step.constantBytes
		}
		if i < len(c.programs)-1 {
			bytes += own
		}
	}
	return bytes
}

func (c *Compiled) evictAll(goes func(*program) bool) {
	c.programs = slices.DeleteFunc(c.programs, func(p *program) bool {
		if !goes(p) {
			return false
		}
		p.release()
		return true
	})
}

// Release frees the programs and the packed weights. The next call captures again.
func (c *Compiled) Release() {
	c.stepping.Lock()
	defer c.stepping.Unlock()
	c.lock.Lock()
	defer c.lock.Unlock()
	c.evictAll(func(*program) bool { return true })
	c.constants.sweep(nil)
}

// Forget serves meshcast's own packages. It frees the programs for a state that cannot come back.
// A host's collector may call it in the middle of a call, and they then stay until they make room.
func (c *Compiled) Forget(_ friend.Key, state string) {
	if !c.stepping.TryLock() {
		return
	}
	defer c.stepping.Unlock()
	if !c.lock.TryLock() {
		return
	}
	defer c.lock.Unlock()
	c.evictAll(func(p *program) bool { return p.state == state })
	c.constants.sweep(c.programs)
}

// key describes the inputs' metadata, which of them are the same object, and the settings that matter.
func (in Inputs) key(state string, settings ...any) key {
	kinds, shapes, first := fmt.Appendln(nil, settings...), []byte(nil), map[any]int{}
	number := func(object any) int {
		if _, seen := first[object]; !seen {
			first[object] = len(first)
		}
		return first[object]
	}
	for _, t := range in.Tensors {
		spec := t.Spec()
		kinds = fmt.Appendln(kinds, number(t), spec.DType, spec.NDim(), spec.Placements, spec.Mesh.Key(), t.Device())
		shapes = fmt.Append(shapes, []int(spec.Shape))
	}
	for _, cache := range in.Caches {
		kinds = fmt.Appendln(kinds, number(cache), kvcache.KindOf(cache))
	}
	return key{string(kinds), string(shapes), state}
}
