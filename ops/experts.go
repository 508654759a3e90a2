package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// A layer of experts is defined twice. On the CPU, the steps of experts_steps.go sort each rank's rows by expert, and
// send just those. Routed products serve the devices whose shapes are fixed, and a backward that is differentiated.

// The operands of a layer of experts.
const expertsInput, expertsIndices, expertsWeights, expertsGateUp, expertsDown, expertsOperands = 0, 1, 2, 3, 4, 5

var (
	activationParam = param("activation", bridge.KindString).Or("silu").Keyword()
	expertsParams   = params{
		inputParam, indicesParam, tensorParam("weights"), tensorParam("gate_up"), tensorParam("down"),
	}
	// withRoutedGrads gives a result its place in the graph. It takes the layer's operands, and what the steps kept.
	withRoutedGrads = step("with_routed_grads", slices.Concat(params{tensorParam("result")}, expertsParams, params{
		countsParam, tensorParam("shared").Or(nil), rowsParam.Or(nil),
		tensorParam("hidden"), tensorParam("outputs"), activationParam,
	})...)
)

func init() {
	register(&record{
		Name: "routed_feed_forward", Go: "RoutedFeedForward", Python: inFunctional, Effects: checksIndices,
		Doc: "Returns, for each token of input, the sum of the experts that its indices name, each times its entry in weights. " +
			"An expert computes down @ (activation(gate @ token) * (up @ token)), where gate_up is (experts, 2 * hidden, width) " +
			`and down is (experts, width, hidden). The activation is "silu", "gelu", "gelu_tanh" or "relu". ` +
			"Where tokens and experts are both sharded, the tokens travel to their experts and back.",
		Params: append(expertsParams[:expertsOperands:expertsOperands], activationParam),
		Samples: samples{
			{reals(5, 2), indices(3, 5, 2), reals(5, 2), reals(3, 2, 2), reals(3, 2, 1)},
			{reals(2, 1, 1), indices(2, 2, 1, 1), reals(2, 1, 1), reals(2, 4, 1), reals(2, 1, 2), "gelu_tanh"},
		},
		Define: defineExperts,
	})
	withRoutedGrads.Define = defineWithRoutedGrads
}

// experts is what a layer's calls have in common.
type experts struct{ activation string }

func expertsOf(d *def) experts {
	return experts{d.Choice("activation", "silu", "gelu", "gelu_tanh", "relu")}
}

func requireExpertsOperands(d *def) {
	requireDims(d, expertsInput, 1)
	requireFloat(d, expertsInput)
	requireInteger(d, expertsIndices)
	requireFloat(d, expertsWeights)
	requireFloat(d, expertsGateUp)
	requireFloat(d, expertsDown)
	x, ids, weights := d.In(expertsInput).Shape, d.In(expertsIndices).Shape, d.In(expertsWeights).Shape
	gateUp, down, last := d.In(expertsGateUp).Shape, d.In(expertsDown).Shape, len(x)-1
	switch {
	case len(ids) != len(x) || !ids[:last].Equal(x[:last]):
		fault.Raise(fault.Value, "indices must have the shape of input, %v, apart from the last axis, got %v", x, ids)
	case !weights.Equal(ids):
		fault.Raise(fault.Value, "weights must have the shape of indices, %v, got %v", ids, weights)
	case len(gateUp) != 3 || gateUp[0] == 0 || gateUp[1]%2 != 0 || gateUp[2] != x[last]:
		fault.Raise(fault.Value,
			"gate_up must have shape (experts, 2 * hidden, %d) for input of shape %v, with an expert or more, got %v",
			x[last], x, gateUp)
	case !down.Equal(tensor.Shape{gateUp[0], x[last], gateUp[1] / 2}):
		fault.Raise(fault.Value, "down must have shape %v for gate_up of shape %v, got %v",
			tensor.Shape{gateUp[0], x[last], gateUp[1] / 2}, gateUp, down)
	}
}

func defineExperts(d *def) {
	requireExpertsOperands(d)
	e, dtype, ndim := expertsOf(d), d.Promote(expertsInput, expertsGateUp, expertsDown), d.In(expertsInput).NDim()
	tokens, stack := labelsExcept(ndim, ndim-1), []int{ndim, dist.Whole, dist.Whole}
	d.Labels([][]int{tokens, tokens, tokens, stack, stack}, tokens)
	d.Expand(func(c *call) *handle {
		in := c.Inputs()
		for _, i := range []int{expertsInput, expertsGateUp, expertsDown} {
			in[i] = asDType(c, in[i], dtype)
		}
		run := e.inProducts
		if device := in[expertsInput].Device(); device == tensor.CPU || device == tensor.Meta {
			run = e.inSortedRows
		}
		return cutLikeTokens(c, run(c, arrangedExperts(c, in)), in[expertsInput])
	})
}

func (e experts) activate(c *call, x *handle) *handle {
	switch e.activation {
	case "silu":
		return op.SiLU(c, x)
	case "relu":
		return op.ReLU(c, x)
	case "gelu":
		return op.GELU(c, x)
	default:
		return op.GELU(c, x, op.WithApproximate("tanh"))
	}
}

