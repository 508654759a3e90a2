// Package kvcache keeps the keys and values of attention layers for decoding. It serves nn.KVCache.
package kvcache

import (
	"cmp"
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

// Settings are fixed when a cache is made. Zero means no Window, and the keys' own DType.
type Settings struct {
	Window int
	DType  tensor.DType
}

// SettingsFrom checks a window and a dtype, either of which may be None.
func SettingsFrom(window, dtype bridge.Arg) (s Settings) {
	defer fault.Name("KVCache")
	signature := &bridge.Signature{Name: "KVCache", Params: []bridge.Param{
		bridge.Param{Name: "window", Kind: bridge.KindInt}.Or(nil),
		bridge.Param{Name: "dtype", Kind: bridge.KindDType}.Or(nil),
	}}
	var call bridge.Call
	call.Bind(signature, []bridge.Arg{window, dtype})
	call.Validate(signature)
	s.DType, _ = call.Args[1].Object.(tensor.DType)
	s.Window = windowFrom(call.Args[0])
	return s
}

func windowFrom(a bridge.Arg) int {
	if a.IsNone() {
		return 0
	}
	if a.Scalar.Int() < 1 {
		fault.Raise(fault.Value, "window must be at least 1, got %d", a.Scalar.Int())
	}
	return a.Scalar.Int()
}

// Cache holds the keys and values that one attention layer has seen. It is
// sharded by batch and head as they are, grows as needed and is written in
// place. The zero Cache is empty.
type Cache struct {
	settings Settings
	lock     sync.Mutex
	// keys and values are (batch, heads, capacity, width), and nothing else holds their buffers.
	// They follow the last keys to their device, unless they are on meta.
	keys, values *dist.Value
	// copies is how many times over the buffers have each key head.
	copies int
	// stale says that forgotten tokens lie past a row's last. A program reads all the capacity, and 0 times NaN is NaN.
	stale bool
	// length counts padding and dropped tokens too. The cache cannot go back to a length below oldest, but for 0.
	length, oldest int
	rows           rows
	history        history
	// maskedRows is the batch, plus 1, once the cache has had a mask.
	maskedRows atomic.Int64
	sharers    atomic.Int32
}

// New returns an empty cache.
func New(s Settings) *Cache {
	defer fault.Name("KVCache")
	if s.Window < 0 {
		fault.Raise(fault.Value, "window must not be negative, got %d", s.Window)
	}
	if s.DType != 0 && !s.DType.IsFloat() {
		fault.Raise(fault.Type, "dtype must be a floating-point dtype, got %v", s.DType)
	}
	return &Cache{settings: s}
}

// KindOf returns what a captured program depends on: a mask, once given, changes the shape of the positions.
func KindOf(c *Cache) int { return int(c.maskedRows.Load()) }

// Retain adds a holder.
func (c *Cache) Retain() { c.sharers.Add(1) }

// Release removes a holder. After the last, the cache is empty.
func (c *Cache) Release() {
	if c.sharers.Add(-1) == -1 {
		c.lock.Lock()
		defer c.lock.Unlock()
		c.clear()
	}
}

// enter takes the lock. Its holder may need the host's, so nobody waits for it with that in hand.
func (c *Cache) enter(s *autograd.Scope) {
	if !c.lock.TryLock() {
		s.Block()
		c.lock.Lock()
	}
}

// Len returns the number of tokens added to the cache. A call that asks cannot be captured; use Positions there.
func (c *Cache) Len(s *autograd.Scope) int {
	if s.Recorder != nil {
		s.Recorder.Read("the length of a KVCache")
	}
	c.enter(s)
	defer c.lock.Unlock()
	return c.length
}

// Truncate forgets all but the first tokens. With none left, the cache takes any shape again.
func (c *Cache) Truncate(s *autograd.Scope, length int) {
	defer fault.Name("truncate")
	c.Len(s)
	c.enter(s)
	defer c.lock.Unlock()
	switch {
	case length < 0 || length > c.length:
		fault.Raise(fault.Value, "length must be between 0 and the cache's %d, got %d", c.length, length)
	case length == 0:
		c.clear()
	case length < c.oldest:
		fault.Raise(fault.Value, "length must be 0 or at least %d, since the window of %d has left earlier tokens "+
			"behind, got %d", c.oldest, c.settings.Window, length)
	case length < c.length:
		c.rows.truncate(c.length, length)
		c.length, c.stale = length, true
		c.history.rewind(length, c.keys, c.values)
	}
}

func (c *Cache) clear() {
	c.replace(nil, nil)
	c.length, c.oldest, c.rows, c.history = 0, 0, rows{}, nil
	c.maskedRows.Store(0)
}

// Positions returns the positions of the next count tokens, which must lie below the limit, if that is not None.
func (c *Cache) Positions(s *autograd.Scope, count, limit bridge.Arg) *autograd.Tensor {
	return PositionsOf(s, c, count, limit, bridge.Arg{})
}

// Attend adds keys and values to the cache, and returns causal attention over all that it then holds.
func (c *Cache) Attend(s *autograd.Scope, query, key, value, scale bridge.Arg) *autograd.Tensor {
	return Attend(s, c, query, key, value, scale, bridge.Arg{}, bridge.Arg{})
}

// What follows are functions because a method would be public, through compile.KVCache.

// PositionsOf is [Cache.Positions] with a padding mask, which may be None.
func PositionsOf(s *autograd.Scope, c *Cache, count, limit, mask bridge.Arg) *autograd.Tensor {
	return s.Apply(nil, Positions, []bridge.Arg{{Object: c}, count, limit, mask})[0]
}

// Attend is [Cache.Attend] with a padding mask, and a window for these queries. Either may be None.
func Attend(s *autograd.Scope, c *Cache, query, key, value, scale, mask, window bridge.Arg) *autograd.Tensor {
	return s.Apply(nil, Attention, []bridge.Arg{query, key, value, {Object: c}, scale, mask, window})[0]
}

// Extender returns how a fused op adds to the cache.
func Extender(c *Cache) fused.Extend { return c.extend }

// next returns how many real tokens each row has, or with no mask so far, nil and the length of all.
// Asking for that usually begins a step, where programs are best cut.
func (c *Cache) next(s *autograd.Scope) (counts []int, length int) {
	if tensors.AnyDeviceIsOpen() {
		s.Block()
	}
	c.enter(s)
	defer c.lock.Unlock()
	c.launchLastWrite()
	if c.maskedRows.Load() > 0 {
		counts = append([]int{}, c.rows.counts...)
	}
	return counts, c.length
}

// extend is a fused.Extend.
func (c *Cache) extend(s *autograd.Scope, added fused.Addition, write fused.Write) {
	s.Block()
	c.lock.Lock()
	defer c.lock.Unlock()
	device, batch, tokens := added.Sources[0].Device(), added.Keys.Shape[0], added.Keys.Shape[2]
	c.requireFit(s, added, device)
	if c.keys == nil {
		c.rows = rows{counts: make([]int, batch), dropped: make([]int, batch)}
	} else {
		c.launchLastWrite()
		if c.keys.Device() == tensor.Meta {
			device = tensor.Meta
		}
	}
	c.makeRoom(s, added, device)
	slots := c.rows.slots(tokens, added.Real)
	slots.Window = min(cmp.Or(c.settings.Window, added.Window), cmp.Or(added.Window, c.settings.Window))
	if written := write(s.Wrap(c.keys.Retain()), s.Wrap(c.values.Retain()), slots); len(written) > 0 {
		newKeys, newValues := written[0].Value(), written[1].Value()
		values.Inherit(newKeys, c.keys)
		values.Inherit(newValues, c.values)
		c.replace(newKeys, newValues)
	}
	c.rows.add(c.length, tokens, added.Real)
	if added.Real != nil {
		c.maskedRows.Store(int64(batch) + 1)
	}
	c.length += tokens
	c.history.record(c.length, added.Sources, c.keys, c.values)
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

func (c *Cache) requireFit(s *autograd.Scope, added fused.Addition, device tensor.Device) {
	dtype := added.Keys.DType.Compute()
	if stored := c.settings.DType; stored != 0 && stored.Compute() != dtype {
		fault.Raise(fault.Type, "the cache stores %v, so it cannot take %v keys; float64 mixes with no other dtype",
			stored, added.Keys.DType)
	}
	if c.keys == nil {
		return
	}
	have, got := c.keys.Spec.Shape, added.Keys.Shape
	if c.keys.Spec.DType.Compute() != dtype ||
		have[0] != got[0] || have[1]/c.copies != got[1]/added.Copies || have[3] != got[3] {
		fault.Raise(fault.Value, "the cache holds %v keys of shape %v, so it cannot take %v %v",
			c.keys.Spec.DType.Compute(), have.With(1, have[1]/c.copies).With(2, c.length),
			dtype, got.With(1, got[1]/added.Copies))
	}
	if device == tensor.Meta && c.keys.Device() != tensor.Meta {
		fault.Raise(fault.Device, "meta keys cannot be written to a cache that holds real ones (at %v)",
			settings.Site(&s.Settings))
	}
}

// KeepsState has a dry run refuse the cache, which it could not put back.
func (*Cache) KeepsState() {}
