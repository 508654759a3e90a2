package ops

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/tensor"
)

// These steps run on the CPU and on meta. They hand each other ragged values, which dist/ragged.go describes.

var (
	countsParam, rowsParam = tensorParam("counts"), tensorParam("rows")
	stacksParams           = params{rowsParam, countsParam, tensorParam("gate_up"), tensorParam("down")}
	// pairs is the number of indices, and so of all ranks' rows.
	pairsParam = param("pairs", bridge.KindInt)

	countRows   = step("count_rows", indicesParam, tensorParam("like"))
	shareCounts = step("share_counts", countsParam)
	spreadRows  = step("spread_rows", xParam, indicesParam, tensorParam("weights").Or(nil), countsParam)
	regroupRows = step("regroup_rows", rowsParam, countsParam, param("to_experts", bridge.KindBool))
	// mixRows adds up each token's rows, and dotRows takes the dot product of each with the token's row of x.
	mixRows = step("mix_rows", rowsParam, indicesParam, tensorParam("weights").Or(nil))
	dotRows = step("dot_rows", rowsParam, indicesParam, xParam)
	// expertProducts returns the experts' outputs and, if it keeps them, the products with gate_up.
	expertProducts = step("expert_products",
		append(stacksParams[:4:4], pairsParam, param("keeps", bridge.KindBool), activationParam)...)
	// expertProductsGrad takes the outputs' gradient.
	// It returns that of the inputs, and those of the two stacks, if asked.
	expertProductsGrad = step("expert_products_grad",
		append(stacksParams[:4:4], tensorParam("hidden"), tensorParam("inputs").Or(nil),
			pairsParam, param("of_inputs", bridge.KindBool), param("of_stacks", bridge.KindBool), activationParam)...)
)

func init() {
	countRows.Define, countRows.Effects = defineCountRows, checksIndices
	shareCounts.Define, regroupRows.Define = defineShareCounts, defineRegroupRows
	spreadRows.Define, mixRows.Define, dotRows.Define = defineSpreadRows, defineMixRows, defineDotRows
	expertProducts.Define, expertProducts.Results = defineExpertProducts, autograd.ListResult
	expertProductsGrad.Define, expertProductsGrad.Results = defineExpertProductsGrad, autograd.ListResult
}

// rowLoops are the loops over a row of float32 or of float64.
type rowLoops[T kernel.Float] struct {
	add, multiply func(out, a, b []T)
	fill          func(out []T, x T)
	sum           func(a []T) T
	activations   map[string]gateLoops[T]
}

// gateLoops are an activation, and what multiplies a gradient by its slope.
type gateLoops[T kernel.Float] struct {
	value func(out, a []T)
	grad  func(out, a, grad []T)
}

func gateLoopsOf(f func(float64) float64, grad func(out, a, grad []float64)) gateLoops[float64] {
	return gateLoops[float64]{func(out, a []float64) {
		for i, x := range a {
			out[i] = f(x)
		}
	}, grad}
}

var (
	singleRows = rowLoops[float32]{vector.Add, vector.Multiply, vector.Fill, vector.Sum, map[string]gateLoops[float32]{
		"silu": {vector.SiLU, vector.SiLUGrad}, "relu": {vector.ReLU, vector.ReLUGrad},
		"gelu": {vector.GELU, vector.GELUGrad}, "gelu_tanh": {vector.GELUTanh, vector.GELUTanhGrad},
	}}
	doubleRows = rowLoops[float64]{
		kernel.Add[float64], kernel.Multiply[float64], kernel.Fill[float64], kernel.Sum[float64],
		map[string]gateLoops[float64]{
			"silu":      gateLoopsOf(kernel.SiLU, kernel.Chain[float64](kernel.SiLUSlope)),
			"relu":      gateLoopsOf(relu[float64], kernel.ReLUGrad[float64]),
			"gelu":      gateLoopsOf(kernel.GELU, kernel.Chain[float64](kernel.GELUSlope)),
			"gelu_tanh": gateLoopsOf(kernel.GELUTanh, kernel.Chain[float64](kernel.GELUTanhSlope)),
		},
	}
)

func defineCountRows(d *def) {
	shape := d.In(1).Shape
	inLayout(d, tensor.Int64, shape, func(d *def) { tape.FixLayouts(d, d.In(1)) })
	onlyCopies(d)
	d.Kernel(func(l *local) {
		_, starts := sortByExpert(l, checkedIDs(l, "indices", l.In[0], shape[0]), l.OutBox(0))
		for e, counts := 0, tensor.Data[int](l.NewOut(0)); e < len(counts); e++ {
			counts[e] = starts[e+1] - starts[e]
		}
	})
}

// placesOf sorts the indices, which are operand 1, for the experts that an operand has.
func placesOf(l *local, operand int) (places []int, count int) {
	places, starts := sortByExpert(l, tensor.Data[int64](l.Contiguous(l.Cast(l.In[1], tensor.Int64))), l.InBox(operand))
	return places, starts[len(starts)-1]
}

