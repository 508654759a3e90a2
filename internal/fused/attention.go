package fused

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/internal/weight"
	"github.com/meshcast/meshcast/tensor"
)

// The operands of attentionHalf after the stream.
const (
	queryOperand, keyOperand, valueOperand, outputOperand = 1, 6, 11, 13
	biasOperand, allowedOperand, buffersOperand           = 14, 15, 16
	// These follow the weight of the queries or of the keys.
	normOffset, tablesOffset = 2, 4
)

// attentionHalf's masks are (batch, groups, heads in a group, queries, keys), or broadcast to that.
var attentionHalf = &autograd.Op{
	Name: "fused_attention", Results: autograd.ListResult,
	Params: []bridge.Param{
		required("x"),
		required("query"), nullable("query_bias"), nullable("query_gain"),
		nullable("query_offset"), nullable("query_tables"),
		required("key"), nullable("key_bias"), nullable("key_gain"), nullable("key_offset"), nullable("key_tables"),
		required("value"), nullable("value_bias"), required("output"), nullable("bias"), nullable("allowed"),
		nullable("keys"), nullable("values"), attribute("position", bridge.KindOperand), stepParam, returnsBuffers,
	},
	Define: func(d *autograd.Def) {
		x, queries, keys := d.In(0).Shape, d.In(queryOperand).Shape[:2], d.In(keyOperand).Shape[:2]
		in := make([][]int, buffersOperand, buffersOperand+2)
		in[0], in[outputOperand] = streamLabels, groupedAlong(d.In(outputOperand), 1)
		for _, operand := range []int{queryOperand, keyOperand, valueOperand} {
			in[operand], in[operand+1] = groupedAlong(d.In(operand), 0), groupedAlong(d.In(operand+1), 0)
		}
		for _, operand := range []int{queryOperand + tablesOffset, keyOperand + tablesOffset} {
			if tables := d.In(operand); tables != nil {
				in[operand] = append(autograd.BroadcastLabels(tables.Shape[:1], x[:1]), dist.Whole, dist.Whole)
			}
		}
		for _, operand := range []int{biasOperand, allowedOperand} {
			if mask := d.In(operand); mask != nil {
				lead := autograd.BroadcastLabels(mask.Shape[:2], tensor.Shape{x[0], keys[0]})
				in[operand] = append(lead, dist.Whole, dist.Whole, dist.Whole)
			}
		}
		d.Out(d.In(0).DType, x)
		labelled(d, append(in, headLabels, headLabels), withBuffers(d, buffersOperand, streamLabels)...)
		costsProducts(d, 2*(queries.Size()+keys.Size()))
		setKernel(d, attentionKernel[float32], attentionKernel[float64])
		setCachedForm(d, buffersOperand, attentionForm)
	},
}

// sizes describes one rank's share of attentionHalf.
type sizes struct{ batch, tokens, groups, perGroup, width int }

func sizesOf(l *dist.Local) sizes {
	x, keys := l.In[0].Shape(), l.In[keyOperand].Shape()
	return sizes{x[0], x[1], keys[0], l.In[queryOperand].Shape()[1] / keys[1], keys[1]}
}

func attentionKernel[T kernel.Float](l *dist.Local) {
	layer, n := l.Payload.(*Step).layer, sizesOf(l)
	at, heads := &layer.Attention, n.groups*n.perGroup
	projected := weight.Products(l.Stream, asRows(l), term(l, queryOperand), term(l, keyOperand), term(l, valueOperand))
	prepareHeads[T](l, projected[0], &layer.Query, queryOperand)
	prepareHeads[T](l, projected[1], &layer.Key, keyOperand)
	merged := l.New(tensor.DTypeOf[T](), projected[0].Shape())
	byHead := func(rows tensor.Dense) stack[T] {
		row := rows.Shape()[1]
		return stack[T]{kernel.MatrixOf(tensor.Data[T](rows), row, 1), n.tokens * row, n.width}
	}
	job := headsJob[T]{
		batch: n.batch, heads: heads, keyHeads: n.groups, tokens: n.tokens, width: n.width,
		query: byHead(projected[0]), key: byHead(projected[1]), value: byHead(projected[2]), out: byHead(merged),
		scale: at.Scale, causal: at.Causal, fill: at.Fill, blind: at.Blind,
	}
	if mask := l.In[biasOperand]; mask.Valid() {
		job.bias = l.Reshape(l.Cast(mask, merged.DType()), ungrouped(mask.Shape(), 1))
	}
	if mask := l.In[allowedOperand]; mask.Valid() {
		job.allowed = l.Reshape(mask, ungrouped(mask.Shape(), 1))
	}
	if l.In[buffersOperand].Valid() {
		job.runCached(l.Stream, l.In[buffersOperand], l.In[buffersOperand+1], slotsOf(l))
	} else {
		job.run(l.Stream)
	}
	finish(l, merged, outputOperand)
}

