package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// A head and its loss take a block of rows at a time. To compute no logit twice, they find the gradients with the loss,
// and backward only scales those. That needs every row's loss to get the same gradient; otherwise backward goes
// through the blocks again.

// The operands of a head.
const headInput, headWeight, headTarget, headBias, headClassWeight, headOperands = 0, 1, 2, 3, 4, 5

var (
	headParams = params{
		inputParam, tensorParam("linear_weight"), targetParam, tensorParam("linear_bias").Or(nil).Keyword(),
		tensorParam("weight").Or(nil).Keyword(),
		reductionParam, {
			Name: "ignore_index", Kind: bridge.KindInt, Nullable: true, Optional: true,
			Default: bridge.Pack(-100), KeywordOnly: true,
		}, smoothingParam,
	}
	wideHeadLoss = &record{Name: "linear_cross_entropy", Params: headParams, Effects: checksIndices}
	// headSums is for a compiled step.
	// It returns the sums, and then the unscaled gradient of each operand that is listed.
	headSums = &record{
		Name: "head_sums", Results: autograd.ListResult, Effects: checksIndices,
		Params: slices.Concat(headParams[:headOperands], headParams[6:], params{
			param("dtype", bridge.KindDType), param("wanted", bridge.KindInts),
		}),
	}
	// withHeadGrads gives a loss its place in the graph. A mean has been divided by the total.
	withHeadGrads = step("with_head_grads", slices.Concat(headParams[:headOperands], params{
		tensorParam("loss"), tensorParam("total").Or(nil), tensorParam("of_input").Or(nil),
		tensorParam("of_weight").Or(nil), tensorParam("of_bias").Or(nil),
	}, headParams[headOperands:])...)
)

func init() {
	register(&record{
		Name: "linear_cross_entropy", Go: "LinearCrossEntropy", Python: inFunctional,
		Effects: crossEntropyEffects, Params: headParams,
		Doc: "Returns cross_entropy(linear(input, linear_weight, linear_bias), target), and for class ids never holds all the logits. " +
			"If the classes are sharded, only a few numbers for each row move.",
		Samples: samples{
			{reals(5, 2), reals(3, 2), indices(3, 5)},
			{reals(2, 1, 2), reals(3, 2), indices(3, 2, 1), reals(3), nil, "none", 1, 0.1},
		},
		Define: func(d *def) { defineHeadLoss(d, false) },
	})
	tape.HideLayouts(wideHeadLoss)
	wideHeadLoss.Define, withHeadGrads.Define = func(d *def) { defineHeadLoss(d, true) }, defineWithHeadGrads
	headSums.Define = func(d *def) {
		e, wanted := headLossOf(d, d.DType("dtype", 0)), d.Attr("wanted").Ints()
		d.ExpandAll(func(c *call) []*handle {
			in := c.Inputs()
			given := in[headInput].Spec().Shape
			in[headInput] = op.Reshape(c, in[headInput],
				append(slices.Clone(in[headTarget].Spec().Shape), given[len(given)-1]))
			sums, grads := e.inBlocks(c, arrangedHead(c, in),
				func(i int) bool { return slices.Contains(wanted, i) }, nil)
			if grads[headInput] != nil {
				grads[headInput] = op.Reshape(c, grads[headInput], given)
			}
			return append([]*handle{sums}, slices.DeleteFunc(grads, func(t *handle) bool { return t == nil })...)
		})
	}
}

func headLossOf(d *def, dtype tensor.DType) classLoss {
	e := classLoss{d.In(headWeight).Shape[0], -100, probability(d, "label_smoothing"), dtype}
	if !d.Attr("ignore_index").IsNone() {
		e.ignored = d.Int("ignore_index")
	}
	return e
}

