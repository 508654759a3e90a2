package main

// These are the loops of kernel.BlockSet for Arm. Each sums a block exactly, in integers, and then
// scales the sum in the same way, so all of them give the same bits.

func (w *neon) blocks() {
	for _, c := range []coding{int8s, int4s} {
		w.round(c)
		w.packBlocks(c)
		w.blockTile(c)
	}
	w.blockDots("dotsInt8NEON", int8s, w.int8Products)
	w.blockDots("dotsInt4NEON", int4s, w.int4Products)
	w.blockDots("dotsInt4DotProd", int4s, w.int4DotProducts)
	w.fitBlocks()
}

func (w *neon) round(c coding) {
	w.function("round"+c.name, "func(blocks int, dst *byte, x *float32)")
	dst, x, largest := w.argument("dst"), w.argument("x"), w.constant(c.largestInput)
	w.repeat(w.argument("blocks"), func() {
		// The least peak keeps its inverse finite.
		v, peak := make([]*register, blockWidth/neonLanes), w.constant(1e-30)
		for i := range v {
			v[i] = w.load(x, i*neonBytes)
			peak = w.maximum(peak, w.abs(v[i]))
		}
		peak = w.fold(peak, w.maximum)
		inverse, sum := w.divide(largest, peak), w.bits(0)
		for i := range v {
			v[i] = w.emit(fcvtns, w.multiply(v[i], inverse))
			sum = w.addIntegers(sum, v[i])
		}
		for half := range 2 {
			part := v[4*half:]
			first, second := w.evens("H8", part[0], part[1]), w.evens("H8", part[2], part[3])
			if c == int4s {
				w.store(w.evens("B16", first, second), dst, half*neonBytes)
				continue
			}
			even, odd := w.unzip("H8", first, second)
			w.store(even, dst, half*neonBytes)
			w.store(odd, dst, blockWidth+half*neonBytes)
		}
		// An infinite peak makes the scale NaN.
		w.do("FMOVS F%d, %d(R%d)", w.add(w.divide(peak, largest), w.subtract(peak, peak)), c.inputBytes, dst)
		offset := w.subtractIntegers(w.bits(0), w.shiftLeft(w.fold(sum, w.addIntegers), 3))
		w.do("FMOVS F%d, %d(R%d)", offset, c.inputBytes+4, dst)
		w.advance(4*blockWidth, x)
		w.advance(c.roundedBytes(), dst)
	})
	w.finish()
}

// weights returns a block's integers as signed bytes, in the order of the rounded inputs.
func (w *neon) weights(c coding, block *register) [2]*register {
	codes := w.load(block, 0)
	if c == int8s {
		even, odd := w.unzip("B16", codes, w.load(block, neonBytes))
		return [2]*register{even, odd}
	}
	eights, subtractBytes := w.emit(everyByte, 8), threeOf("VSUB", "B16")
	low, high := w.emit(and, codes, w.emit(everyByte, 15)), w.emit(shift("VUSHR", "B16", 4), codes)
	return [2]*register{w.emit(subtractBytes, low, eights), w.emit(subtractBytes, high, eights)}
}

// scales returns those of four blocks. A bfloat16 is the upper half of a lane.
func (w *neon) scales(c coding, blocks []*register) *register {
	v := w.bits(0)
	for j, block := range blocks[:neonLanes] {
		w.do("VLD1 (R%d), V%d.H[%d]", w.plus(block, c.codeBytes), v, 2*j+1)
	}
	return v
}

// addBlock adds the sums of four columns' blocks to their totals. The inputs' scale is in the first lane of its vector.
func (w *neon) addBlock(totals, sums, scales, inputScale *register) {
	w.run(fmlaLane(0), totals, w.multiply(w.toFloat(sums), scales), inputScale)
}

func (w *neon) inputScale(c coding, inputs *register) *register {
	return w.loadSome(inputs, c.inputBytes, 1, nil)
}

// blockProducts loads a block of inputs.
// The lanes of what its result returns add up to their product with a block of weights.
type blockProducts func(inputs *register) func(block *register) *register