func lastLength(d tensor.Dense) int { return d.Shape()[d.NDim()-1] }

func defineSpreadRows(d *def) {
	x, cells, pairs := d.In(0), d.In(3).Shape, d.In(1).Shape.Size()
	shape := tensor.Shape{cells[0], cells[1], cells[2], parallel.CeilDiv(pairs, cells.Size()), x.Shape[x.NDim()-1]}
	raggedLike(d, 3, x.DType, shape)
	onlyCopies(d)
	if d.In(2) != nil {
		tape.SetFLOPs(d, float64(pairs*shape[4]))
		d.Kernel(byPrecision(x.DType, singleRows.spread, doubleRows.spread))
		return
	}
	d.Kernel(func(l *local) {
		places, count := placesOf(l, 3)
		l.Out[0] = sortedRows(l, l.In[0], places, count)
	})
}

func (v rowLoops[T]) spread(l *local) {
	places, count := placesOf(l, 3)
	x, weights, width, k := floatsOf[T](l, l.In[0]), floatsOf[T](l, l.In[2]), lastLength(l.In[0]), lastLength(l.In[1])
	sorted, to := newFloats[T](l.Stream, tensor.Shape{count, width})
	l.ForRange(len(places), width, func(start, stop int) {
		for i := start; i < stop; i++ {
			if places[i] >= 0 {
				row := to[places[i]*width:][:width]
				v.fill(row, weights[i])
				v.multiply(row, row, x[i/k*width:][:width])
			}
		}
	})
	l.Out[0] = l.Cast(sorted, l.In[0].DType())
}

func defineMixRows(d *def) {
	rows, ids := d.In(0), d.In(1)
	shape := ids.Shape.With(ids.NDim()-1, rows.Shape[4])
	inLayout(d, rows.DType, shape, func(d *def) { sumOverExperts(d, rows.DType, shape, 1, d.In(0)) })
	flopsPerElement(d, 1, 2*rows.Shape[4])
	d.Kernel(byPrecision(rows.DType, singleRows.mix, doubleRows.mix))
}

func (v rowLoops[T]) mix(l *local) {
	places, _ := placesOf(l, 0)
	rows := floatsOf[T](l, l.In[0])
	weights := floatsOr[T](l, l.In[2], len(places), 1)
	width := lastLength(l.In[0])
	k := lastLength(l.In[1])
	sums, to := newFloats[T](l.Stream, l.OutBox(0).Shape())
	l.ForRange(len(to)/max(width, 1), (k+1)*width, func(start, stop int) {
		term := make([]T, width)
		for token := start; token < stop; token++ {
			sum := to[token*width:][:width]
			clear(sum)
			for i := token * k; i < (token+1)*k; i++ {
				if places[i] >= 0 {
					v.fill(term, weights[i])
					v.multiply(term, term, rows[places[i]*width:][:width])
					v.add(sum, sum, term)
				}
			}
		}
	})
	l.Out[0] = l.Cast(sums, l.OutBox(0).DType())
}

func defineDotRows(d *def) {
	dtype, shape := d.In(0).DType.Compute(), d.In(1).Shape
	inLayout(d, dtype, shape, func(d *def) { sumOverExperts(d, dtype, shape, 1, d.In(0)) })
	flopsPerElement(d, 1, 2*d.In(0).Shape[4])
	d.Kernel(byPrecision(dtype, singleRows.dots, doubleRows.dots))
}

func (v rowLoops[T]) dots(l *local) {
	places, _ := placesOf(l, 0)
	rows, x, width, k := floatsOf[T](l, l.In[0]), floatsOf[T](l, l.In[2]), lastLength(l.In[0]), lastLength(l.In[1])
	dots := tensor.Data[T](l.NewOut(0))
	l.ForRange(len(places), width, func(start, stop int) {
		terms := make([]T, width)
		for i := start; i < stop; i++ {
			dots[i] = 0
			if places[i] >= 0 && width > 0 {
				v.multiply(terms, rows[places[i]*width:][:width], x[i/k*width:][:width])
				dots[i] = v.sum(terms)
			}
		}
	})
}

// startsOf returns where each of a rank's experts has its rows, given their counts by sender.
func startsOf(l *local, counts tensor.Dense) []int {
	starts, senders := make([]int, counts.Shape()[0]+1), lastLength(counts)
	for i, count := range tensor.Data[int](l.Contiguous(counts)) {
		starts[i/senders+1] += count
	}
	for e := range starts[1:] {
		starts[e+1] += starts[e]
	}
	return starts
}

// costsExperts counts so many passes of the rows through both stacks.
func costsExperts(d *def, passes int) {
	gateUp := d.In(2).Shape
	costsProduct(d, passes*d.Int("pairs")*gateUp[1]/2*3, gateUp[2])
}