// defineHeadLoss gives, with wide set, a loss that is not rounded to 16 bits.
func defineHeadLoss(d *def, wide bool) {
	requireLinear(d, headBias)
	e, how := headLossOf(d, d.Promote(headInput, headWeight)), lossReduction(d)
	x, target, result := d.In(headInput).Shape, d.In(headTarget), e
	requireClassWeights(d, headClassWeight, e.classes)
	if wide {
		result.dtype = e.dtype.Compute()
	}
	isSoft := target.DType.IsFloat()
	if !isSoft {
		requireInteger(d, headTarget)
		if !target.Shape.Equal(x[:len(x)-1]) || e.classes == 0 {
			fault.Raise(fault.Value,
				"target must have shape %v for input of shape %v, and there must be a class, got %v",
				x[:len(x)-1], x, target.Shape)
		}
	}
	d.Expand(func(c *call) *handle {
		in := c.Inputs()
		needs := func(i int) bool { return !c.NoGrad && in[i] != nil && in[i].RequiresGrad() }
		if isSoft || needs(headClassWeight) {
			return asDType(c, e.unfused(c, in, how), result.dtype)
		}
		in = arrangedHead(c, in)
		sums, grads := e.inBlocks(c, in, func(i int) bool { return how != "none" && needs(i) }, nil)
		loss, total := result.finishWithTotal(c, sums, how)
		return runFused(c, withHeadGrads, in[0], in[1], in[2], in[3], in[4], loss, total,
			grads[headInput], grads[headWeight], grads[headBias], how, e.ignored, e.smoothing)[0]
	})
}

func (e classLoss) unfused(c *call, in []*handle, how string) *handle {
	logits := e.logits(c, in, in[headInput])
	return runFused(c, wideCrossEntropy, logits, in[headTarget], in[headClassWeight], e.ignored, how, e.smoothing)[0]
}

func (e classLoss) logits(c *call, in []*handle, x *handle) *handle {
	return runFused(c, linearIn, asDType(c, x, e.dtype), in[headWeight], in[headBias], e.dtype, false)[0]
}

// blockRows returns how many of a rank's rows a block has.
// With fewer, the products would spend their time reading the weight.
func (e classLoss) blockRows(rows int, device tensor.Device) int {
	const fewestLogits, fewestRows, enoughOnTheCPU, leastBlocks = 1 << 22, 128, 512, 16
	size := rows / leastBlocks
	if device == tensor.CPU {
		size = min(size, enoughOnTheCPU)
	}
	return max(size, fewestRows, fewestLogits/e.classes)
}