func (w *neon) int8Products(inputs *register) func(block *register) *register {
	var x [4]*register
	for half := range 2 {
		x[2*half], x[2*half+1] = w.zip("H8", w.load(inputs, half*neonBytes), w.load(inputs, blockWidth+half*neonBytes))
	}
	return func(block *register) (sums *register) {
		codes := [2]*register{w.load(block, 0), w.load(block, neonBytes)}
		for i := range x {
			sums = w.addProducts(sums, smullHalves, smlalHalves, w.emit(sxtl[i%2], codes[i/2]), x[i])
		}
		return sums
	}
}

// int4Products sums in 16 bits, which four products cannot overflow.
func (w *neon) int4Products(inputs *register) func(block *register) *register {
	x := [2]*register{w.load(inputs, 0), w.load(inputs, neonBytes)}
	return func(block *register) (sums *register) {
		for i, weights := range w.weights(int4s, block) {
			sums = w.addProducts(sums, smullBytes, smlalBytes, weights, x[i])
		}
		return w.emit(saddlp, sums)
	}
}

// addProducts adds the widened products of both halves of a and b to sums, which may be nil.
func (w *neon) addProducts(sums *register, multiply, multiplyAdd [2]opcode, a, b *register) *register {
	for half := range 2 {
		if sums == nil {
			sums = w.emit(multiply[half], a, b)
		} else {
			w.run(multiplyAdd[half], sums, a, b)
		}
	}
	return sums
}

func (w *neon) int4DotProducts(inputs *register) func(block *register) *register {
	x := [2]*register{w.load(inputs, 0), w.load(inputs, neonBytes)}
	return func(block *register) *register {
		sums := w.bits(0)
		for i, weights := range w.weights(int4s, block) {
			w.run(sdot, sums, weights, x[i])
		}
		return sums
	}
}

// blockDots streams groups of four columns past one row of rounded inputs.
func (w *neon) blockDots(name string, c coding, products blockProducts) {
	w.begin(name, "func(groups, blocks int, a, b *byte, bColumn int, c *float32)")
	group, bColumn, out := w.argument("b"), w.argument("bColumn"), w.argument("c")
	w.repeat(w.argument("groups"), func() {
		a, columns, totals := w.argument("a"), w.rowsFrom(group, bColumn, dotColumns), w.bits(0)
		w.repeat(w.argument("blocks"), func() {
			times, sums := products(a), make([]*register, dotColumns)
			for j, column := range columns {
				sums[j] = times(column)
			}
			w.addBlock(totals, w.sumEach(threeOf("VADDP", "S4"), sums), w.scales(c, columns), w.inputScale(c, a))
			w.advance(c.roundedBytes(), a)
			w.advance(c.blockBytes(), columns...)
		})
		w.store(totals, out, 0)
		w.do("ADD R%d<<2, R%d", bColumn, group)
		w.advance(neonBytes, out)
	})
	w.finish()
}

// A panel is packedColumns wide. For each four columns, a packed block has a vector for each four weights, and then
// one of scales. Int8 has one more: 128 times the sum of each column's weights.
const (
	panelVectors = packedColumns / neonLanes
	weightSteps  = blockWidth / 4
)

func (c coding) packedBytes() int {
	if c == int8s {
		return (weightSteps + 2) * neonBytes
	}
	return (weightSteps + 1) * neonBytes
}

func (w *neon) packBlocks(c coding) {
	w.begin("pack"+c.name+"DotProd", "func(blocks int, dst *byte, dstStep int, b *byte, bColumn, ahead int)")
	dst, columns := w.argument("dst"), w.rowsFrom(w.argument("b"), w.argument("bColumn"), packedColumns)
	w.repeat(w.argument("blocks"), func() {
		for j := 0; j < packedColumns; j += neonLanes {
			var halves [2][neonLanes]*register
			for i := range neonLanes {
				weights := w.weights(c, columns[j+i])
				halves[0][i], halves[1][i] = weights[0], weights[1]
			}
			first, second := w.turned(halves[0]), w.turned(halves[1])
			steps := append(first[:], second[:]...)
			packed := append(steps, w.scales(c, columns[j:]))
			if c == int8s {
				sums, ones := w.bits(0), w.emit(everyByte, 1)
				for _, step := range steps {
					w.run(sdot, sums, step, ones)
				}
				packed = append(packed, w.shiftLeft(sums, 7))
			}
			for i, v := range packed {
				w.store(v, dst, i*neonBytes)
			}
			w.advance(c.packedBytes(), dst)
		}
		w.advance(c.blockBytes(), columns...)
	})
	w.finish()
}

