package fused

import (
	"math"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// AttendToCache writes keys and values into a cache's buffers, and attends causally to all that are there.
// The queries are (batch, key heads, group * tokens, width). It has no gradient, so backward through it raises.
var AttendToCache = &autograd.Op{
	Name: "attend_to_cache", Results: autograd.ListResult,
	Params: []bridge.Param{
		required("query"), required("key"), required("value"), required("keys"), required("values"),
		// Processes compare the position, which the slots have too.
		attribute("position", bridge.KindOperand), stepParam, attribute("scale", bridge.KindFloat), returnsBuffers,
	},
	Define: func(d *autograd.Def) {
		d.Out(d.In(0).DType, d.In(0).Shape)
		scale, out := d.Float("scale"), withBuffers(d, 3, headLabels)
		labelled(d, [][]int{headLabels, headLabels, headLabels, headLabels, headLabels}, out...)
		setKernel(d, cacheKernel[float32](scale), cacheKernel[float64](scale))
		setCachedForm(d, 3, func(l form.Local) []*prim.Node {
			return throughCache(l, 3, prim.Attention{Query: l.Node(0), Key: l.Node(1), Value: l.Node(2), Scale: scale})
		})
	},
}

// RunsPrograms reports whether a device's ops are forms. Those cannot write in place, so an op that adds to a cache
// there returns the cache's new buffers after its own result.
func RunsPrograms(device tensor.Device) bool { return device != tensor.CPU && device != tensor.Meta }

var returnsBuffers = attribute("returns_buffers", bridge.KindBool)

// withBuffers adds a result for each buffer, if the op returns them, and lists the labels of all its results.
// The buffers are its operands from first on.
func withBuffers(d *autograd.Def, first int, own []int) (labels [][]int) {
	if !d.Bool(returnsBuffers.Name) {
		return [][]int{own}
	}
	d.Out(d.In(first).DType, d.In(first).Shape)
	d.Out(d.In(first+1).DType, d.In(first+1).Shape)
	return [][]int{own, headLabels, headLabels}
}

// setCachedForm is form.Set for an op withBuffers. The new buffers take the memory of the old.
func setCachedForm(d *autograd.Def, first int, results func(l form.Local) []*prim.Node) {
	compute := form.Of(results)
	tape.SetForm(d, func(l *dist.Local) {
		compute(l)
		for i, buffer := range l.Out[1:] {
			tensors.Replaces(buffer, l.In[first+i])
		}
	})
}

func cacheKernel[T kernel.Float](scale float64) dist.Kernel {
	return func(l *dist.Local) {
		shape, dtype := l.In[1].Shape(), tensor.DTypeOf[T]()
		out := l.New(dtype, l.In[0].Shape())
		if out.Size() > 0 {
			byHead := shape.With(1, shape[1]*out.Shape()[2]/shape[2])
			rows := func(d tensor.Dense) stack[T] {
				d = l.Cast(d, dtype)
				if d.Strides()[3] != 1 {
					d = l.Contiguous(d)
				}
				return stackOf[T](d)
			}
			job := headsJob[T]{
				batch: shape[0], heads: byHead[1], keyHeads: shape[1], tokens: shape[2], width: shape[3],
				query: rows(l.Reshape(l.In[0], byHead)), key: rows(l.In[1]), value: rows(l.In[2]),
				out: rows(l.Reshape(out, byHead)), scale: scale, causal: true,
			}
			job.runCached(l.Stream, l.In[3], l.In[4], slotsOf(l))
		}
		l.Out[0] = l.Cast(out, l.In[0].DType())
	}
}

// throughCache writes the attention's keys and values into a cache, whose two buffers and position are the operands
// from first on. It returns the result and the new buffers. What lies past a row's tokens is masked, and is zero.
// The queries are laid out as those of AttendToCache.
func throughCache(l form.Local, first int, at prim.Attention) []*prim.Node {
	keys, values, slots := l.Node(first), l.Node(first+1), slotsOf(l.Local)
	if at.Query.Size() == 0 {
		return []*prim.Node{at.Query, keys, values}
	}
	var own *prim.Node
	tokens := slots.Tokens
	if slots.Each == nil {
		var position *prim.Node
		if held := l.Payload.(*Step).first; held != nil {
			position = tensors.Node(l.Stream, held.Shard(0))
		} else {
			position = l.As(first+2, tensor.Int64)
		}
		own = prim.Positions([]int{1, 1, tokens, 1}, 2).Add(position)
		keys = keys.UpdatedAt(2, position, at.Key.As(keys.DType))
		values = values.UpdatedAt(2, position, at.Value.As(keys.DType))
	} else {
		own = HostInts(l.Stream, slots.Each).Reshape(keys.Shape[0], 1, tokens, 1)
		keys, values = writtenAt(keys, own, at.Key), writtenAt(values, own, at.Value)
	}
	rows, group := own.Shape[0], at.Query.Shape[2]/slots.Tokens
	own = own.BroadcastTo([]int{rows, group, slots.Tokens, 1}).Reshape(rows, 1, group*slots.Tokens, 1)
	slot := prim.Positions([]int{1, 1, 1, keys.Shape[2]}, 3)
	at.Allowed = slot.Le(own)
	if slots.Window > 0 {
		at.Allowed = at.Allowed.And(own.Sub(slot).Lt(slots.Window))
	}
	dtype := keys.DType
	if at.Query.DType != dtype {
		dtype = max(dtype, prim.Float32)
	}
	at.Query, at.Key, at.Value = at.Query.As(dtype), keys.As(dtype), values.As(dtype)
	at.Fill, at.Position = math.Inf(-1), nil
	return []*prim.Node{at.Result(), keys, values}
}

// writtenAt returns a cache's buffer with each token's row at its slot. The slots are (batch, 1, tokens, 1).
func writtenAt(buffer, slots, rows *prim.Node) *prim.Node {
	batch, heads, capacity, width := buffer.Shape[0], buffer.Shape[1], buffer.Shape[2], buffer.Shape[3]
	starts := prim.Positions([]int{batch * heads}, 0).Mul(capacity).Reshape(batch, heads, 1, 1)
	indices := prim.Where(slots.Eq(Padding).BroadcastTo([]int{batch, heads, slots.Shape[2], 1}),
		batch*heads*capacity, starts.Add(slots))
	flat, count := buffer.Reshape(batch*heads*capacity, width), indices.Size()
	return flat.Scatter(prim.Put, indices.Reshape(count), rows.As(buffer.DType).Reshape(count, width)).
		Reshape(buffer.Shape...)
}

// HostInts returns a vector as an operand of its program, so that another needs no new compilation.
func HostInts(s *tensor.Stream, ints []int) *prim.Node {
	var host tensor.Stream
	defer host.Close()
	return tensors.Node(s, tensor.FromSlice(&host, ints, tensor.Shape{len(ints)}))
}