// inBlocks takes an arranged head. It returns the class sums, and for each operand that is wanted, the gradient of the
// sum of the rows' losses, each times its factor if there are any. The gradients are not rounded to 16 bits.
func (e classLoss) inBlocks(
	outer *call, in []*handle, wants func(operand int) bool, factors *handle,
) (sums *handle, grads []*handle) {
	wanted := []bool{headInput: wants(headInput), headWeight: wants(headWeight), headBias: wants(headBias)}
	defer func(noGrad bool) { outer.NoGrad = noGrad }(outer.NoGrad)
	outer.NoGrad, in, grads = true, slices.Clone(in), make([]*handle, headOperands)
	in[headWeight] = asDType(outer, in[headWeight], e.dtype)
	deal := dealingOf(in[headInput], func(rows int) int { return e.blockRows(rows, in[headInput].Device()) })
	inputs := deal.out(outer, in[headInput], 0)
	targets := deal.out(outer, withLastAxis(outer, asIDs(outer, in[headTarget])), e.ignored)
	if factors != nil {
		factors = deal.out(outer, withLastAxis(outer, factors), 0)
	}
	var allSums, ofInputs []*handle
	for block := range deal.blocks {
		func() {
			c := &call{Scope: outer.Inner("")}
			defer c.Close()
			keep := func(t *handle) *handle { return outer.Alias(t) }
			x := op.GetItem(c, inputs, []any{block})
			target := op.Squeeze(c, op.GetItem(c, targets, []any{block}), op.WithAxes([]int{1}))
			logits := asBlockOfLogits(c, e.logits(c, in, x), x, in[headWeight])
			found, peak := e.sumsOf(c, logits, target, in[headClassWeight])
			allSums = append(allSums, keep(op.MatrixTranspose(c, found)))
			if !slices.Contains(wanted, true) {
				return
			}
			found = gradOfSummedLosses(c, found)
			if factors != nil {
				found = c.Mul(found, op.MatrixTranspose(c, op.GetItem(c, factors, []any{block})))
			}
			grad := tape.Consume(c.Scope, classSumsGrad, bridge.PackAll([]any{
				logits, target, in[headClassWeight], peak, found, e.ignored, e.smoothing,
			}))[0]
			grad = asBlockOfLogits(c, grad, x, in[headWeight])
			if wanted[headInput] {
				ofInputs = append(ofInputs,
					keep(runFused(c, linearIn, grad, op.MatrixTranspose(c, in[headWeight]), nil, e.dtype, true)[0]))
			}
			for _, i := range []int{headWeight, headBias} {
				factor := asDType(c, x, e.dtype)
				if wanted[i] {
					if i == headBias {
						factor = op.OnesLike(c, withLastAxis(c, target), op.WithDType(e.dtype))
					}
					old := grads[i]
					grads[i] = keep(tape.Consume(c.Scope, addProduct, bridge.PackAll([]any{old, grad, factor}))[0])
					old.Release()
				}
			}
		}()
	}
	if wanted[headInput] {
		grads[headInput] = deal.back(outer, ofInputs)
	}
	if wanted[headBias] {
		grads[headBias] = op.Reshape(outer, grads[headBias], []int{e.classes})
	}
	return op.MoveAxis(outer, deal.back(outer, allSums), []int{-1}, []int{0}), grads
}

// sumsOf returns the class sums of a block, with nothing pending, and the peaks that they were taken from.
func (e classLoss) sumsOf(c *call, logits, target, weight *handle) (sums, peak *handle) {
	if hasCutRows(logits) {
		peak = op.Max(c, logits, op.WithAxis(1))
	}
	found := runFused(c, classSums, logits, target, weight, peak, e.ignored, e.smoothing, false)
	if peak == nil {
		peak = found[1]
	}
	return settled(c, found[0]), peak
}

func gradOfSummedLosses(c *call, sums *handle) *handle {
	ofExp := c.Div(rowOf(c, sums, sumOfQ), rowOf(c, sums, sumOfExp))
	zeros := op.ZerosLike(c, ofExp)
	return op.Concat(c, []*handle{sumOfExp: ofExp, sumOfQ: zeros, sumOfQZ: c.Sub(zeros, 1), sumOfWeight: zeros})
}

func defineWithHeadGrads(d *def) {
	const lossAt, totalAt, gradsAt = headOperands, headOperands + 1, headOperands + 2
	e, how, dtype := headLossOf(d, d.Promote(headInput, headWeight)), lossReduction(d), d.In(lossAt).DType
	handOver(d, lossAt)
	d.GradAll(autograd.UsesInputs, func(c *call) []*handle {
		in, grads := c.Inputs()[:headOperands], make([]*handle, len(c.Inputs()))
		if !c.NoGrad {
			return gradsOfSteps(c, func(in []*handle) *handle { return asDType(c, e.unfused(c, in, how), dtype) })
		}
		factor := widened(c, settled(c, c.Grad))
		if how == "none" {
			_, found := e.inBlocks(c, in, c.Needs, besideRows(c, factor, in[headInput]))
			return append(found, grads[headOperands:]...)
		}
		if total := c.Tensor(totalAt); total != nil {
			factor = c.Div(factor, total)
		}
		for at, i := range []int{headInput, headWeight, headBias} {
			if c.Needs(i) {
				grads[i] = tape.Consume(c.Scope, scaleHeadGrad, bridge.PackAll([]any{
					c.Tensor(gradsAt + at), factor,
				}))[0]
			}
		}
		return grads
	})
}
