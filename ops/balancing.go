package ops

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	register(&record{
		Name: "load_balancing_loss", Go: "LoadBalancingLoss", Python: inFunctional,
		Doc: "Returns a loss that is top_k if a router's experts get equally many tokens, and grows as a few get more. It takes a " +
			"tensor of logits for each layer, with the experts on the last axis. Tokens at which attention_mask is 0 do not count.",
		Params: params{
			param("router_logits", bridge.KindTensorList), param("top_k", bridge.KindInt).Or(2),
			tensorParam("attention_mask").Or(nil),
		},
		Samples: samples{
			{[]any{reals(5, 3), reals(2, 2, 3)}},
			{[]any{reals(6, 2)}, 1, within(1, 2, 2, 3)},
		},
		Define: defineBalancingLoss,
	})
}

func defineBalancingLoss(d *def) {
	layers, k := d.Operands()-1, d.Int("top_k")
	if layers == 0 {
		fault.Raise(fault.Value, "router_logits must have a tensor or more")
	}
	requireDims(d, 0, 1)
	mask, count, tokens := d.In(layers), d.In(0).Shape[d.In(0).NDim()-1], 0
	for i := range layers {
		requireFloat(d, i)
		requireDims(d, i, 1)
		shape := d.In(i).Shape
		own := shape[:len(shape)-1].Size()
		tokens += own
		if shape[len(shape)-1] != count {
			fault.Raise(fault.Value, "%s must have %d experts on its last axis, as the first has, got shape %v",
				d.Label(i), count, shape)
		}
		if mask != nil && mask.Shape.Size() != own {
			fault.Raise(fault.Value,
				"attention_mask must have an element for each of the %d tokens of %s, got shape %v",
				own, d.Label(i), mask.Shape)
		}
	}
	if k < 1 || k > count {
		fault.Raise(fault.Value, "top_k must be from 1 to the number of experts, %d, got %d", count, k)
	}
	dtype := d.Promote(sequence(layers)...).Compute()
	d.Expand(func(c *call) *handle {
		var choices, chances, counted *handle
		var total any = tokens
		if mask != nil {
			counted = asDType(c, c.Tensor(layers), dtype)
			total = c.Mul(op.Sum(c, counted), layers)
		}
		add := func(sum, each *handle) *handle {
			shape := each.Spec().Shape
			last := len(shape) - 1
			if counted != nil {
				each = c.Mul(each, op.Reshape(c, counted, shape.With(last, 1)))
			}
			each = op.Sum(c, each, op.WithAxes(sequence(len(shape)-1)))
			if sum == nil {
				return each
			}
			return c.Add(sum, each)
		}
		for _, logits := range c.Inputs()[:layers] {
			logits = asDType(c, logits, dtype)
			chosen := op.Equal(c, withLastAxis(c, op.TopIndices(c, logits, k)),
				op.Arange(c, count, op.WithDType(tensor.Int64)))
			choices = add(choices, op.Sum(c, op.AsType(c, chosen, dtype), op.WithAxis(-2)))
			chances = add(chances, op.Softmax(c, logits))
		}
		shares := c.Mul(c.Div(settled(c, choices), total), c.Div(settled(c, chances), total))
		return c.Mul(op.Sum(c, shares), count)
	})
}
