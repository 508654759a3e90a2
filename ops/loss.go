package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

var (
	reductionParam = param("reduction", bridge.KindString).Or("mean").Keyword()
	targetParam    = tensorParam("target")
)

// losses gives each element's loss. It takes the operands as floats of 32 bits or more, or nil.
type losses = func(c *call, in []*handle) *handle

func init() {
	pair := samples{{reals(5, 2), reals(5, 2)}, {reals(7), reals(7), "none"}}
	register(&record{
		Name: "mse_loss", Go: "MSELoss", Python: inFunctional,
		Doc:    "Returns the squared difference of input and target, which have one shape.",
		Params: params{inputParam, targetParam, reductionParam}, Samples: pair,
		Define: func(d *def) {
			defineLoss(d, lossReduction(d), func(c *call, in []*handle) *handle {
				return op.Square(c, c.Sub(in[0], in[1]))
			})
		},
	})
	register(&record{
		Name: "l1_loss", Go: "L1Loss", Python: inFunctional,
		Doc:    "Returns the absolute difference of input and target, which have one shape.",
		Params: params{inputParam, targetParam, reductionParam}, Samples: pair[:1],
		Define: func(d *def) { defineLoss(d, lossReduction(d), smoothDistances(0)) },
	})
	register(&record{
		Name: "smooth_l1_loss", Go: "SmoothL1Loss", Python: inFunctional,
		Doc:    "Returns the absolute difference of input and target less beta / 2, or where that difference is below beta, its square over 2 * beta.",
		Params: params{inputParam, targetParam, reductionParam, floatParam("beta", 1).Keyword()}, Samples: pair[1:],
		Define: func(d *def) {
			if !(d.Float("beta") >= 0) {
				fault.Raise(fault.Value, "beta must not be negative, got %v", d.Float("beta"))
			}
			defineLoss(d, lossReduction(d), smoothDistances(d.Float("beta")))
		},
	})
	register(&record{
		Name: "kl_div", Go: "KLDiv", Python: inFunctional,
		Doc: `Returns target * (log(target) - input), for an input of log-probabilities. The reduction "batchmean" gives the divergence ` +
			`of each row on average, and "mean" divides by the number of elements.`,
		Params: params{
			inputParam, targetParam, reductionParam, param("log_target", bridge.KindBool).Or(false).Keyword(),
		},
		Samples: samples{{reals(5, 2), within(0.1, 1, 5, 2), "batchmean"}, {reals(7), reals(7), "none", true}},
		Define: func(d *def) {
			defineLoss(d, d.Choice("reduction", "mean", "batchmean", "sum", "none"), divergences(d.Bool("log_target")))
		},
	})
	register(&record{
		Name: "binary_cross_entropy_with_logits", Go: "BinaryCrossEntropyWithLogits", Python: inFunctional,
		Doc: "Returns the cross entropy of the sigmoid of input against target, times weight. The positive term counts pos_weight times.",
		Params: params{
			inputParam, targetParam, tensorParam("weight").Or(nil), reductionParam,
			tensorParam("pos_weight").Or(nil).Keyword(),
		},
		Samples: samples{{reals(5, 2), within(0, 1, 5, 2)}, {reals(3), within(0, 1, 3), reals(3), "sum", reals()}},
		Define:  func(d *def) { defineLoss(d, lossReduction(d), binaryCrossEntropies) },
	})
	register(&record{
		Name: "nll_loss", Go: "NLLLoss", Python: inFunctional, Effects: checksIndices, Define: defineNLLLoss,
		Doc: "Returns minus the elements of input, (batch, classes, ...) or (classes,), that the ids in target name, times their classes' weight. " +
			"The mean divides by the total weight of the ids that are not ignored.",
		Params: append(classOperands[:3:3], ignoreIndexParam, reductionParam),
		Samples: samples{
			{reals(5, 3), indices(3, 5)}, {reals(2, 3, 2), indices(3, 2, 2), within(0.5, 2, 3), 1, "none"},
		},
	})
}

func lossReduction(d *def) string { return d.Choice("reduction", "mean", "sum", "none") }