// blockTile holds a packed block in registers while the rows pass over it.
func (w *neon) blockTile(c coding) {
	w.begin("tile"+c.name+"DotProd", "func(rows, blocks int, a *byte, aRow int, b *byte, c *float32, cRow int)")
	a, aRow, b, cRow := w.argument("a"), w.argument("aRow"), w.argument("b"), w.stride("cRow", 4)
	w.repeat(w.argument("blocks"), func() {
		var packed [panelVectors][]*register
		for j := range packed {
			for at := 0; at < c.packedBytes(); at += neonBytes {
				packed[j] = append(packed[j], w.load(b, j*c.packedBytes()+at))
			}
		}
		inputs, out := w.clone(a), w.argument("c")
		w.repeat(w.argument("rows"), func() {
			sums, inputScale := w.tileSums(c, packed, inputs), w.inputScale(c, inputs)
			for j, sum := range sums {
				totals := w.load(out, j*neonBytes)
				w.addBlock(totals, sum, packed[j][weightSteps], inputScale)
				w.store(totals, out, j*neonBytes)
			}
			w.advanceBy(aRow, inputs)
			w.advanceBy(cRow, out)
		})
		w.advance(c.roundedBytes(), a)
		w.advance(panelVectors*c.packedBytes(), b)
	})
	w.finish()
}

func (w *neon) tileSums(c coding, packed [panelVectors][]*register, inputs *register) []*register {
	sums := w.zeros(panelVectors)
	addProducts := func(x [2]*register) {
		for step := range weightSteps {
			for j, sum := range sums {
				w.run(sdotLane(step%neonLanes), sum, packed[j][step], x[step/neonLanes])
			}
		}
	}
	if c == int4s {
		addProducts([2]*register{w.load(inputs, 0), w.load(inputs, neonBytes)})
		return sums
	}
	// The instruction takes signed bytes, so an input of 16 bits goes in as 256*high + 128 + (low - 128).
	var low, high [2]*register
	for i := range low {
		low[i], high[i] = w.unzip("B16", w.load(inputs, i*blockWidth), w.load(inputs, i*blockWidth+neonBytes))
		low[i] = w.xor(low[i], w.emit(everyByte, 128))
	}
	addProducts(high)
	for j, sum := range sums {
		sums[j] = w.addIntegers(w.shiftLeft(sum, 8), packed[j][weightSteps+1])
	}
	addProducts(low)
	return sums
}

// fitBlocks is portableFit, to the bit.
func (w *neon) fitBlocks() {
	const sideBySide = 32
	w.function("fit", "func(codes, along, squares, values, inverse *float32, low, high float32)")
	codes, along, squares := w.argument("codes"), w.argument("along"), w.argument("squares")
	values, inverses, low, high := w.argument("values"), w.argument("inverse"), w.scalar("low"), w.scalar("high")
	w.repeat(w.integer("MOVD $%d, R%d", sideBySide/neonLanes), func() {
		sums, inverse, from, to := w.zeros(2), w.load(inverses, 0), w.clone(values), w.clone(codes)
		w.repeat(w.integer("MOVD $%d, R%d", blockWidth), func() {
			x := w.load(from, 0)
			exact := w.multiply(x, inverse)
			code := w.emit(frintn, w.minimum(w.maximum(exact, low), high))
			w.store(code, to, 0)
			weighed := w.multiply(code, w.abs(exact))
			w.run(fadd, sums[0], sums[0], w.multiply(weighed, x))
			w.run(fadd, sums[1], sums[1], w.multiply(weighed, code))
			w.advance(4*sideBySide, from, to)
		})
		w.store(sums[0], along, 0)
		w.store(sums[1], squares, 0)
		w.advance(neonBytes, codes, along, squares, values, inverses)
	})
	w.finish()
}
