package ops

import (
	"math"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// A row's loss follows from four sums over its classes, so a sharded class axis needs one
// all-reduce for the rows' peaks and one for their sums. With z the logits less their peak, and
// q the weighted, smoothed target distribution, the loss is log(sumOfExp) * sumOfQ - sumOfQZ.
const (
	sumOfExp = iota
	sumOfQ
	sumOfQZ
	// sumOfWeight is what the row counts for in a mean.
	sumOfWeight
	classSumCount
)

var (
	ignoreIndexParam = param("ignore_index", bridge.KindInt).Or(-100).Keyword()
	smoothingParam   = param("label_smoothing", bridge.KindFloat).Or(0.0).Keyword()
	classOperands    = params{inputParam, tensorParam("target"), tensorParam("weight").Or(nil)}
)

// wideCrossEntropy does not round its loss to 16 bits. Unlike a cast of the logits, that takes no memory.
var wideCrossEntropy = step("cross_entropy",
	append(classOperands[:3:3], ignoreIndexParam, reductionParam, smoothingParam)...)

func init() {
	wideCrossEntropy.Effects = crossEntropyEffects
	wideCrossEntropy.Define = func(d *def) { defineCrossEntropy(d, true) }
	register(&record{
		Name: "cross_entropy", Go: "CrossEntropy", Python: inFunctional, Effects: crossEntropyEffects,
		Doc: "Returns the negative log-likelihood of target, for logits with the classes on the last axis. " +
			"The target holds class ids, or probabilities in the shape of input. The mean divides by the total weight of the ids that are not ignored. " +
			"If the classes are sharded, only a few numbers for each row move.",
		Params: wideCrossEntropy.Params, Define: func(d *def) { defineCrossEntropy(d, false) },
		Samples: samples{
			{reals(5, 3), indices(3, 5)}, {reals(2, 2, 5), indices(5, 2, 2), nil, 1, "none", 0.2},
			{reals(3, 3), indices(3, 3), within(0.5, 2, 3), 0, "mean", 0.1},
			{reals(3), within(0, 1, 3), nil, -100, "sum", 0.1},
		},
	})
}

// classLoss describes a cross entropy.
type classLoss struct {
	classes   int
	ignored   int
	smoothing float64
	dtype     tensor.DType
}

func classLossOf(d *def) classLoss {
	x := d.In(0)
	return classLoss{x.Shape[x.NDim()-1], d.Int("ignore_index"), probability(d, "label_smoothing"), x.DType}
}

func defineCrossEntropy(d *def, wide bool) {
	requireFloat(d, 0)
	requireDims(d, 0, 1)
	x, target, e, how := d.In(0), d.In(1), classLossOf(d), lossReduction(d)
	if wide {
		e.dtype = e.dtype.Compute()
	}
	last := x.NDim() - 1
	soft := target.DType.IsFloat() && target.Shape.Equal(x.Shape)
	if !soft {
		requireInteger(d, 1)
		if !x.Shape[:last].Equal(target.Shape) {
			fault.Raise(fault.Value,
				"target must have shape %v for input of shape %v, whose last axis holds the classes, got %v",
				x.Shape[:last], x.Shape, target.Shape)
		}
	}
	if e.classes == 0 {
		fault.Raise(fault.Value, "input must have one or more classes on its last axis, got shape %v", x.Shape)
	}
	requireClassWeights(d, 2, e.classes)
	loss := func(c *call, target, weight *handle, peaksFirst bool) *handle {
		logits, peak := c.Tensor(0), (*handle)(nil)
		if soft || peaksFirst {
			peak = op.Max(c, op.Detach(c, logits), op.WithAxis(last))
		}
		if soft {
			return e.finish(c, e.steps(c, logits, peak, target, weight, nil), how)
		}
		return e.finish(c,
			runFused(c, classSums, logits, target, weight, peak, e.ignored, e.smoothing, how != "none")[0], how)
	}
	d.Expand(func(c *call) *handle { return loss(c, c.Tensor(1), c.Tensor(2), false) })
	onMesh(d, keepLogitsInPlace(loss))
}

// finish turns the sums, which are stacked on the first axis, into the result.
func (e classLoss) finish(c *call, sums *handle, how string) *handle {
	loss, _ := e.finishWithTotal(c, sums, how)
	return loss
}

// finishWithTotal also returns what a mean was divided by.
func (e classLoss) finishWithTotal(c *call, sums *handle, how string) (loss, total *handle) {
	sums = settled(c, sums)
	part := func(t *handle, i int) *handle { return op.Narrow(c, t, 0, i, 1) }
	losses := c.Sub(c.Mul(op.Log(c, part(sums, sumOfExp)), part(sums, sumOfQ)), part(sums, sumOfQZ))
	rows := sums.Spec().Shape[1:]
	switch how {
	case "none":
		losses = op.Reshape(c, losses, rows)
	case "sum":
		losses = op.Sum(c, losses)
	default:
		both := op.Concat(c, []*handle{losses, part(sums, sumOfWeight)})
		totals := settled(c, op.Sum(c, both, op.WithAxes(sequence(len(rows) + 1)[1:])))
		total = op.Reshape(c, part(totals, 1), tensor.Shape{})
		losses = c.Div(op.Reshape(c, part(totals, 0), tensor.Shape{}), total)
	}
	return op.AsType(c, losses, e.dtype), total
}

// steps returns the sums for a target of probabilities.
// Each row counts once, unless counts has terms that add up to its weight.
func (e classLoss) steps(c *call, logits, peak, target, weight, counts *handle) *handle {
	dtype := e.dtype.Compute()
	z := c.Sub(op.AsType(c, logits, dtype), withLastAxis(c, op.AsType(c, peak, dtype)))
	target = op.AsType(c, target, dtype)
	q := c.Add(c.Mul(target, 1-e.smoothing), e.smoothing/float64(e.classes))
	if weight != nil {
		q = c.Mul(q, op.AsType(c, weight, dtype))
	}
	if counts == nil {
		counts = op.FullLike(c, op.Detach(c, z), 1/float64(e.classes))
	}
	// A class that is impossible, and has no share of the target, adds nothing.
	finite := op.Where(c, op.Equal(c, op.Where(c, op.Equal(c, q, 0), z, 0), math.Inf(-1)), 0, z)
	sums := []*handle{sumOfExp: op.Exp(c, z), sumOfQ: q, sumOfQZ: c.Mul(q, finite), sumOfWeight: counts}
	for i, terms := range sums {
		total := op.Sum(c, placedLike(c, terms, z), op.WithAxis(-1))
		sums[i] = op.Reshape(c, total, append(tensor.Shape{1}, total.Spec().Shape...))
	}
	return op.Concat(c, sums)
}

// stepsForIDs is steps for a target of class ids.
func (e classLoss) stepsForIDs(c *call, logits, peak, target, weight *handle) *handle {
	ids := op.AsType(c, target, tensor.Int64)
	ignored := op.Equal(c, ids, e.ignored)
	chosen := op.AsType(c, op.Equal(c, withLastAxis(c, ids), op.Arange(c, e.classes)), e.dtype.Compute())
	counts := chosen
	if weight != nil {
		// One cast serves both uses, whose gradients nearly cancel.
		weight = op.AsType(c, weight, e.dtype.Compute())
		counts = c.Mul(chosen, weight)
	}
	sums := e.steps(c, op.Where(c, withLastAxis(c, ignored), 0, logits), peak, chosen, weight, counts)
	return op.Where(c, ignored, 0, sums)
}

var (
	// classSums returns the sums, and then the rows' peaks.
	// It finds those itself if it is given none, and then needs whole rows.
	// The attribute summed promises that every row's loss gets the same gradient.
	classSums = &record{
		Name: "class_sums", Results: 2, Define: defineClassSums, Effects: checksIndices,
		Params: append(classOperands[:3:3], tensorParam("peak").Or(nil), ignoreIndexParam,
			smoothingParam, param("summed", bridge.KindBool)),
	}
	classSumsGrad = &record{
		Name: "class_sums_grad", Define: defineClassSumsGrad, Effects: checksIndices,
		Params: append(classOperands[:3:3], tensorParam("peak"), tensorParam("grad"), ignoreIndexParam, smoothingParam),
	}
)

// classLabels labels the logits, the target, the weight, the peaks and the sums.
func classLabels(d *def) [][]int {
	x := sequence(d.In(0).NDim())
	last := len(x) - 1
	if d.In(3) == nil {
		x[last] = dist.Whole
	}
	labels := [][]int{x, x[:last], x[last:], x[:last], append([]int{dist.Whole}, x[:last]...)}
	if d.In(2) == nil {
		labels[2] = nil
	}
	return labels
}

func defineClassSums(d *def) {
	e, labels, rows := classLossOf(d), classLabels(d), d.In(1).Shape
	d.Out(e.dtype.Compute(), append(tensor.Shape{classSumCount}, rows...))
	if d.In(3) == nil {
		d.Out(e.dtype.Compute(), rows)
		d.Labels(labels[:4], labels[4], labels[3])
	} else {
		d.Labels(labels[:4], labels[4])
	}
	d.Kernel(byPrecision(e.dtype,
		func(l *local) { sumClasses[float32](l, e) }, func(l *local) { sumClasses[float64](l, e) }))
	form.Set(d, e.sumsForm)
	flopsPerElement(d, 0, 4)
	d.GradAll(autograd.UsesInputs|usesOut(1), func(c *call) []*handle {
		peak := c.Tensor(3)
		if peak == nil {
			// The loss does not depend on which number is taken from a row.
			peak = op.Detach(c, c.Out(1))
		}
		if c.NoGrad && !c.Needs(2) {
			// Logits are often a model's largest tensor, so their gradient takes their memory.
			return c.Consume(classSumsGrad, c.In(1), c.In(2), peak, c.Grad, e.ignored, e.smoothing)
		}
		return gradsOfSteps(c, func(in []*handle) *handle { return e.stepsForIDs(c, in[0], peak, in[1], in[2]) })
	})
}

func defineClassSumsGrad(d *def) {
	e, labels := classLossOf(d), classLabels(d)
	d.Out(e.dtype, d.In(0).Shape)
	d.Labels(labels, labels[0])
	d.Kernel(byPrecision(e.dtype,
		func(l *local) { classGrads[float32](l, e) }, func(l *local) { classGrads[float64](l, e) }))
	form.SetOne(d, e.gradForm)
	flopsPerElement(d, 0, 3)
}
