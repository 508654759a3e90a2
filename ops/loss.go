package ops

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
)

var reductionParam = param("reduction", bridge.KindString).Or("mean").Keyword()

// lossReduction reads the reduction attribute, and returns what applies it.
func lossReduction(d *def) func(c *call, losses *handle) *handle {
	how := d.Choice("reduction", "mean", "sum", "none")
	return func(c *call, losses *handle) *handle {
		if how == "none" {
			return losses
		}
		return c.Op(how, losses)
	}
}

func init() {
	register(&record{
		Name: "mse_loss", Go: "MSELoss", Python: inFunctional, Doc: "Returns the squared difference of input and target, which have one shape.",
		Params:  params{tensorParam("input"), tensorParam("target"), reductionParam},
		Samples: samples{{reals(5, 2), reals(5, 2)}, {reals(7), reals(7), "none"}},
		Define: func(d *def) {
			requireFloat(d, 0)
			if input, target := d.In(0), d.In(1); !input.Shape.Equal(target.Shape) {
				fault.Raise(fault.Value, "target must have the shape of input, %v, got %v", input.Shape, target.Shape)
			}
			reduce := lossReduction(d)
			d.Expand(func(c *call) *handle { return reduce(c, c.Op("square", c.Sub(c.In(0), c.In(1)))) })
		},
	})
	register(&record{
		Name: "cross_entropy", Go: "CrossEntropy", Python: inFunctional,
		Doc:     "Returns the negative log-likelihood of the target classes, for logits with the classes on the last axis.",
		Params:  params{tensorParam("input"), tensorParam("target"), reductionParam},
		Samples: samples{{reals(2, 5, 7), indices(7, 2, 5)}, {reals(5, 2), indices(2, 5), "none"}},
		Define: func(d *def) {
			requireFloat(d, 0)
			requireDims(d, 0, 1)
			requireInteger(d, 1)
			logits, target := d.In(0).Shape, d.In(1).Shape
			if !logits[:len(logits)-1].Equal(target) {
				fault.Raise(fault.Value, "target must have shape %v for input of shape %v, got %v", logits[:len(logits)-1], logits, target)
			}
			reduce := lossReduction(d)
			d.Expand(func(c *call) *handle {
				picked := c.Op("where", c.Op("one_hot", c.In(1), logits[len(logits)-1]), c.Op("log_softmax", c.In(0)), 0)
				return reduce(c, c.Op("negative", c.Op("sum", picked, -1)))
			})
		},
	})
}