// defineLoss serves an input and a target of one shape, to which any other operands broadcast.
func defineLoss(d *def, how string, each losses) {
	requireFloat(d, 0)
	shape := d.In(0).Shape
	if target := d.In(1); !shape.Equal(target.Shape) {
		fault.Raise(fault.Value, "target must have the shape of input, %v, got %v", shape, target.Shape)
	}
	for i := 2; i < d.Operands(); i++ {
		if in := d.In(i); in != nil && !autograd.BroadcastsTo(in.Shape, shape) {
			fault.Raise(fault.Value, "%s has shape %v, which does not broadcast to that of input, %v",
				d.Label(i), in.Shape, shape)
		}
	}
	dtype := d.Promote(0, 1)
	d.Expand(func(c *call) *handle {
		in := c.Inputs()
		for i, t := range in {
			if t != nil {
				in[i] = asDType(c, t, dtype.Compute())
			}
		}
		losses := each(c, in)
		switch how {
		case "sum":
			losses = op.Sum(c, losses)
		case "mean":
			losses = op.Mean(c, losses)
		case "batchmean":
			losses = c.Div(op.Sum(c, losses), shape[:min(1, len(shape))].Size())
		}
		return op.AsType(c, losses, dtype)
	})
}

func smoothDistances(beta float64) losses {
	return func(c *call, in []*handle) *handle {
		difference := settled(c, c.Sub(in[0], in[1]))
		distance := op.Abs(c, difference)
		if beta == 0 {
			return distance
		}
		isNear := op.Less(c, distance, beta)
		return op.Where(c, isNear, c.Div(op.Square(c, op.Where(c, isNear, difference, 0)), 2*beta),
			c.Sub(distance, beta/2))
	}
}

func divergences(logTarget bool) losses {
	return func(c *call, in []*handle) *handle {
		input, target := in[0], settled(c, in[1])
		if logTarget {
			return c.Mul(op.Exp(c, target), c.Sub(target, input))
		}
		return c.Mul(target, c.Sub(op.Log(c, op.Where(c, op.Equal(c, target, 0), 1, target)), input))
	}
}

func binaryCrossEntropies(c *call, in []*handle) *handle {
	x, target, weight, positiveWeight := settled(c, in[0]), settled(c, in[1]), in[2], in[3]
	positive := c.Mul(target, softened(c, op.Negative(c, x)))
	if positiveWeight != nil {
		positive = c.Mul(positive, positiveWeight)
	}
	all := c.Add(positive, c.Mul(c.Sub(1, target), softened(c, x)))
	if weight != nil {
		all = c.Mul(all, weight)
	}
	return all
}

func defineNLLLoss(d *def) {
	requireFloat(d, 0)
	requireDims(d, 0, 1)
	requireInteger(d, 1)
	x, how, ignored := d.In(0), lossReduction(d), d.Int("ignore_index")
	axis := min(x.NDim()-1, 1)
	classes, rows := x.Shape[axis], slices.Delete(slices.Clone(x.Shape), axis, axis+1)
	if !d.In(1).Shape.Equal(rows) || classes == 0 {
		fault.Raise(fault.Value,
			"target must have shape %v for input of shape %v, whose axis %d holds one or more classes, got %v",
			rows, x.Shape, axis, d.In(1).Shape)
	}
	requireClassWeights(d, 2, classes)
	d.Expand(func(c *call) *handle {
		ids := asIDs(c, c.Tensor(1))
		counts := op.NotEqual(c, ids, ignored)
		ids = idsBelow(c, op.Where(c, counts, ids, 0), classes, "target must be in [0, %d) or be ignore_index")
		picked := op.TakeAlongAxis(c, c.Tensor(0), op.ExpandDims(c, ids, op.WithAxes([]int{axis})), op.WithAxis(axis))
		weights := op.AsType(c, counts, x.DType.Compute())
		if weight := c.Tensor(2); weight != nil {
			weights = op.Where(c, counts, asDType(c, op.Take(c, weight, ids, op.WithAxis(0)), x.DType.Compute()), 0)
		}
		losses := c.Mul(op.Where(c, counts, op.Negative(c, widened(c, op.Reshape(c, picked, rows))), 0), weights)
		if how != "none" {
			losses = op.Sum(c, losses)
		}
		if how == "mean" {
			losses = c.Div(losses, op.Sum(c, weights))
		}
		return op.AsType(c, losses, x.DType)
	})
}

func requireClassWeights(d *def, operand, classes int) {
	if weight := d.In(operand); weight != nil {
		requireFloat(d, operand)
		if !weight.Shape.Equal(tensor.Shape{classes}) {
			fault.Raise(fault.Value, "weight must have one entry for each class, shape %v, got %v",
				tensor.Shape{classes}, weight.Shape)
		}
	}
}
