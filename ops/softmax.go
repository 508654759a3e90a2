package ops

func init() {
	normalisation("softmax", "Returns exp(x), scaled to sum to 1 along an axis.", func(c *call, shifted *handle, axis int) *handle {
		weights := c.Op("exp", shifted)
		return c.Div(weights, c.Op("sum", weights, axis, true))
	})
	normalisation("log_softmax", "Returns the logarithm of softmax(x).", func(c *call, shifted *handle, axis int) *handle {
		return c.Sub(shifted, c.Op("log", c.Op("sum", c.Op("exp", shifted), axis, true)))
	})
}

// normalisation registers an op on x less its maximum. Along a sharded axis, only per-row results move.
func normalisation(name, doc string, finish func(c *call, shifted *handle, axis int) *handle) {
	register(&record{
		Name: name, Go: goName(name), Python: inFunctional, Doc: doc,
		Params: params{xParam, lastAxisParam}, Samples: samples{{reals(5, 7)}, {reals(2, 5, 2), 1}, {reals(2, 0)}},
		Define: func(d *def) {
			requireFloat(d, 0)
			x := d.In(0)
			axis := d.Axis("axis", x.NDim())
			d.Expand(func(c *call) *handle {
				if x.Shape[axis] == 0 {
					return c.Op("clone", c.In(0))
				}
				wide := widened(c, c.Tensor(0))
				shifted := c.Sub(wide, c.Op("max", c.Op("detach", wide), axis, true))
				return c.Op("astype", finish(c, shifted, axis), x.DType)
			})
		},
	})
}
