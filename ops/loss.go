package ops

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
)

var reductionParam = param("reduction", bridge.KindString).Or("mean").Keyword()

func init() {
	register(&record{
		Name: "mse_loss", Go: "MSELoss", Python: inFunctional, Doc: "Returns the squared difference of input and target, which have one shape.",
		Params:  params{inputParam, tensorParam("target"), reductionParam},
		Samples: samples{{reals(5, 2), reals(5, 2)}, {reals(7), reals(7), "none"}},
		Define: func(d *def) {
			requireFloat(d, 0)
			if input, target := d.In(0), d.In(1); !input.Shape.Equal(target.Shape) {
				fault.Raise(fault.Value, "target must have the shape of input, %v, got %v", input.Shape, target.Shape)
			}
			how, dtype := lossReduction(d), d.Promote(0, 1)
			d.Expand(func(c *call) *handle {
				losses := op.Square(c, c.Sub(widened(c, c.Tensor(0)), widened(c, c.Tensor(1))))
				switch how {
				case "sum":
					losses = op.Sum(c, losses)
				case "mean":
					losses = op.Mean(c, losses)
				}
				return op.AsType(c, losses, dtype)
			})
		},
	})
}

func lossReduction(d *def) string { return d.Choice("reduction", "mean", "sum", "none") }