// inProducts takes arranged operands. Where rows travel, a rank sends every other a slab with room for all its tokens.
func (e experts) inProducts(c *call, in []*handle) *handle {
	x, gateUp, down := in[expertsInput], in[expertsGateUp], in[expertsDown]
	ids, weights := gatheredForExperts(c, in[expertsIndices], gateUp), gatheredForExperts(c, in[expertsWeights], gateUp)
	first, second, travels := slabsOut, slabsIn, tokensTravel(x, gateUp)
	if travels {
		first, second, x = bothSlabs, bothSlabs, sentInSlabs(c, x, gateUp, ids)
	}
	shape, hidden := x.Spec().Shape, down.Spec().Shape[2]
	last := len(shape) - 1
	shape = slices.Insert(slices.Clone(shape), last, ids.Spec().Shape[ids.Spec().NDim()-1])
	both := widened(c, first.product(c, op.BroadcastTo(c, op.ExpandDims(c, x, op.WithAxis(-2)), shape), gateUp, ids))
	gated := c.Mul(e.activate(c, op.Narrow(c, both, -1, 0, hidden)), op.Narrow(c, both, -1, hidden, hidden))
	// Weighing the rows here leaves a plain sum for the end, which may stay pending.
	gated = asDType(c, c.Mul(gated, op.ExpandDims(c, weights, op.WithAxis(-1))), x.Spec().DType)
	sums := op.Sum(c, second.product(c, gated, down, ids), op.WithAxis(-2))
	if travels {
		return op.Sum(c, slabsBeside(c, sums, in[expertsInput]), op.WithAxis(0))
	}
	return sums
}

// route is how a rank's rows get to their experts. The counts are shared only if rows travel.
type route struct{ ids, counts, shared *handle }

func (r route) there(c *call, rows *handle) *handle { return r.regrouped(c, rows, true) }

func (r route) back(c *call, rows *handle) *handle { return r.regrouped(c, rows, false) }

func (r route) regrouped(c *call, rows *handle, toExperts bool) *handle {
	if r.shared == nil {
		return rows
	}
	defer rows.Release()
	return runFused(c, regroupRows, rows, r.shared, toExperts)[0]
}

// spread returns a row of x for each of its indices, where the experts are. The weights may be nil.
func (r route) spread(c *call, x, weights *handle) *handle {
	return r.there(c, runFused(c, spreadRows, x, r.ids, weights, r.counts)[0])
}

// arrivals returns the counts of the rows that the experts get.
func (r route) arrivals(c *call) *handle {
	if r.shared == nil {
		return r.counts
	}
	return cutByExpert(c, r.shared, r.counts)
}

// inSortedRows takes arranged operands.
func (e experts) inSortedRows(c *call, in []*handle) *handle {
	wasOff := c.NoGrad
	defer func() { c.NoGrad = wasOff }()
	keeps, ids := !wasOff && slices.ContainsFunc(in, (*handle).RequiresGrad), in[expertsIndices]
	c.NoGrad = true
	r := route{ids: ids, counts: runFused(c, countRows, ids, blankCounts(c, ids, in[expertsGateUp]))[0]}
	if tokensTravel(ids, in[expertsGateUp]) {
		r.shared = runFused(c, shareCounts, r.counts)[0]
	}
	rows := r.spread(c, in[expertsInput], nil)
	found := runFused(c, expertProducts, rows, r.arrivals(c), in[expertsGateUp],
		in[expertsDown], ids.Spec().Shape.Size(), keeps, e.activation)
	if r.shared == nil || !keeps {
		// Backward can sort them again.
		rows.Release()
		rows = nil
	}
	outputs := r.back(c, found[0])
	result := runFused(c, mixRows, outputs, ids, in[expertsWeights])[0]
	c.NoGrad = wasOff
	if !keeps {
		return result
	}
	return runFused(c, withRoutedGrads, result, in[0], in[1], in[2], in[3], in[4],
		r.counts, r.shared, rows, found[1], outputs, e.activation)[0]
}

func defineWithRoutedGrads(d *def) {
	const first = 1
	const countsAt, sharedAt, rowsAt, hiddenAt, outputsAt = first + expertsOperands, 7, 8, 9, 10
	e := expertsOf(d)
	passFirstOn(d)
	d.GradAll(autograd.UsesInputs&^usesIn(0), func(c *call) []*handle {
		if !c.NoGrad {
			return gradsOfSteps(c, func(in []*handle) *handle { return e.inProducts(c, in[first:countsAt]) })
		}
		all := make([]*handle, len(c.Inputs()))
		in, grads, needs := c.Inputs()[first:], all[first:], func(i int) bool { return c.Needs(first + i) }
		r := route{in[expertsIndices], c.Tensor(countsAt), c.Tensor(sharedAt)}
		grad := placedLike(c, c.Grad, in[expertsInput])
		if needs(expertsWeights) {
			grads[expertsWeights] = runFused(c, dotRows, c.Tensor(outputsAt), r.ids, grad)[0]
		}
		ofInput, ofStacks, rows := needs(expertsInput), needs(expertsGateUp) || needs(expertsDown), c.Tensor(rowsAt)
		if !ofInput && !ofStacks {
			return all
		}
		if rows == nil && ofStacks {
			rows = r.spread(c, in[expertsInput], nil)
		}
		found := runFused(c, expertProductsGrad, r.spread(c, grad, in[expertsWeights]),
			r.arrivals(c), in[expertsGateUp], in[expertsDown],
			c.Tensor(hiddenAt), rows, r.ids.Spec().Shape.Size(), ofInput, ofStacks, e.activation)
		if ofInput {
			grads[expertsInput], found = runFused(c, mixRows, r.back(c, found[0]), r.ids, nil)[0], found[1:]
		}
		copy(grads[expertsGateUp:], found)
		return all
	})
}
