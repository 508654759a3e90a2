package kvcache

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
)

// Contents returns copies of the cache's keys and of its values, or nothing if it is empty.
func Contents(s *autograd.Scope, c *Cache) (contents []*autograd.Tensor) {
	c.Len(s)
	s.Block()
	c.lock.Lock()
	defer c.lock.Unlock()
	if c.keys == nil {
		return nil
	}
	length := int(c.length.Load())
	for _, buffer := range []*dist.Value{c.keys, c.values} {
		contents = append(contents, s.Wrap(copied(s, buffer, withTokens(buffer.Spec, length), buffer.Device(), length)))
	}
	return contents
}

// Holding returns a cache with copies of what Contents returned.
func Holding(s *autograd.Scope, contents []*autograd.Tensor) *Cache {
	defer fault.Name("KVCache")
	c := &Cache{}
	if len(contents) == 0 {
		return c
	}
	spec, device := contents[0].Spec(), contents[0].Device()
	cutsRows := func(p dist.Placement) bool { return p.IsPartial() || p.IsShard() && p.Axis() >= 2 }
	if len(contents) != 2 || !contents[1].Spec().Equal(spec) || contents[1].Device() != device ||
		spec.NDim() != 4 || !spec.DType.IsFloat() || slices.ContainsFunc(spec.Placements, cutsRows) {
		fault.Raise(fault.Value, "keys and values must be alike, (batch, heads, tokens, width), got keys of %v", spec)
	}
	s.Block()
	for i, buffer := range []**dist.Value{&c.keys, &c.values} {
		given := contents[i].Value()
		defer given.Release()
		*buffer = copied(s, given, spec, device, spec.Shape[2])
	}
	c.length.Store(int64(spec.Shape[2]))
	c.history.record(spec.Shape[2], nil, c.keys, c.values)
	return c
}
