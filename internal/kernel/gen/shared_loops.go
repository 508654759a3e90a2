package main

// elementwise writes the loops of a Float32Set that have a result for each element.
func (w formulas[V, M]) elementwise() {
	w.binary("add", short, w.add)
	w.binary("subtract", short, w.subtract)
	w.binary("multiply", short, w.multiply)
	w.binary("divide", short, w.divide)
	w.binary("maximum", short, w.maximum)
	w.binary("minimum", short, w.minimum)
	w.unary("negative", short, w.negative)
	w.unary("abs", short, w.abs)
	w.unary("sqrt", short, w.sqrt)
	w.unary("exp", short, w.exp)
	w.unary("log", short, w.log)
	w.unary("tanh", long, w.tanh)
	w.unary("sigmoid", short, w.sigmoid)
	w.unary("erf", long, w.erf)
	w.unary("relu", short, w.relu)
	w.unary("gelu", long, w.gelu)
	w.chain("geluGrad", w.geluSlope)
	w.unary("geluTanh", long, w.geluTanh)
	w.chain("geluTanhGrad", w.geluTanhSlope)
	w.unary("silu", long, w.silu)
	w.chain("siluGrad", w.siluSlope)
	w.binary("reluGrad", short, w.reluGrad)
	w.unary("sin", short, w.sin)
	w.unary("cos", short, w.cos)
	w.binary("tanhGrad", short, w.tanhGrad)
}

func (w formulas[V, M]) unary(name string, size length, f func(x V) V) {
	w.function(name, "func(out, a []float32)")
	w.mapping(size, []string{"out", "a"}, func(p place[V]) { p.write(0, f(p.read(1))) })
}

func (w formulas[V, M]) binary(name string, size length, f func(a, b V) V) {
	w.function(name, "func(out, a, b []float32)")
	w.mapping(size, []string{"out", "a", "b"}, func(p place[V]) { p.write(0, f(p.read(1), p.read(2))) })
}

// chain writes a loop that multiplies b, a gradient, by the slope at a.
func (w formulas[V, M]) chain(name string, slope func(x V) V) {
	w.binary(name, long, func(x, grad V) V { return w.multiply(slope(x), grad) })
}

// rows writes the loops of a RowSet.
func (w formulas[V, M]) rows() {
	w.function("affine", "func(out, a []float32, from, scale, offset float32)")
	from, scale, offset := w.scalar("from"), w.scalar("scale"), w.scalar("offset")
	w.mapping(short, []string{"out", "a"},
		func(p place[V]) { p.write(0, w.multiplyAdd(w.subtract(p.read(1), from), scale, offset)) })

	w.function("addScaled", "func(out, a, b []float32, scale float32)")
	scale = w.scalar("scale")
	w.mapping(short, []string{"out", "a", "b"},
		func(p place[V]) { p.write(0, w.multiplyAdd(p.read(2), scale, p.read(1))) })

	w.function("weigh", "func(out, a, weight []float32, from float32)")
	from = w.scalar("from")
	w.mapping(short, []string{"out", "a", "weight"},
		func(p place[V]) { p.write(0, w.multiply(w.subtract(p.read(1), from), p.read(2))) })

	w.function("dot", "func(a, b []float32, fromA, fromB float32) float32")
	fromA, fromB := w.scalar("fromA"), w.scalar("fromB")
	w.totals(1, []string{"a", "b"}, func(p place[V]) []V {
		return []V{w.multiply(w.subtract(p.read(0), fromA), w.subtract(p.read(1), fromB))}
	})

	w.function("scaledExp", "func(out, a []float32, from, scale float32) float32")
	from, scale = w.scalar("from"), w.scalar("scale")
	w.totals(1, []string{"out", "a"}, func(p place[V]) []V {
		return []V{p.write(0, w.multiply(w.exp(w.subtract(p.read(1), from)), scale))}
	})

	w.function("sumExp", "func(a []float32, from float32) float32")
	from = w.scalar("from")
	w.totals(1, []string{"a"}, func(p place[V]) []V { return []V{w.exp(w.subtract(p.read(0), from))} })

	w.keep()
	w.norms()
	w.philox()
	w.drop()
}

