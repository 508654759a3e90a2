package ops

import (
	"cmp"
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// A scan carries state = state * factor + term along an axis. Without terms it
// starts at 1, and otherwise at 0. Its gradient is a scan in the other direction, and divides by nothing.
//
// Along a sharded axis, the ranks first share a summary of each piece: the product of its
// factors, and the state that it leaves when it starts from 0. Those give every rank its first state.
const (
	scanFactors = iota
	scanTerms
	scanSummaries
)

func init() {
	cumulative("cumulative_sum", "sums", 0, func(c *call, x *handle, axis int) *handle {
		return op.Scan(c, op.WithTerms(x), op.WithAxis(axis), op.WithInclusive(true))
	})
	cumulative("cumulative_prod", "products", 1, func(c *call, x *handle, axis int) *handle {
		return runFused(c, runningProducts, op.Scan(c, op.WithFactors(x), op.WithAxis(axis)), x, axis)[0]
	})
	common := params{
		tensorParam("factors").Or(nil), tensorParam("terms").Or(nil),
		lastAxisParam, param("reverse", bridge.KindBool).Or(false),
	}
	cuts := param("cuts", bridge.KindInts).Or(nil)
	register(&record{
		Name: "scan", Doc: "Returns the state before each element, or for terms alone with inclusive set, after it.",
		Params: append(slices.Clone(common), param("inclusive", bridge.KindBool).Or(false),
			cuts, tensorParam("summaries").Or(nil)),
		Samples: samples{{reals(5, 2), reals(5, 2), 0}, {reals(2, 7), nil, 1, true}, {nil, reals(7), 0, true, true}},
		Define:  defineScan,
	})
	register(&record{
		Name: "scan_summaries", Doc: "Returns what a scan needs to know of each piece between the cuts.",
		Params: append(common, cuts), Samples: samples{{indices(3, 5, 2), indices(3, 5, 2), 0, false, []int{0, 3, 5}}},
		Define: defineScanSummaries,
	})
}

func cumulative(name, what string, initial int64, run func(c *call, x *handle, axis int) *handle) {
	register(&record{
		Name: name, Go: goName(name), Python: mainAndMethod,
		Doc: "Returns the running " + what +
			" of x along an axis, which a vector need not name. Integers and bools give 64 bits.",
		Gathers: "with include_initial, as concat does",
		Params: params{
			xParam, param("axis", bridge.KindInt).Or(nil), dtypeParam,
			param("include_initial", bridge.KindBool).Or(false).Keyword(),
		},
		Samples: samples{{reals(5, 2), 0}, {reals(7)}, {reals(2, 5), -1, nil, true}},
		Define: func(d *def) {
			requireDims(d, 0, 1)
			x, dtype := d.In(0), d.DType("dtype", accumulatorOf(d.In(0).DType))
			if d.Attr("axis").IsNone() && x.NDim() > 1 {
				fault.Raise(fault.Value, "axis must be given, because x has shape %v", x.Shape)
			}
			axis, includeInitial := d.Axis("axis", x.NDim()), d.Bool("include_initial")
			d.Expand(func(c *call) *handle {
				result := asDType(c, run(c, widened(c, asDType(c, c.Tensor(0), dtype)), axis), dtype)
				if includeInitial {
					first := c.Uniform(dist.DenseSpec(dtype, x.Shape.With(axis, 1)), initial)
					return op.Concat(c, []*handle{first, result}, op.WithAxis(axis))
				}
				return result
			})
		},
	})
}

// asDType is astype that leaves out a cast which changes nothing.
func asDType(c *call, t *handle, dtype tensor.DType) *handle {
	if t.Spec().DType == dtype {
		return t
	}
	return op.AsType(c, t, dtype)
}

// readCuts reads the cuts attribute, and lets the planner cut the operand's axis at those places only.
func readCuts(d *def, operand, axis int) []int {
	n, cuts := d.In(operand).Shape[axis], []int(nil)
	if !d.Attr("cuts").IsNone() {
		cuts = d.Attr("cuts").Ints()
	}
	if len(cuts) < 2 || cuts[0] != 0 || cuts[len(cuts)-1] != n || !slices.IsSorted(cuts) ||
		len(slices.Compact(slices.Clone(cuts))) < len(cuts) {
		fault.Raise(fault.Value, "cuts must rise from 0 to %d, got %v", n, d.Attr("cuts"))
	}
	onMesh(d, cutOnlyAt(cuts, operand, axis))
	return cuts
}

// piecesIn returns the range of the pieces that a box holds.
func piecesIn(cuts []int, box dist.Box, axis int) (first, end int) {
	first, _ = slices.BinarySearch(cuts, box.Corner[axis])
	end, _ = slices.BinarySearch(cuts, box.Corner[axis]+box.Shape()[axis])
	return first, end
}

// scanner is what both scan ops read from their arguments.
type scanner struct {
	// given lists the operands among the factors and the terms that are not None.
	given              []int
	axis               int
	reverse, inclusive bool
	// state is float64 or int64, which wraps as every narrower integer would.
	dtype, state tensor.DType
	shape        tensor.Shape
}

func scannerOf(d *def) scanner {
	s := scanner{reverse: d.Bool("reverse"), dtype: d.Promote(scanFactors, scanTerms), state: tensor.Int64}
	s.given = slices.DeleteFunc([]int{scanFactors, scanTerms}, func(i int) bool { return d.In(i) == nil })
	if len(s.given) == 0 || !d.In(s.given[0]).Shape.Equal(d.In(s.given[len(s.given)-1]).Shape) {
		fault.Raise(fault.Value, "needs factors, terms, or both with one shape")
	}
	if s.dtype.IsFloat() {
		s.state = tensor.Float64
	}
	s.shape = d.In(s.given[0]).Shape
	s.axis = d.Axis("axis", len(s.shape))
	return s
}

// labels gives the factors and the terms the same labels.
func (s scanner) labels(d *def, axes []int) [][]int {
	labels := make([][]int, d.Operands())
	for _, i := range s.given {
		labels[i] = axes
	}
	return labels
}

func (s scanner) summaryShape(cuts []int) tensor.Shape {
	return s.shape.With(s.axis, (len(cuts)-1)*len(s.given))
}

// operands returns the factors and the terms that part gives for each of the given ones.
func (s scanner) operands(part func(nth, operand int) tensor.Dense) (operands [2]tensor.Dense) {
	for nth, i := range s.given {
		operands[i] = part(nth, i)
	}
	return operands
}

// firstState returns the state with which a scan of the operands begins, for each row of a shard.
func (s scanner) firstState(l *local, operands [2]tensor.Dense) tensor.Dense {
	start := tensor.IntScalar(1)
	if operands[scanTerms].Valid() {
		start = tensor.IntScalar(0)
	}
	return l.Full(s.state, l.In[s.given[0]].Shape().With(s.axis, 1), start)
}

func defineScanSummaries(d *def) {
	s := scannerOf(d)
	cuts := readCuts(d, s.given[0], s.axis)
	d.Out(s.state, s.summaryShape(cuts))
	d.Labels(s.labels(d, sequence(len(s.shape))), labelsExcept(len(s.shape), s.axis))
	d.Constant()
	form.Portable(d, func(l *local) {
		l.Out[0] = l.Full(s.state, l.OutBox(0).Shape(), tensor.FloatScalar(minusZero))
		first, end := piecesIn(cuts, l.InBox(s.given[0]), s.axis)
		for piece := first; piece < end; piece++ {
			operands := s.operands(func(_, i int) tensor.Dense {
				return l.In[i].Slice(s.axis, cuts[piece]-cuts[first], cuts[piece+1]-cuts[piece], 1)
			})
			for nth, i := range s.given {
				used := operands
				if i == scanFactors {
					used[scanTerms] = tensor.Dense{}
				}
				state := s.firstState(l, used)
				s.advance(l, state, used, false)
				l.Copy(l.Out[0].Slice(s.axis, nth*(len(cuts)-1)+piece, 1, 1), state)
			}
		}
	})
}

func defineScan(d *def) {
	s := scannerOf(d)
	s.inclusive = d.Bool("inclusive")
	if s.inclusive && s.given[0] == scanFactors {
		fault.Raise(fault.Value, "inclusive needs factors to be None")
	}
	axes, cuts := labelsExcept(len(s.shape), s.axis), []int(nil)
	labels := s.labels(d, axes)
	if summaries := d.In(scanSummaries); summaries != nil {
		cuts = readCuts(d, s.given[0], s.axis)
		if !summaries.Shape.Equal(s.summaryShape(cuts)) {
			fault.Raise(fault.Value, "summaries must have shape %v, got %v", s.summaryShape(cuts), summaries.Shape)
		}
		labels = s.labels(d, sequence(len(s.shape)))
		labels[scanSummaries] = axes
	} else {
		onMesh(d, s.summariseFirst)
	}
	d.Out(s.dtype, s.shape)
	d.Labels(labels, labels[s.given[0]])
	if s.given[0] == scanTerms && cuts == nil {
		d.Linear(scanTerms)
	}
	form.Portable(d, func(l *local) {
		operands := s.operands(func(_, i int) tensor.Dense { return l.In[i] })
		state := s.firstState(l, operands)
		if cuts != nil {
			first, end := piecesIn(cuts, l.OutBox(0), s.axis)
			pieces, from, count := len(cuts)-1, 0, first
			if s.reverse {
				from, count = end, pieces-end
			}
			s.advance(l, state,
				s.operands(func(nth, _ int) tensor.Dense {
					return l.In[scanSummaries].Slice(s.axis, nth*pieces+from, count, 1)
				}), false)
		}
		l.Out[0] = l.Cast(s.advance(l, state, operands, true), l.OutBox(0).DType())
	})
	// The formula covers the whole axis, and so also what reached this shard through the summaries.
	d.Constant(scanSummaries)
	uses := usesIn(scanFactors)
	if s.given[0] == scanFactors {
		uses |= usesOut(0)
	}
	d.GradAll(uses, func(c *call) []*handle {
		backwards := op.Scan(c, op.WithFactors(c.Tensor(scanFactors)), op.WithTerms(c.Grad),
			op.WithAxis(s.axis), op.WithReverse(!s.reverse), op.WithInclusive(s.inclusive))
		grads := []*handle{nil, backwards, nil}
		if c.Needs(scanFactors) {
			grads[scanFactors] = c.Mul(grads[scanTerms], c.Out(0))
		}
		if !c.Needs(scanTerms) {
			grads[scanTerms] = nil
		}
		return grads
	})
}

// advance takes state through the operands. With keep set, it returns the states on the way.
func (s scanner) advance(l *local, state tensor.Dense, operands [2]tensor.Dense, keep bool) (states tensor.Dense) {
	some := cmp.Or(operands[scanFactors], operands[scanTerms])
	if l.Device != tensor.CPU {
		return s.advanceOnDevice(l, state, operands, some.Shape())
	}
	stored := s.state
	if s.dtype == tensor.Float32 && some.DType() == tensor.Float32 {
		stored = tensor.Float32
	}
	for i, operand := range operands {
		if operand.Valid() {
			operands[i] = l.Contiguous(l.Cast(operand, stored))
		}
	}
	if keep {
		states = l.New(stored, some.Shape())
	}
	switch n := some.Shape()[s.axis]; stored {
	case tensor.Float32:
		scanRows[float32, float64](l, s, n, state, operands, states)
	case tensor.Float64:
		scanRows[float64, float64](l, s, n, state, operands, states)
	default:
		scanRows[int64, int64](l, s, n, state, operands, states)
	}
	return states
}

func dataOrNil[T any](d tensor.Dense) []T {
	if !d.Valid() {
		return nil
	}
	return tensor.Data[T](d)
}

func scanRows[T float32 | float64 | int64, S float64 | int64](
	l *local, s scanner, n int, state tensor.Dense, operands [2]tensor.Dense, states tensor.Dense,
) {
	// A task takes this many neighbouring rows together, so that it uses whole cache lines.
	const strip = 256
	factors, terms, out := dataOrNil[T](operands[scanFactors]), dataOrNil[T](operands[scanTerms]), dataOrNil[T](states)
	inner, all := state.Shape()[s.axis+1:].Size(), tensor.Data[S](state)
	strips, first, step := (inner+strip-1)/strip, 0, inner
	if s.reverse {
		first, step = (n-1)*inner, -inner
	}
	l.ForRange(state.Shape()[:s.axis].Size()*strips, n*min(inner, strip), func(start, stop int) {
		for item := start; item < stop; item++ {
			outer, column := item/strips, item%strips*strip
			running := all[outer*inner+column:][:min(strip, inner-column)]
			for at, left := outer*n*inner+column+first, n; left > 0; at, left = at+step, left-1 {
				if left%4096 == 0 {
					l.CheckInterrupt()
				}
				for j, before := range running {
					after := before
					if factors != nil {
						after *= S(factors[at+j])
					}
					if terms != nil {
						after += S(terms[at+j])
					}
					running[j] = after
					if s.inclusive {
						before = after
					}
					if out != nil {
						out[at+j] = T(before)
					}
				}
			}
		}
	})
}
