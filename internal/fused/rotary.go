package fused

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
)

// RotaryTables picks each token's factors out of the user's cosines and sines, which it numbers end to end.
// Element (row, token, j) of the result is signs[j] times element first[j] + row*by_row[j] + token*by_token[j].
var RotaryTables = &autograd.Op{
	Name: "rotary_tables",
	Params: []bridge.Param{
		attribute("tables", bridge.KindTensorList), attribute("first", bridge.KindInts),
		attribute("by_row", bridge.KindInts),
		attribute("by_token", bridge.KindInts), attribute("signs", bridge.KindInts),
		attribute("rows", bridge.KindInt), attribute("tokens", bridge.KindInt), attribute("dtype", bridge.KindDType),
	},
	Define: func(d *autograd.Def) {
		first := d.Attr("first").Ints()
		byRow := d.Attr("by_row").Ints()
		byToken := d.Attr("by_token").Ints()
		signs := d.Attr("signs").Ints()
		rows, tokens, dtype := d.Int("rows"), d.Int("tokens"), d.DType("dtype", 0)
		if !slices.ContainsFunc(byRow, func(step int) bool { return step != 0 }) {
			rows = 1
		}
		d.Expand(func(c *autograd.Call) *autograd.Tensor {
			indices, flat := make([]int, 0, rows*tokens*len(first)), c.Inputs()
			for i := range rows * tokens {
				for j := range first {
					indices = append(indices, first[j]+i/tokens*byRow[j]+i%tokens*byToken[j])
				}
			}
			for i, table := range flat {
				flat[i] = op.Reshape(c, op.AsType(c, table, dtype), []int{-1})
			}
			picked := op.Take(c, op.Concat(c, flat), Ints(c.Scope, indices, len(indices)))
			return op.Multiply(c, op.Reshape(c, picked, []int{rows, tokens, len(first)}),
				Ints(c.Scope, signs, len(signs)))
		})
	},
}

// rotate is as Heads describes.
func rotate[T kernel.Float](out, x, tables []T, pairs []int) {
	width := len(out)
	ones, others, oneBy, otherBy := pairs[:width], pairs[width:][:width], tables[:width], tables[width:][:width]
	for j := range out {
		out[j] = x[ones[j]]*oneBy[j] + x[others[j]]*otherBy[j]
	}
}

// rotateForm takes x as (batch, tokens, heads, width).
func rotateForm(l form.Local, x, tables *prim.Node, pairs []int) *prim.Node {
	width := x.Shape[3]
	picked := x.Permute([]int{3, 0, 1, 2}).Take(HostInts(l.Stream, pairs)).Permute([]int{1, 2, 3, 0})
	terms := picked.Mul(tables.Reshape(tables.Shape[0], tables.Shape[1], 1, 2*width))
	return terms.Region([]int{0, 0, 0, 0}, x.Shape).Add(terms.Region([]int{0, 0, 0, width}, x.Shape))
}