func (w formulas[V, M]) norms() {
	var mean, scale V
	begin := func(name, signature string) {
		w.function(name, signature)
		mean, scale = w.scalar("mean"), w.scalar("scale")
	}
	standard := func(x V) V { return w.multiply(w.subtract(x, mean), scale) }

	begin("normalize", "func(out, x, weight, bias []float32, mean, scale float32)")
	w.mapping(short, []string{"out", "x", "weight", "bias"},
		func(p place[V]) { p.write(0, w.multiplyAdd(standard(p.read(1)), p.read(2), p.read(3))) })

	begin("normTotals",
		"func(weightGrad, biasGrad, x, grad, weight []float32, mean, scale float32) (plain, along float32)")
	w.totals(2, []string{"weightGrad", "biasGrad", "x", "grad", "weight"}, func(p place[V]) []V {
		z, grad := standard(p.read(2)), p.read(3)
		weighted := w.multiply(grad, p.read(4))
		weightGrad, biasGrad := w.multiplyAdd(grad, z, p.read(0)), w.add(grad, p.read(1))
		p.write(0, weightGrad)
		p.write(1, biasGrad)
		return []V{weighted, w.multiply(weighted, z)}
	})

	begin("normGrad", "func(out, x, grad, weight []float32, mean, scale, plain, along float32)")
	plain, along := w.scalar("plain"), w.scalar("along")
	w.mapping(short, []string{"out", "x", "grad", "weight"}, func(p place[V]) {
		centered := w.subtract(w.multiply(p.read(2), p.read(3)), plain)
		p.write(0, w.multiply(w.subtractProduct(centered, standard(p.read(1)), along), scale))
	})
}

// updates writes the optimizers' loops.
func (w formulas[V, M]) updates() {
	w.update("adam", []string{"w", "g", "mean", "square"}, 9, func(x, c []V) {
		sign := c[0]
		l2 := c[1]
		keep := c[2]
		meanRate := c[3]
		squareKeep := c[4]
		squareRate := c[5]
		rootScale := c[6]
		eps := c[7]
		stepSize := c[8]
		g := w.multiplyAdd(l2, w.unlessZero(l2, x[0]), w.multiply(sign, x[1]))
		x[2] = w.multiplyAdd(meanRate, w.subtract(g, x[2]), x[2])
		x[3] = w.multiplyAdd(w.multiply(squareRate, g), g, w.multiply(squareKeep, x[3]))
		x[0] = w.subtractProduct(w.multiply(keep, x[0]), stepSize,
			w.divide(x[2], w.multiplyAdd(w.sqrt(x[3]), rootScale, eps)))
	})
	w.update("descend", []string{"w", "g"}, 3, func(x, c []V) {
		sign, l2, rate := c[0], c[1], c[2]
		x[0] = w.subtractProduct(x[0], rate, w.multiplyAdd(l2, w.unlessZero(l2, x[0]), w.multiply(sign, x[1])))
	})
	w.update("momentum", []string{"w", "g", "velocity"}, 6, func(x, c []V) {
		sign, l2, gradientRate, velocityRate, keep, gain := c[0], c[1], c[2], c[3], c[4], c[5]
		g := w.multiplyAdd(l2, w.unlessZero(l2, x[0]), w.multiply(sign, x[1]))
		x[2] = w.multiplyAdd(gain, g, w.multiply(keep, x[2]))
		direct := w.subtractProduct(x[0], gradientRate, w.unlessZero(gradientRate, g))
		x[0] = w.subtractProduct(direct, velocityRate, x[2])
	})
	w.sumSquares()
}
