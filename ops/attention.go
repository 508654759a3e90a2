package ops

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

var (
	attentionOperands = params{
		tensorParam("query"), tensorParam("key"), tensorParam("value"), tensorParam("attn_mask").Or(nil),
	}
	attentionSettings = params{
		param("dropout_p", bridge.KindFloat).Or(0.0), param("is_causal", bridge.KindBool).Or(false),
		param("scale", bridge.KindFloat).Or(nil),
	}
)

func init() {
	register(&record{
		Name: "scaled_dot_product_attention", Go: "ScaledDotProductAttention",
		Python: inFunctional, Effects: attentionEffects,
		Doc: "Returns softmax(query @ key.mT * scale + attn_mask) @ value, where scale is 1 / sqrt(width) unless it is given. " +
			"A bool mask is true where a query may look, is_causal lets query i see keys 0 to i, and a query that sees nothing gets zeros. " +
			"With enable_gqa, each key and value head serves a group of query heads.",
		Gathers: "keys and values that are sharded along the width, or along the sequence while the queries are not, if no leading axis can take over",
		Params: slices.Concat(attentionOperands, attentionSettings, params{
			param("enable_gqa", bridge.KindBool).Or(false), generatorParam,
		}),
		Define: defineAttention,
		Samples: samples{
			{reals(2, 3, 1), reals(2, 3, 1), reals(2, 3, 2), nil, 0.0, true},
			{reals(3, 2), reals(2, 2), reals(2, 1), reals(3, 2), 0.25, false, 0.5},
			{reals(2, 2, 1), reals(1, 3, 1), reals(3, 1), flags(2, 1, 3)},
		},
	})
}

// attention describes one call, once its leading axes are broadcast.
type attention struct {
	dropout, scale float64
	causal         bool
	dtype          tensor.DType
}

func attentionOf(d *def) attention {
	shape := d.In(0).Shape
	a := attention{
		probability(d, "dropout_p"), 1 / math.Sqrt(float64(max(shape[len(shape)-1], 1))),
		d.Bool("is_causal"), d.Promote(0, 1, 2),
	}
	if !d.Attr("scale").IsNone() {
		a.scale = d.Float("scale")
	}
	return a
}

// lastTwo splits the shape of a stack of matrices.
func lastTwo(shape tensor.Shape) (lead tensor.Shape, rows, columns int) {
	n := len(shape) - 2
	return shape[:n:n], shape[n], shape[n+1]
}

// attentionBatch checks the operands' shapes, and returns the result's leading axes and the
// query heads for each key head.
func attentionBatch(d *def) (batch tensor.Shape, group int) {
	q, k, v := d.In(0).Shape, d.In(1).Shape, d.In(2).Shape
	batch, queries, width := lastTwo(q)
	keyLead, keys, keyWidth := lastTwo(k)
	valueLead, values, _ := lastTwo(v)
	if width != keyWidth {
		fault.Raise(fault.Value, "query has shape %v and key has shape %v, but their last lengths must be equal", q, k)
	}
	if keys != values {
		fault.Raise(fault.Value, "key has shape %v and value has shape %v, but there must be one value for each key",
			k, v)
	}
	group = 1
	if d.Bool("enable_gqa") {
		for i := range 3 {
			requireDims(d, i, 3)
		}
		heads, keyHeads := q[len(q)-3], k[len(k)-3]
		if keyHeads != v[len(v)-3] || keyHeads == 0 || heads%keyHeads != 0 {
			fault.Raise(fault.Value,
				"key %v and value %v must have one number of heads, which divides that of query %v", k, v, q)
		}
		group, keyLead, valueLead = heads/keyHeads, keyLead.With(len(k)-3, heads), valueLead.With(len(v)-3, heads)
	}
	for _, lead := range []tensor.Shape{keyLead, valueLead} {
		var ok bool
		if batch, ok = tensor.BroadcastShapes(batch, lead); !ok {
			fault.Raise(fault.Value,
				"query %v, key %v and value %v have leading axes that do not broadcast; for grouped heads, pass enable_gqa=True", q, k, v)
		}
	}
	if mask, scores := d.In(3), append(slices.Clone(batch), queries, keys); mask != nil {
		requireDType(d, 3, func(dtype tensor.DType) bool { return dtype == tensor.Bool || dtype.IsFloat() },
			"the bool or a floating-point")
		if !autograd.BroadcastsTo(mask.Shape, scores) {
			fault.Raise(fault.Value, "attn_mask has shape %v, which does not broadcast to that of the scores, %v",
				mask.Shape, scores)
		}
	}
	return batch, group
}

