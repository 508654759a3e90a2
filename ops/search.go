package ops

import (
	"slices"
	"sort"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	register(&record{
		Name: "nonzero", Go: "Nonzero", Python: mainAndMethod, Results: autograd.ListResult, Effects: findsItsShape,
		Doc:     "Returns, for each axis, the indices of the elements of x that are not zero, in row-major order.",
		Gathers: "always, as bools", Params: params{xParam},
		Samples: samples{{indices(2, 5, 2)}, {flags(7)}}, Define: defineNonzero,
	})
	register(&record{
		Name: "searchsorted", Go: "SearchSorted", Python: inMain, Effects: searchSortedEffects,
		Doc: `Returns where each element of x2 belongs in the sorted vector x1: before equal elements, or with side="right", after them. ` +
			"If x1 is not sorted, sorter has the indices that sort it.",
		Params: params{
			tensorParam("x1"), param("x2", bridge.KindOperand), param("side", bridge.KindString).Or("left").Keyword(),
			tensorParam("sorter").Or(nil).Keyword(),
		},
		// Only a constant sample is sorted.
		Samples: samples{{indices(1, 5), reals(2, 7)}, {indices(1, 7), 0, "right", indices(7, 7)}},
		Define:  defineSearchSorted,
	})
	register(&record{
		Name: "isin", Go: "IsIn", Python: inMain,
		Doc: "Returns whether each element of x1 is among those of x2, or with invert, is not.",
		Params: params{
			param("x1", bridge.KindOperand), param("x2", bridge.KindOperand),
			param("invert", bridge.KindBool).Or(false).Keyword(),
		},
		Samples: samples{{indices(9, 5, 2), indices(9, 7)}, {3, indices(4, 2, 2), true}}, Define: defineIsIn,
	})
	const distinct = "Returns the distinct elements of x in order, with every NaN on its own"
	unique("values", distinct+".", "values")
	unique("counts", distinct+", and how often each occurs.", "values", "counts")
	unique("inverse", distinct+", and for each element of x its index among them.", "values", "inverse_indices")
	unique("all", distinct+
		", the row-major index where each first occurs, each element's index among them, and how often each occurs.",
		uniqueFields...)
	register(&record{
		Name: "group_equal", Results: 3, Doc: "Returns the last three results of unique_all.",
		Effects: findsItsShape,
		Params:  params{xParam}, Samples: samples{{indices(4, 5, 2)}},
		Define: func(d *def) {
			d.Constant()
			d.Kernel(groupEqual)
			form.SetUnplanned(d, groupEqualForm)
		},
	})
}

func defineNonzero(d *def) {
	requireDims(d, 0, 1)
	d.ExpandAll(func(c *call) []*handle { return op.TruePositions(c, asDType(c, c.Tensor(0), tensor.Bool)) })
}

// defineLookup gives the result the shape of one operand. Each rank looks in its own part of the other.
// It returns the dtype whose keys serve both.
func defineLookup(d *def, result tensor.DType, sought, searched int) tensor.DType {
	dtype := d.Promote(0, 1)
	for i := range 2 {
		// A scalar stands for the nearest value of a float tensor's dtype, as in a comparison.
		d.ComputeIn(widest(dtype), i)
		if d.IsScalar(i) && d.In(1-i).DType.IsFloat() {
			d.ComputeIn(dtype, i)
		}
	}
	labels, kept := make([][]int, d.Operands()), d.In(sought).NDim()
	labels[sought], labels[searched] = sequence(kept), sequence(kept + d.In(searched).NDim())[kept:]
	d.Out(result, d.In(sought).Shape)
	d.Labels(labels, labels[sought])
	d.Constant()
	return dtype
}

// A binary search costs about as much as this many elements of other ops.
const searchCost = 32

