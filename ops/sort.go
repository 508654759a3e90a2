package ops

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	const order = " NaN counts as the largest, and equal elements keep their order."
	const gathers = "when the axis is sharded and no other can be"
	descending := param("descending", bridge.KindBool).Or(false).Keyword()
	sorting := params{xParam, lastAxisParam, descending, param("stable", bridge.KindBool).Or(true).Keyword()}
	register(&record{
		Name: "argsort", Go: "ArgSort", Python: mainAndMethod,
		Doc: "Returns the indices that sort x along an axis." + order, Gathers: gathers,
		Params: sorting, Samples: samples{{reals(5, 2), 0}, {indices(3, 2, 7), -1, true}},
		Define: func(d *def) {
			axis := d.Axis("axis", d.In(0).NDim())
			defineRanking(d, axis, d.In(0).Shape[axis], d.Bool("descending"))
		},
	})
	register(&record{
		Name: "sort", Go: "Sort", Python: mainAndMethod,
		Doc: "Returns x sorted along an axis." + order, Gathers: gathers,
		Effects: checksIndices,
		Params:  sorting, Samples: samples{{reals(5, 2), 0}, {reals(7), -1, true}},
		Define: func(d *def) {
			axis, descending := d.Axis("axis", d.In(0).NDim()), d.Bool("descending")
			d.Expand(func(c *call) *handle {
				x := op.WholeAlong(c, c.Tensor(0), op.WithAxis(axis))
				order := op.ArgSort(c, x, op.WithAxis(axis), op.WithDescending(descending))
				return op.TakeAlongAxis(c, x, order, op.WithAxis(axis))
			})
		},
	})
	register(&record{
		Name: "whole_along", View: true,
		Doc:    "Returns x in a layout that does not cut the axis, so that several steps can share one move.",
		Params: params{xParam, lastAxisParam}, Samples: samples{{reals(5, 2)}},
		Define: func(d *def) {
			x := d.In(0)
			labels := labelsExcept(x.NDim(), d.Axis("axis", x.NDim()))
			d.Out(x.DType, x.Shape)
			d.Labels([][]int{labels}, labels)
			form.Portable(d, func(l *local) { l.Out[0] = l.In[0] })
			d.Grad(0, 0, autograd.Identity)
		},
	})
	selecting := params{
		xParam, param("k", bridge.KindInt), lastAxisParam, param("largest", bridge.KindBool).Or(true).Keyword(),
	}
	register(&record{
		Name: "topk", Go: "TopK", Python: mainAndMethod, Results: 2, Fields: []string{"values", "indices"},
		Effects: checksIndices,
		Doc: "Returns the k largest elements along an axis, or the k smallest, in order, and their indices." +
			order,
		Params: selecting, Samples: samples{{reals(5, 2), 2, 0}, {reals(2, 7), 3, -1, false}}, Define: defineTopK,
	})
	register(&record{
		Name:    "top_indices",
		Doc:     "Returns the indices of the top k elements along an axis, or of those in each piece between the cuts.",
		Params:  append(selecting, param("cuts", bridge.KindInts).Or(nil)),
		Samples: samples{{indices(3, 5, 2), 2, 0, true, []int{0, 3, 5}}, {reals(7), 2}}, Define: defineTopIndices,
	})
}

func defineRanking(d *def, axis, k int, descending bool) {
	labels := labelsExcept(d.In(0).NDim(), axis)
	d.Out(tensor.Int64, d.In(0).Shape.With(axis, k))
	d.Labels([][]int{labels}, labels)
	d.Constant()
	form.Portable(d, func(l *local) { l.Out[0] = l.Contiguous(rankAlong(l, l.In[0], axis, k, 0, descending)) })
}

func readTop(d *def) (axis, k int, largest bool) {
	x := d.In(0)
	axis, k = d.Axis("axis", x.NDim()), d.Int("k")
	if k < 0 || k > x.Shape[axis] {
		fault.Raise(fault.Value, "k must be from 0 to %d for axis %d of x, which has shape %v, got %d",
			x.Shape[axis], axis, x.Shape, k)
	}
	return axis, k, d.Bool("largest")
}

// top is a choice of k elements along an axis.
type top struct {
	axis, k int
	largest bool
}

func (t top) indices(c *call, x *handle, options ...op.TopIndicesOption) *handle {
	return op.TopIndices(c, x, t.k, append(options, op.WithAxis(t.axis), op.WithLargest(t.largest))...)
}

// of returns the chosen elements and their indices.
func (t top) of(c *call, x *handle) []*handle {
	chosen := t.indices(c, x)
	return []*handle{op.TakeAlongAxis(c, x, chosen, op.WithAxis(t.axis)), chosen}
}

func defineTopK(d *def) {
	axis, k, largest := readTop(d)
	t := top{axis, k, largest}
	d.ExpandAll(func(c *call) []*handle { return t.of(c, c.Tensor(0)) })
	onMesh(d, t.amongCandidates)
}

func defineTopIndices(d *def) {
	axis, k, largest := readTop(d)
	if d.Attr("cuts").IsNone() {
		defineRanking(d, axis, k, largest)
		return
	}
	x, cuts, starts := d.In(0), readCuts(d, 0, axis), []int{0}
	for piece, end := range cuts[1:] {
		starts = append(starts, starts[piece]+min(k, end-cuts[piece]))
	}
	d.Out(tensor.Int64, x.Shape.With(axis, starts[len(starts)-1]))
	d.Labels([][]int{sequence(x.NDim())}, labelsExcept(x.NDim(), axis))
	d.Constant()
	form.Portable(d, func(l *local) {
		l.Out[0] = l.Zeros(tensor.Int64, l.OutBox(0).Shape())
		first, end := piecesIn(cuts, l.InBox(0), axis)
		for piece := first; piece < end; piece++ {
			part := l.In[0].Slice(axis, cuts[piece]-cuts[first], cuts[piece+1]-cuts[piece], 1)
			count := starts[piece+1] - starts[piece]
			l.Copy(l.Out[0].Slice(axis, starts[piece], count, 1), rankAlong(l, part, axis, count, cuts[piece], largest))
		}
	})
}