func defineAttention(d *def) {
	for i := range 3 {
		requireFloat(d, i)
		requireDims(d, i, 2)
	}
	a := attentionOf(d)
	batch, group := attentionBatch(d)
	onMesh(d, a.alongSequence(batch, group))
	d.Expand(func(c *call) *handle {
		in := c.Inputs()
		for i, t := range in[:3] {
			if i > 0 && group != 1 {
				t = repeatHeads(c, t, group)
			}
			in[i] = withLead(c, t, batch)
		}
		seed, number := a.draw(c, scoreCount(in[0], in[1]))
		return a.heads(c, in, seed, number)
	})
}

// withLead broadcasts a stack of matrices to some leading axes.
func withLead(c *call, t *handle, lead tensor.Shape) *handle {
	if own, rows, columns := lastTwo(t.Spec().Shape); !own.Equal(lead) {
		return op.BroadcastTo(c, t, append(slices.Clone(lead), rows, columns))
	}
	return t
}

func (a attention) draw(c *call, scores int) (seed, number any) {
	if a.dropout > 0 {
		return nextDraw(c, scores)
	}
	return 0, 0
}

// heads attends with a query, a key and a value that have the same leading axes, and a mask.
func (a attention) heads(c *call, in []*handle, seed, number any) *handle {
	return runFused(c, attendHeads, in[0], in[1], in[2], in[3], seed, number, a.dropout, a.causal, a.scale)[0]
}

// repeatHeads gives each head of t that many neighbouring copies.
func repeatHeads(c *call, t *handle, copies int) *handle {
	shape := t.Spec().Shape
	heads := len(shape) - 3
	spread := slices.Insert(slices.Clone(shape), heads+1, 1)
	repeated := op.BroadcastTo(c, op.Reshape(c, t, spread), spread.With(heads+1, copies))
	return op.Reshape(c, repeated, shape.With(heads, shape[heads]*copies))
}

// steps holds all the scores at once. It serves second derivatives and the gradient of a mask.
func (a attention) steps(c *call, in []*handle, seed, number any) *handle {
	wide := func(i int) *handle { return op.AsType(c, in[i], a.dtype.Compute()) }
	scores, never := op.MatMul(c, c.Mul(wide(0), a.scale), op.MatrixTranspose(c, wide(1))), math.Inf(-1)
	_, queries, keys := lastTwo(scores.Spec().Shape)
	if in[3] != nil && in[3].Spec().DType == tensor.Bool {
		scores = op.Where(c, in[3], scores, never)
	} else if in[3] != nil {
		scores = c.Add(scores, wide(3))
	}
	if a.causal {
		scores = op.Where(c, op.LessEqual(c, op.Arange(c, keys), withLastAxis(c, op.Arange(c, queries))), scores, never)
	}
	if keys > 0 {
		blind := op.Equal(c, op.Max(c, op.Detach(c, scores), op.WithAxis(-1), op.WithKeepDims(true)), never)
		scores = op.Where(c, blind, 0, op.Softmax(c, op.Where(c, blind, 0, scores)))
	}
	if a.dropout > 0 {
		scores = runFused(c, dropByDraw, scores, seed, number, a.dropout)[0]
	}
	return op.AsType(c, op.MatMul(c, scores, wide(2)), a.dtype)
}

// scoreCount returns how many weights the queries give the keys.
func scoreCount(queries, keys *handle) int {
	lead, rows, _ := lastTwo(queries.Spec().Shape)
	_, columns, _ := lastTwo(keys.Spec().Shape)
	return lead.Size() * rows * columns
}