// prepareHeads normalises and rotates, in place, the product with the weight that is an operand.
func prepareHeads[T kernel.Float](l *dist.Local, projected tensor.Dense, h *Heads[Operand], operand int) {
	if !h.IsNormed && h.Pairs == nil {
		return
	}
	all, row, width := tensor.Data[T](projected), projected.Shape()[1], sizesOf(l).width
	tables := floats[T](l, operand+tablesOffset)
	var gain, offset []T
	if h.IsNormed {
		gain, offset = gainAndOffset[T](l, operand+normOffset, width)
	}
	l.ForRange(projected.Shape()[0], 4*row, func(first, stop int) {
		before := make([]T, width)
		for i := first * row; i < stop*row; i += width {
			head := all[i:][:width]
			if h.IsNormed {
				kernel.Rows[T]().Normalize(h.Norm.Norm, head, head, gain, offset)
			}
			if h.Pairs != nil {
				copy(before, head)
				// Rows of the batch may share their tables.
				rotate(head, before, tables[i/row*2*width%len(tables):], h.Pairs)
			}
		}
	})
}

func attentionForm(l form.Local) []*prim.Node {
	layer, n, byHead := l.Payload.(*Step).layer, sizesOf(l.Local), []int{0, 2, 1, 3}
	settings, heads, dtype := &layer.Attention, n.groups*n.perGroup, prim.DType(layer.DType)
	project := func(operand, count int, h *Heads[Operand]) *prim.Node {
		x := termForm(l, operand, layer.DType).Reshape(n.batch, n.tokens, count, n.width)
		if h.IsNormed {
			x = normForm(x, h.Norm.Norm, l.Node(operand+normOffset), l.Node(operand+normOffset+1))
		}
		if h.Pairs != nil {
			x = rotateForm(l, x, l.Node(operand+tablesOffset).As(x.DType), h.Pairs)
		}
		return x.As(dtype).Permute(byHead)
	}
	at := prim.Attention{
		Query: project(queryOperand, heads, &layer.Query), Key: project(keyOperand, n.groups, &layer.Key),
		Value: project(valueOperand, n.groups, &Heads[Operand]{}), Scale: settings.Scale,
		Fill: settings.Fill, Blind: settings.Blind,
	}
	var results []*prim.Node
	if l.In[buffersOperand].Valid() {
		at.Query = at.Query.Reshape(n.batch, n.groups, n.perGroup*n.tokens, n.width)
		results = throughCache(l, buffersOperand, at)
	} else {
		results = append(results, withoutCache(l, at, n, settings.Causal))
	}
	merged := results[0].Reshape(n.batch, heads, n.tokens, n.width).
		Permute(byHead).Reshape(n.batch*n.tokens, heads*n.width)
	results[0] = finishForm(l, merged, outputOperand, layer.DType)
	return results
}

func withoutCache(l form.Local, at prim.Attention, n sizes, causal bool) *prim.Node {
	for _, x := range []**prim.Node{&at.Key, &at.Value} {
		repeated := (*x).Reshape(n.batch, n.groups, 1, n.tokens, n.width).BroadcastTo([]int{
			n.batch, n.groups, n.perGroup, n.tokens, n.width,
		})
		*x = repeated.Reshape(at.Query.Shape...)
	}
	mask := func(operand int) *prim.Node {
		if !l.In[operand].Valid() {
			return nil
		}
		return l.Node(operand).Reshape(ungrouped(l.In[operand].Shape(), 1)...)
	}
	at.Bias, at.Allowed = mask(biasOperand), mask(allowedOperand)
	if causal {
		at.Position = 0
	}
	return at.Result()
}
