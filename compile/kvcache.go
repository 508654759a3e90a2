package compile

import (
	"math"
	"sync"
	"sync/atomic"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

// KVCache holds the keys and values that one attention layer has seen. It is
// sharded by batch and head as they are, grows as needed and is written in
// place. The zero KVCache is empty.
type KVCache struct {
	lock sync.Mutex
	// keys and values are (batch, heads, capacity, width), and nothing else holds their buffers.
	keys, values *dist.Value
	length       atomic.Int64
	sharers      atomic.Int32
}

// Retain adds a holder.
func (c *KVCache) Retain() { c.sharers.Add(1) }

// Release removes a holder. After the last, the cache is empty.
func (c *KVCache) Release() {
	if c.sharers.Add(-1) == -1 {
		c.truncate(0)
	}
}

// Len returns the number of tokens in the cache. A call that asks cannot be captured; use Positions there.
func (c *KVCache) Len(s *autograd.Scope) int {
	if s.Recorder != nil {
		s.Recorder.Read("the length of a KVCache")
	}
	return int(c.length.Load())
}

// Truncate forgets all but the first tokens. With none left, the cache takes any shape again.
func (c *KVCache) Truncate(s *autograd.Scope, length int) {
	defer fault.Name("truncate")
	if have := c.Len(s); length < 0 || length > have {
		fault.Raise(fault.Value, "length must be between 0 and the cache's %d, got %d", have, length)
	}
	c.truncate(length)
}

func (c *KVCache) truncate(length int) {
	c.lock.Lock()
	defer c.lock.Unlock()
	if c.length.Store(min(int64(length), c.length.Load())); length == 0 {
		c.keys.Release()
		c.values.Release()
		c.keys, c.values = nil, nil
	}
}

// Positions returns the positions of the next count tokens, which must lie below the limit, if that is not None.
func (c *KVCache) Positions(s *autograd.Scope, count, limit bridge.Arg) *autograd.Tensor {
	return s.Apply(nil, cachePositions, []bridge.Arg{{Object: c}, count, limit})[0]
}

// Attend adds keys and values to the cache, and returns causal attention over all that it then holds.
func (c *KVCache) Attend(s *autograd.Scope, query, key, value, scale bridge.Arg) *autograd.Tensor {
	return s.Apply(nil, cachedAttention, []bridge.Arg{query, key, value, {Object: c}, scale})[0]
}

// extend makes room for keys like added, and calls write with the buffers and where they go. Only then do they count.
func (c *KVCache) extend(s *autograd.Scope, added *dist.Spec, write func(keys, values *autograd.Tensor, position int)) {
	// The holder of the lock may need the host's, so nobody waits for it with that in hand.
	s.Block()
	c.lock.Lock()
	defer c.lock.Unlock()
	position := int(c.length.Load())
	if c.keys != nil {
		if have := c.keys.Spec; have.DType != added.DType || !have.Shape.With(2, 0).Equal(added.Shape.With(2, 0)) {
			fault.Raise(fault.Value, "the cache holds %v keys of shape %v, so it cannot take %v %v", have.DType, have.Shape.With(2, position), added.DType, added.Shape)
		}
	}
	for _, buffer := range []**dist.Value{&c.keys, &c.values} {
		if old := *buffer; old == nil || old.Spec.Shape[2] < position+added.Shape[2] || !old.Spec.SameLayout(added) {
			*buffer = regrown(s, old, added, position)
			old.Release()
		}
	}
	write(s.Wrap(c.keys.Retain()), s.Wrap(c.values.Retain()), position)
	c.length.Add(int64(added.Shape[2]))
}

// regrown returns a buffer with the layout of added, the first tokens of old, and half as much room again as it needs.
func regrown(s *autograd.Scope, old *dist.Value, added *dist.Spec, tokens int) *dist.Value {
	const leastCapacity = 64
	c := s.Context("")
	defer c.Stream.Close()
	if old != nil {
		old = c.Reshard(old, old.Spec.On(added.Mesh, added.Placements))
		defer old.Release()
	}
	shape := added.Shape.With(2, max((tokens+added.Shape[2])*3/2, leastCapacity))
	return dist.NewValue(dist.DenseSpec(added.DType, shape).On(added.Mesh, added.Placements), func(position int, box dist.Box) tensor.Dense {
		grown := c.Stream.Zeros(box.DType(), box.Shape())
		if old != nil {
			c.Stream.Copy(grown.Slice(2, 0, tokens, 1), old.Shard(position).Slice(2, 0, tokens, 1))
		}
		return grown
	})
}

var cacheParam = attribute("cache", bridge.KindPayload)

var cachePositions = &autograd.Op{
	Name:   "cache_positions",
	Params: []bridge.Param{cacheParam, attribute("count", bridge.KindInt), attribute("limit", bridge.KindInt).Or(nil)},
	Define: func(d *autograd.Def) {
		count, limit := d.Shape("count")[0], math.MaxInt
		if !d.Attr("limit").IsNone() {
			limit = d.Int("limit")
		}
		d.Expand(func(c *autograd.Call) *autograd.Tensor {
			first := int(c.Payload.(*KVCache).length.Load())
			if first+count > limit {
				fault.Raise(fault.Index, "the sequence would have %d tokens, but there are only %d positions", first+count, limit)
			}
			return c.Add(c.Op("arange", count), first)
		})
	},
}

var cachedAttention = &autograd.Op{
	Name:   "cached_attention",
	Params: []bridge.Param{required("query"), required("key"), required("value"), cacheParam, attribute("scale", bridge.KindFloat).Or(nil)},
	Define: func(d *autograd.Def) {
		query := d.In(0)
		for i := range 3 {
			if in := d.In(i); !in.DType.IsFloat() {
				fault.Raise(fault.Type, "%s must have a floating-point dtype, got %v", d.Label(i), in.DType)
			} else if in.NDim() != 4 || !in.Shape.Equal(query.Shape) {
				fault.Raise(fault.Value, "%s must have one shape with the others, (batch, heads, tokens, width), got %v", d.Label(i), in.Shape)
			}
		}
		dtype, scale := d.Promote(0, 1, 2), 1/math.Sqrt(float64(max(query.Shape[3], 1)))
		if !d.Attr("scale").IsNone() {
			scale = d.Float("scale")
		}
		layout := dist.DenseSpec(dtype.Compute(), query.Shape).On(d.Mesh, cutByBatchOrHead(d))
		d.Expand(func(c *autograd.Call) (result *autograd.Tensor) {
			// Only the CPU's kernels write to a cache in place.
			in, device := c.Inputs(), c.Tensor(0).Device()
			for i, t := range in {
				if in[i] = c.MoveLike(c.Op("astype", t, layout.DType), layout); device != tensor.CPU {
					in[i] = c.Op("to_device", in[i], tensor.CPU.String())
				}
			}
			c.Payload.(*KVCache).extend(c.Scope, layout, func(keys, values *autograd.Tensor, position int) {
				result = c.Apply(nil, attendToCache, bridge.PackAll([]any{in[0], in[1], in[2], keys, values, position, scale}))[0]
			})
			return tape.MoveTo(c.Scope, c.Op("astype", result, dtype), device)
		})
	},
}

// cutByBatchOrHead keeps, on each mesh dim, the first operand's cut that is along the batch or the heads.
func cutByBatchOrHead(d *autograd.Def) (placements dist.Placements) {
	for dim := range d.In(0).Placements {
		placements = append(placements, dist.Replicate())
		for i := 2; i >= 0; i-- {
			if p := d.In(i).Placements[dim]; p.IsShard() && p.Axis() < 2 {
				placements[dim] = p
			}
		}
	}
	return placements
}

// attendToCache is for inference. It has no gradient, so backward through it raises.
var attendToCache = &autograd.Op{
	Name: "attend_to_cache",
	Params: []bridge.Param{
		required("query"), required("key"), required("value"), required("keys"), required("values"),
		attribute("position", bridge.KindOperand), attribute("scale", bridge.KindFloat),
	},
	Define: func(d *autograd.Def) {
		d.Out(d.In(0).DType, d.In(0).Shape)
		labelled(d, [][]int{headLabels, headLabels, headLabels, headLabels, headLabels}, headLabels)
		if d.In(0).DType == tensor.Float64 {
			d.Kernel(cacheKernel[float64](d.Float("scale")))
		} else {
			d.Kernel(cacheKernel[float32](d.Float("scale")))
		}
	},
}

func cacheKernel[T kernel.Float](scale float64) dist.Kernel {
	return func(l *dist.Local) {
		job := headsJob[T]{query: l.In[0], key: l.In[1], value: l.In[2], out: l.NewOut(0), scale: scale, causal: true}
		job.appendTo(l.Stream, l.In[3], l.In[4], l.In[5].Item().Int())
		job.run(l.Stream)
	}
}
