// Package kvcache keeps the keys and values of attention layers for decoding. It serves nn.KVCache.
package kvcache

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/tensor"
)

var (
	tensors  = tensor.Internal(friend.Key{})
	values   = dist.Internal(friend.Key{})
	settings = bridge.Internal(friend.Key{})
)

// Cache holds the keys and values that one attention layer has seen. It is
// sharded by batch and head as they are, grows as needed and is written in
// place. The zero Cache is empty.
type Cache struct {
	lock sync.Mutex
	// keys and values are (batch, heads, capacity, width), and nothing else holds their buffers.
	// They follow the last keys to their device, unless they are on meta.
	keys, values *dist.Value
	// stale says that forgotten tokens lie past the length. A program reads all the capacity, and 0 times NaN is NaN.
	stale   bool
	history history
	length  atomic.Int64
	sharers atomic.Int32
}

// Retain adds a holder.
func (c *Cache) Retain() { c.sharers.Add(1) }

// Release removes a holder. After the last, the cache is empty.
func (c *Cache) Release() {
	if c.sharers.Add(-1) == -1 {
		c.truncate(0)
	}
}

// Len returns the number of tokens in the cache. A call that asks cannot be captured; use Positions there.
func (c *Cache) Len(s *autograd.Scope) int {
	if s.Recorder != nil {
		s.Recorder.Read("the length of a KVCache")
	}
	return int(c.length.Load())
}

// Truncate forgets all but the first tokens. With none left, the cache takes any shape again.
func (c *Cache) Truncate(s *autograd.Scope, length int) {
	defer fault.Name("truncate")
	if have := c.Len(s); length < 0 || length > have {
		fault.Raise(fault.Value, "length must be between 0 and the cache's %d, got %d", have, length)
	}
	c.truncate(length)
}

func (c *Cache) truncate(length int) {
	c.lock.Lock()
	defer c.lock.Unlock()
	c.stale = c.stale || int64(length) < c.length.Load()
	if c.length.Store(min(int64(length), c.length.Load())); length == 0 {
		c.keys.Release()
		c.values.Release()
		c.keys, c.values, c.history = nil, nil, nil
	}
	c.history.rewind(length, c.keys, c.values)
}

// Positions returns the positions of the next count tokens, which must lie below the limit, if that is not None.
func (c *Cache) Positions(s *autograd.Scope, count, limit bridge.Arg) *autograd.Tensor {
	return s.Apply(nil, Positions, []bridge.Arg{{Object: c}, count, limit})[0]
}

// Attend adds keys and values to the cache, and returns causal attention over all that it then holds.
func (c *Cache) Attend(s *autograd.Scope, query, key, value, scale bridge.Arg) *autograd.Tensor {
	return s.Apply(nil, Attention, []bridge.Arg{query, key, value, {Object: c}, scale})[0]
}

// next returns the position of the next token. Asking for it usually begins a step, where programs are best cut.
func (c *Cache) next(s *autograd.Scope) int {
	if tensors.AnyDeviceIsOpen() {
		s.Block()
		c.lock.Lock()
		defer c.lock.Unlock()
		c.launchLastWrite()
	}
	return int(c.length.Load())
}

// Extender returns how a fused op adds to the cache. A method would be public, through compile.KVCache.
func Extender(c *Cache) fused.Extend { return c.extend }

// extend is a fused.Extend.
func (c *Cache) extend(s *autograd.Scope, added *dist.Spec, sources []*autograd.Tensor, write fused.Write) {
	// The holder of the lock may need the host's, so nobody waits for it with that in hand.
	s.Block()
	c.lock.Lock()
	defer c.lock.Unlock()
	position, device := int(c.length.Load()), sources[0].Device()
	if c.keys != nil {
		c.requireFit(s, added, device)
		c.launchLastWrite()
		if c.keys.Device() == tensor.Meta {
			device = tensor.Meta
		}
	}
	c.makeRoom(s, added, device, position)
	buffers := [...]**dist.Value{&c.keys, &c.values}
	for i, written := range write(s.Wrap(c.keys.Retain()), s.Wrap(c.values.Retain()), position) {
		old := *buffers[i]
		*buffers[i] = written.Value()
		values.Inherit(*buffers[i], old)
		old.Release()
	}
	c.history.record(int(c.length.Add(int64(added.Shape[2]))), sources, c.keys, c.values)
}

// launchLastWrite keeps a loop that reads nothing from piling all its tokens into one program.
func (c *Cache) launchLastWrite() {
	if c.keys == nil || !fused.RunsPrograms(c.keys.Device()) {
		return
	}
	isPending := func(position int) bool { return tensors.IsPending(c.keys.Shard(position)) }
	if slices.ContainsFunc(c.keys.Spec.Distinct(), isPending) {
		tensors.Queue(c.keys.Device()).Launch()
	}
}

// makeRoom gives the cache buffers on a device that can take keys like added at a position.
func (c *Cache) makeRoom(s *autograd.Scope, added *dist.Spec, device tensor.Device, position int) {
	dtype := storedAs(added.DType, device)
	if c.keys != nil && c.keys.Spec.DType != dtype {
		dtype = dtype.Compute()
	}
	for _, buffer := range []**dist.Value{&c.keys, &c.values} {
		old := *buffer
		if old == nil || old.Spec.Shape[2] < position+added.Shape[2] || !old.Spec.SameLayout(added) ||
			old.Device() != device || old.Spec.DType != dtype || c.stale && fused.RunsPrograms(device) {
			stored := dist.DenseSpec(dtype, added.Shape).On(added.Mesh, added.Placements)
			*buffer = regrown(s, old, stored, device, position)
			old.Release()
		}
	}
	c.stale = false
}

func (c *Cache) requireFit(s *autograd.Scope, added *dist.Spec, device tensor.Device) {
	have := c.keys.Spec
	if have.DType.Compute() != added.DType.Compute() || !have.Shape.With(2, 0).Equal(added.Shape.With(2, 0)) {
		fault.Raise(fault.Value, "the cache holds %v keys of shape %v, so it cannot take %v %v",
			have.DType.Compute(), have.Shape.With(2, int(c.length.Load())), added.DType.Compute(), added.Shape)
	}
	if device == tensor.Meta && c.keys.Device() != tensor.Meta {
		fault.Raise(fault.Device, "meta keys cannot be written to a cache that holds real ones (at %v)",
			settings.Site(&s.Settings))
	}
}
