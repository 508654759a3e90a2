package kvcache

import (
	"math"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/internal/op"
)

var cacheParam = bridge.Param{Name: "cache", Kind: bridge.KindPayload}

// Positions is the op of [Cache.Positions].
var Positions = &autograd.Op{
	Name: "cache_positions", Effects: (autograd.WritesState | autograd.MayRaise).Always,
	Params: []bridge.Param{
		cacheParam, {Name: "count", Kind: bridge.KindInt}, bridge.Param{Name: "limit", Kind: bridge.KindInt}.Or(nil),
	},
	Define: func(d *autograd.Def) {
		count, limit := d.Shape("count")[0], math.MaxInt
		if !d.Attr("limit").IsNone() {
			limit = d.Int("limit")
		}
		d.Expand(func(c *autograd.Call) *autograd.Tensor {
			first := c.Payload.(*Cache).next(c.Scope)
			if first+count > limit {
				fault.Raise(fault.Index, "the sequence would have %d tokens, but there are only %d positions",
					first+count, limit)
			}
			return op.Add(c, op.Arange(c, count), first)
		})
	},
}

// Attention is the op of [Cache.Attend].
var Attention = &autograd.Op{
	Name: "cached_attention", Effects: (autograd.WritesState | autograd.MayRaise).Always,
	Params: []bridge.Param{
		{Name: "query"}, {Name: "key"}, {Name: "value"}, cacheParam,
		bridge.Param{Name: "scale", Kind: bridge.KindFloat}.Or(nil),
	},
	Define: func(d *autograd.Def) {
		query := d.In(0)
		for i := range 3 {
			if in := d.In(i); !in.DType.IsFloat() {
				fault.Raise(fault.Type, "%s must have a floating-point dtype, got %v", d.Label(i), in.DType)
			} else if in.NDim() != 4 || !in.Shape.Equal(query.Shape) {
				fault.Raise(fault.Value, "%s must have one shape with the others, (batch, heads, tokens, width), got %v",
					d.Label(i), in.Shape)
			}
		}
		dtype, scale := d.Promote(0, 1, 2), 1/math.Sqrt(float64(max(query.Shape[3], 1)))
		if !d.Attr("scale").IsNone() {
			scale = d.Float("scale")
		}
		layout := dist.DenseSpec(dtype, query.Shape).On(d.Mesh, cutByBatchOrHead(d))
		d.Expand(func(c *autograd.Call) *autograd.Tensor { return attend(c, layout, scale) })
	},
}

// attend puts the operands in a layout, and returns a result with its dtype.
func attend(c *autograd.Call, layout *dist.Spec, scale float64) (result *autograd.Tensor) {
	in := c.Inputs()
	for i, t := range in {
		in[i] = c.MoveLike(op.AsType(c, t, layout.DType.Compute()), layout)
	}
	write := func(keys, values *autograd.Tensor, position int) []*autograd.Tensor {
		args := []any{in[0], in[1], in[2], keys, values, position, scale, fused.RunsPrograms(keys.Device())}
		results := c.Apply(nil, fused.AttendToCache, bridge.PackAll(args))
		result = results[0]
		return results[1:]
	}
	c.Payload.(*Cache).extend(c.Scope, layout, in[1:3], write)
	return op.AsType(c, result, layout.DType)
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
