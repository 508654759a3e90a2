package kvcache

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

var (
	cacheParam = bridge.Param{Name: "cache", Kind: bridge.KindPayload}
	maskParam  = bridge.Param{Name: "mask"}.Or(nil)
)

// Positions is the op of [Cache.Positions].
var Positions = &autograd.Op{
	Name: "cache_positions", Effects: (autograd.WritesState | autograd.MayRaise).Always,
	Params: []bridge.Param{
		cacheParam, {Name: "count", Kind: bridge.KindInt}, bridge.Param{Name: "limit", Kind: bridge.KindInt}.Or(nil),
		maskParam,
	},
	Define: func(d *autograd.Def) {
		count, limit := d.Shape("count")[0], math.MaxInt
		if !d.Attr("limit").IsNone() {
			limit = d.Int("limit")
		}
		if mask := d.In(0); mask != nil && (mask.NDim() != 2 || mask.Shape[1] != count) {
			fault.Raise(fault.Value, "mask must be (batch, %d), for the new tokens, got %v", count, mask.Shape)
		}
		d.Expand(func(c *autograd.Call) *autograd.Tensor { return positions(c, count, limit) })
	},
}

func positions(c *autograd.Call, count, limit int) *autograd.Tensor {
	require := func(tokens int) {
		if tokens > limit {
			fault.Raise(fault.Index, "the sequence would have %d tokens, but there are only %d positions",
				tokens, limit)
		}
	}
	mask := c.Tensor(0)
	counts, length := c.Payload.(*Cache).next(c.Scope)
	switch {
	case mask == nil && counts == nil:
		require(length + count)
		return op.Add(c, op.Arange(c, count), length)
	case mask == nil:
		for _, have := range counts {
			require(have + count)
		}
		return op.Add(c, op.Arange(c, count), fused.Ints(c.Scope, counts, len(counts), 1))
	case counts == nil:
		counts = slices.Repeat([]int{length}, mask.Spec().Shape[0])
	case len(counts) != mask.Spec().Shape[0]:
		fault.Raise(fault.Value, "mask must have the cache's %d rows, got shape %v", len(counts), mask.Spec().Shape)
	}
	isReal := fused.ReadMask(c.Scope, mask)
	places := make([]int, len(isReal))
	for i := range places {
		if isReal[i] {
			counts[i/count]++
		}
		// Padding takes the position before it, so that it never lies past a table's end.
		require(counts[i/count])
		places[i] = max(counts[i/count]-1, 0)
	}
	like := op.ZerosLike(c, op.AsType(c, mask, tensor.Int64))
	return op.Add(c, like, fused.Ints(c.Scope, places, len(counts), count))
}

// Attention is the op of [Cache.Attend].
var Attention = &autograd.Op{
	Name: "cached_attention", Effects: (autograd.WritesState | autograd.MayRaise).Always,
	Params: []bridge.Param{
		{Name: "query"}, {Name: "key"}, {Name: "value"}, cacheParam,
		bridge.Param{Name: "scale", Kind: bridge.KindFloat}.Or(nil), maskParam,
		bridge.Param{Name: "window", Kind: bridge.KindInt}.Or(nil),
	},
	Define: func(d *autograd.Def) {
		requireHeads(d)
		query, key := d.In(0).Shape, d.In(1).Shape
		dtype, scale := d.Promote(0, 1, 2), 1/math.Sqrt(float64(max(query[3], 1)))
		if !d.Attr("scale").IsNone() {
			scale = d.Float("scale")
		}
		placements, window := cutByBatchOrHead(d), windowFrom(d.Attr("window"))
		copies := fused.KeyCopies(query[1], key[1], fused.RanksAlong(d.Mesh, placements, 1))
		layout := dist.DenseSpec(dtype, key.With(1, key[1]*copies)).On(d.Mesh, placements)
		d.Expand(func(c *autograd.Call) *autograd.Tensor {
			return attend(c, fused.Addition{Keys: layout, Copies: copies, Window: window}, scale)
		})
	},
}

func requireHeads(d *autograd.Def) {
	query, key := d.In(0).Shape, d.In(1).Shape
	for i := range 3 {
		if in := d.In(i); !in.DType.IsFloat() {
			fault.Raise(fault.Type, "%s must have a floating-point dtype, got %v", d.Label(i), in.DType)
		} else if in.NDim() != 4 || !in.Shape.With(1, 0).Equal(query.With(1, 0)) {
			fault.Raise(fault.Value, "%s must have one shape with the others, (batch, heads, tokens, width), "+
				"apart from its heads, got %v", d.Label(i), in.Shape)
		}
	}
	divides := key[1] == query[1] || 0 < key[1] && key[1] < query[1] && query[1]%key[1] == 0
	if value := d.In(2).Shape; value[1] != key[1] || !divides {
		fault.Raise(fault.Value, "key %v and value %v must have one number of heads, which divides that of query %v",
			key, value, query)
	}
	if mask, want := d.In(3), (tensor.Shape{query[0], query[2]}); mask != nil && !mask.Shape.Equal(want) {
		fault.Raise(fault.Value, "mask must be (batch, new tokens), which is %v, got %v", want, mask.Shape)
	}
}

// attend puts the operands in the layout of the added keys, and returns a result with their dtype.
func attend(c *autograd.Call, added fused.Addition, scale float64) (result *autograd.Tensor) {
	in, layout := c.Inputs()[:3], added.Keys
	shape := in[0].Spec().Shape
	added.Real = fused.ReadMask(c.Scope, c.Tensor(3))
	for i, t := range in {
		t = op.AsType(c, t, layout.DType)
		if i == 0 && shape[1] != layout.Shape[1] {
			t = op.Reshape(c, t, layout.Shape.With(2, shape[1]/layout.Shape[1]*shape[2]))
		} else if i > 0 && added.Copies > 1 {
			t = op.Repeat(c, t, added.Copies, op.WithAxis(1))
		}
		in[i] = c.MoveLike(t, layout)
	}
	added.Sources = in[1:]
	c.Payload.(*Cache).extend(c.Scope, added,
		func(keys, values *autograd.Tensor, slots *fused.Slots) []*autograd.Tensor {
			args := []any{
				in[0], in[1], in[2], keys, values, slots.First, &fused.Step{Slots: slots},
				scale, fused.RunsPrograms(keys.Device()),
			}
			results := c.Apply(nil, fused.AttendToCache, bridge.PackAll(args))
			result = results[0]
			return results[1:]
		})
	if shape[1] == layout.Shape[1] {
		return result
	}
	return op.Reshape(c, result, shape)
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