func defineExpertProducts(d *def) {
	rows, activation := d.In(0), d.Attr("activation").Object.(string)
	if d.Bool("keeps") {
		raggedLike(d, 0, rows.DType, rows.Shape, rows.Shape.With(4, d.In(2).Shape[1]))
	} else {
		raggedLike(d, 0, rows.DType, rows.Shape)
	}
	costsExperts(d, 1)
	d.Kernel(byPrecision(rows.DType,
		func(l *local) { singleRows.products(l, activation) },
		func(l *local) { doubleRows.products(l, activation) }))
}

// eachGate calls body, in parallel, with the bounds of each row among hidden units, and that row's gates and ups.
func eachGate[T kernel.Float](s share, both tensor.Dense, body func(start, stop int, gates, ups []T)) {
	all, hidden := tensor.Data[T](s.Cast(both, tensor.DTypeOf[T]())), both.Shape()[1]/2
	s.ForRange(min(s.count, len(all)), 4*hidden, func(first, last int) {
		for row := first; row < last; row++ {
			body(row*hidden, (row+1)*hidden, all[2*row*hidden:][:hidden], all[(2*row+1)*hidden:][:hidden])
		}
	})
}

func (v rowLoops[T]) products(l *local, activation string) {
	rows, gateUp, down, activate := l.In[0], l.In[2], l.In[3], v.activations[activation].value
	hidden, keeps := lastLength(down), len(l.Out) > 1
	l.Out[0] = l.New(rows.DType(), rows.Shape())
	if keeps {
		l.Out[1] = l.New(rows.DType(), rows.Shape().With(1, 2*hidden))
	}
	eachShare(l, startsOf(l, l.In[1]), func(s share) {
		var both tensor.Dense
		if keeps {
			both = s.rows(l.Out[1])
		} else {
			both = s.New(rows.DType(), tensor.Shape{s.count, 2 * hidden})
		}
		s.multiply(both, s.rows(rows), s.matrix(gateUp).SwapAxes(0, 1))
		gated, to := newFloats[T](s.Stream, tensor.Shape{s.count, hidden})
		eachGate(s, both, func(start, stop int, gates, ups []T) {
			activate(to[start:stop], gates)
			v.multiply(to[start:stop], to[start:stop], ups)
		})
		s.multiply(s.rows(l.Out[0]), gated, s.matrix(down).SwapAxes(0, 1))
	})
}

func defineExpertProductsGrad(d *def) {
	dtype, activation := d.In(0).DType, d.Attr("activation").Object.(string)
	ofInputs, ofStacks, passes := d.Bool("of_inputs"), d.Bool("of_stacks"), 0
	var ragged, stacks []tensor.Shape
	if ofInputs {
		ragged, passes = []tensor.Shape{d.In(0).Shape}, passes+1
	}
	if ofStacks {
		stacks, passes = []tensor.Shape{d.In(2).Shape, d.In(3).Shape}, passes+1
	}
	raggedAndStacks(d, 0, dtype, ragged, stacks)
	costsExperts(d, passes)
	d.Kernel(byPrecision(dtype,
		func(l *local) { singleRows.productsGrad(l, activation, ofInputs, ofStacks) },
		func(l *local) { doubleRows.productsGrad(l, activation, ofInputs, ofStacks) }))
}

func (v rowLoops[T]) productsGrad(l *local, activation string, ofInputs, ofStacks bool) {
	grad, gateUp, down, both, inputs, gate := l.In[0], l.In[2], l.In[3], l.In[4], l.In[5], v.activations[activation]
	var stacks []tensor.Dense
	if ofInputs {
		l.Out[0] = l.New(grad.DType(), grad.Shape())
	}
	last := len(l.Out) - 1
	if ofStacks {
		stacks = []tensor.Dense{l.NewOut(last - 1), l.NewOut(last)}
	}
	hidden := lastLength(down)
	eachShare(l, startsOf(l, l.In[1]), func(s share) {
		// The gradient of the gated units gives way, row by row, to those units.
		gated, units := newFloats[T](s.Stream, tensor.Shape{s.count, hidden})
		ofBoth, to := newFloats[T](s.Stream, tensor.Shape{s.count, 2 * hidden})
		s.multiply(gated, s.rows(grad), s.matrix(down))
		eachGate(s, s.rows(both), func(start, stop int, gates, ups []T) {
			row, ofGates, ofUps := units[start:stop], to[2*start:][:hidden], to[2*start+hidden:][:hidden]
			v.multiply(ofGates, row, ups)
			gate.grad(ofGates, gates, ofGates)
			copy(ofUps, row)
			gate.value(row, gates)
			v.multiply(ofUps, ofUps, row)
			v.multiply(row, row, ups)
		})
		if ofInputs {
			s.multiply(s.rows(l.Out[0]), ofBoth, s.matrix(gateUp))
		}
		if ofStacks {
			s.multiply(s.matrix(stacks[0]), ofBoth.SwapAxes(0, 1), s.rows(inputs))
			s.multiply(s.matrix(stacks[1]), s.rows(grad).SwapAxes(0, 1), gated)
		}
	}, stacks...)
}
