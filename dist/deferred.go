package dist

import (
	"slices"

	"github.com/meshcast/meshcast/tensor"
)

// MapOut sets the only result to f of the inputs, now or, if the stream defers, later. f must not be able to raise.
func (l *Local) MapOut(f *tensor.Elementwise, inputs ...tensor.Dense) {
	if l.Launch == nil {
		l.Map(f, l.ReuseOut(), inputs...)
	} else {
		l.Out[0] = l.Compute(f, l.OutBox(0).Geometry, inputs...)
	}
}

// IsDeferred reports whether any shard of v has yet to be computed. A nil value has none.
func (v *Value) IsDeferred() bool {
	return v != nil && slices.ContainsFunc(v.shards, tensor.Dense.IsDeferred)
}

// Force computes the deferred shards of the values together, where that can be interrupted.
func (c *Context) Force(values ...*Value) {
	var shards []tensor.Dense
	for _, v := range values {
		if v.IsDeferred() {
			shards = append(shards, v.shards...)
		}
	}
	c.Stream.Force(shards...)
}
