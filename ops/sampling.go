package ops

import (
	"math"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

var drawsAndChecks = (autograd.Draws | autograd.MayRaise).Always

func init() {
	register(&record{
		Name: "bernoulli", Go: "Bernoulli", Python: mainAndMethod, Effects: drawsAndChecks,
		Doc:    "Returns 1 with each probability in input, and otherwise 0, in its dtype and layout.",
		Params: params{inputParam, generatorParam}, Samples: samples{{within(0, 1, 5, 2)}},
		Define: func(d *def) {
			requireFloat(d, 0)
			dtype := d.In(0).DType
			d.Expand(func(c *call) *handle {
				p := settled(c, op.Detach(c, c.Tensor(0)))
				p = checked(c, p, op.LogicalAnd(c, op.GreaterEqual(c, p, 0), op.LessEqual(c, p, 1)),
					"input must hold probabilities, from 0 to 1")
				return op.AsType(c, op.Less(c, uniformLike(c, p), p), dtype)
			})
		},
	})
	register(&record{
		Name: "multinomial", Go: "Multinomial", Python: mainAndMethod,
		Effects: drawsAndChecks, Define: defineMultinomial,
		Doc:     "Returns num_samples indices for a vector, or each row of a matrix, drawn in proportion to its elements.",
		Gathers: "the running sums, for several samples with replacement",
		Params: params{
			inputParam, param("num_samples", bridge.KindInt),
			param("replacement", bridge.KindBool).Or(false), generatorParam,
		},
		Samples: samples{{within(0.1, 2, 2, 5), 2}, {within(0.1, 2, 3), 4, true}},
	})
	register(&record{
		Name: "randperm", Go: "RandPerm", Python: inMain, Creates: true, Effects: draws,
		Doc:    "Returns the integers below n in a random order.",
		Params: params{param("n", bridge.KindInt), dtypeParam, generatorParam}, Samples: samples{{7}},
		Define: func(d *def) {
			shape, dtype := d.Shape("n"), d.DType("dtype", tensor.Int64)
			bits, isFloat := precisionBits[dtype]
			if isFloat && shape[0] > 1<<bits || dtype == tensor.Bool ||
				!tensor.IntScalar(int64(max(shape[0]-1, 0))).Fits(dtype) {
				fault.Raise(fault.Type, "dtype must hold every integer below %d, got %v", shape[0], dtype)
			}
			d.Expand(func(c *call) *handle {
				keys := template(c, tensor.Float64, shape)
				return placedLike(c, op.AsType(c, op.ArgSort(c, uniformLike(c, keys)), dtype), keys)
			})
		},
	})
}

// uniformLike draws float64 from [0, 1), in the shape and layout of t.
func uniformLike(c *call, t *handle) *handle {
	seed, number := nextDraw(c, t.Spec().Shape.Size())
	return op.RandFill(c, blankFor(c, t, tensor.Float64), seed, number)
}

func defineMultinomial(d *def) {
	requireFloat(d, 0)
	shape, count := d.In(0).Shape, d.Int("num_samples")
	if len(shape) != 1 && len(shape) != 2 || shape[len(shape)-1] == 0 {
		fault.Raise(fault.Value, "input must be a vector or a matrix, with one or more categories, got shape %v", shape)
	}
	categories, repeats := shape[len(shape)-1], d.Bool("replacement") && count > 1
	if count < 1 || count > categories && !repeats {
		fault.Raise(fault.Value,
			"num_samples must be positive, and without replacement at most the %d categories, got %d",
			categories, count)
	}
	shape.With(len(shape)-1, count).Check("the result")
	d.Expand(func(c *call) *handle {
		p := op.AsType(c, settled(c, op.Detach(c, c.Tensor(0))), tensor.Float64)
		p = checked(c, p, op.LogicalAnd(c, op.GreaterEqual(c, p, 0), op.Less(c, p, math.Inf(1))),
			"input must hold finite numbers that are not negative")
		if repeats {
			return drawnFromSums(c, op.Reshape(c, p, []int{shape.Size() / categories, categories}),
				shape.With(len(shape)-1, count))
		}
		// Each category waits an exponential time at its own rate, and the first to arrive are drawn.
		waits := op.Maximum(c, op.Negative(c, op.Log1p(c, op.Negative(c, uniformLike(c, p)))), 0x1p-60)
		first := op.TopK(c, c.Sub(op.Log(c, p), op.Log(c, waits)), count)
		isDrawn := op.Greater(c, first[0], math.Inf(-1))
		// The indices are made to depend on the check, so that a device cannot hand them out before it.
		keys := checked(c, first[0], isDrawn,
			"each row of input must have as many positive elements as are drawn from it")
		return op.Where(c, op.IsNaN(c, keys), 0, first[1])
	})
}

// drawnFromSums looks uniform numbers up in the rows' running sums.
// Those of row i are scaled to lie from i to i+1, so one search serves all.
func drawnFromSums(c *call, p *handle, shape tensor.Shape) *handle {
	rows, categories := p.Spec().Shape[0], p.Spec().Shape[1]
	sums := op.CumulativeSum(c, replicated(c, p), op.WithAxis(1))
	totals := op.Narrow(c, sums, 1, categories-1, 1)
	totals = checked(c, totals, op.Greater(c, totals, 0), "each row of input must have a positive element")
	starts := withLastAxis(c, op.Arange(c, rows))
	low := op.AsType(c, starts, tensor.Float64)
	drawn := c.Add(low,
		uniformLike(c, c.Uniform(dist.DenseSpec(tensor.Float64, tensor.Shape{rows, shape[len(shape)-1]}), 0)))
	drawn = op.Minimum(c, drawn, op.NextAfter(c, c.Add(low, 1), 0))
	found := op.SearchSorted(c, op.Flatten(c, c.Add(low, c.Div(sums, totals))), drawn, op.WithSide("right"))
	return op.Reshape(c, c.Sub(found, c.Mul(starts, categories)), shape)
}