// defineSearchSorted counts the elements before each value. The counts in the pieces of a sharded x1 add up.
func defineSearchSorted(d *def) {
	x1, side := d.In(0), d.Choice("side", "left", "right")
	if x1.NDim() != 1 {
		fault.Raise(fault.Value, "x1 must have one dimension, got shape %v", x1.Shape)
	}
	if sorter := d.In(2); sorter != nil {
		requireInteger(d, 2)
		if !sorter.Shape.Equal(x1.Shape) {
			fault.Raise(fault.Value, "sorter must have the shape of x1, %v, got %v", x1.Shape, sorter.Shape)
		}
		d.Expand(func(c *call) *handle {
			sorted := op.TakeAlongAxis(c, c.Tensor(0), c.Tensor(2), op.WithAxis(0))
			return op.SearchSorted(c, sorted, c.In(1), op.WithSide(side))
		})
		return
	}
	dtype, right := defineLookup(d, tensor.Int64, 1, 0), side == "right"
	d.Kernel(func(l *local) {
		sorted, sought, places := keysOf(l, l.In[0], dtype), keysOf(l, l.In[1], dtype), tensor.Data[int64](l.NewOut(0))
		l.ForRange(len(sought), searchCost, func(start, stop int) {
			for i, key := range sought[start:stop] {
				places[start+i] = int64(sort.Search(len(sorted), func(j int) bool {
					return sorted[j] > key || sorted[j] == key && !right
				}))
			}
		})
	})
	form.SetOne(d, func(l form.Local) *node {
		return countBefore(keysForm(l.Node(0), dtype), keysForm(l.Node(1), dtype), right)
	})
}

func defineIsIn(d *def) {
	dtype, invert := defineLookup(d, tensor.Bool, 0, 1), d.Bool("invert")
	d.Rule.Reduction = tensor.Max
	if invert {
		d.Rule.Reduction = tensor.Min
	}
	d.Kernel(func(l *local) {
		sought, set, out := keysOf(l, l.In[0], dtype), keysOf(l, l.In[1], dtype), tensor.Data[bool](l.NewOut(0))
		for i, e := range interruptibly(l.Stream, newRanker(l.Stream, len(set), len(set)).first(set, false)) {
			set[i] = e.key
		}
		l.ForRange(len(sought), searchCost, func(start, stop int) {
			for i, key := range sought[start:stop] {
				_, found := slices.BinarySearch(set, key)
				out[start+i] = (found && (key != nanKey || !dtype.IsFloat())) != invert
			}
		})
	})
	form.SetOne(d, func(l form.Local) *node { return isInForm(l, dtype).Ne(invert) })
}

var uniqueFields = []string{"values", "indices", "inverse_indices", "counts"}

// unique registers an op that returns some of the uniqueFields. A value's gradient goes to its first occurrence.
func unique(name, doc string, fields ...string) {
	r := &record{
		Name: "unique_" + name, Go: goName("unique_" + name), Python: inMain, Doc: doc, Gathers: "always",
		Effects: (autograd.ShapeFromValues | autograd.MayRaise).Always,
		Params:  params{xParam}, Samples: samples{{indices(4, 5, 2)}, {reals(5)}},
		Define: func(d *def) {
			d.ExpandAll(func(c *call) (results []*handle) {
				x := replicated(c, c.Tensor(0))
				groups := op.GroupEqual(c, x)
				flat := op.Reshape(c, x, []int{x.Spec().Shape.Size()})
				all := append([]*handle{op.TakeAlongAxis(c, flat, groups[0], op.WithAxis(0))}, groups...)
				for _, field := range fields {
					results = append(results, all[slices.Index(uniqueFields, field)])
				}
				return results
			})
		},
	}
	if len(fields) > 1 {
		r.Results, r.Fields = len(fields), fields
	}
	register(r)
}

func groupEqual(l *local) {
	x := l.In[0]
	sorted := newRanker(l.Stream, x.Size(), x.Size()).first(keysOf(l, x, x.DType()), false)
	begins := func(i int) bool {
		return i == 0 || sorted[i].key != sorted[i-1].key || sorted[i].key == nanKey && x.DType().IsFloat()
	}
	groups := 0
	for i := range interruptibly(l.Stream, sorted) {
		if begins(i) {
			groups++
		}
	}
	l.Out = append(l.Out, l.New(tensor.Int64, tensor.Shape{groups}),
		l.New(tensor.Int64, x.Shape()), l.Zeros(tensor.Int64, tensor.Shape{groups}))
	firsts := tensor.Data[int64](l.Out[0])
	inverse := tensor.Data[int64](l.Out[1])
	counts := tensor.Data[int64](l.Out[2])
	group := -1
	for i, e := range interruptibly(l.Stream, sorted) {
		if begins(i) {
			group++
			firsts[group] = e.index
		}
		inverse[e.index] = int64(group)
		counts[group]++
	}
}
