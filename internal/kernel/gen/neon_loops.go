package main

import (
	"regexp"
	"strconv"
	"strings"
)

// neonPlace is a place that lies some vectors on. Its count, unless it is nil, is that of the elements that are left.
type neonPlace struct {
	*neon
	starts []*register
	sizes  []int
	way    int
	count  *register
}

// Elements of fewer than four bytes are packed into the start of a vector.
func (p neonPlace) read(slice int) *register {
	return p.loadSome(p.starts[slice], p.way*neonLanes*p.sizes[slice], p.sizes[slice], p.count)
}

func (p neonPlace) write(slice int, v *register) *register {
	p.storeSome(v, p.starts[slice], p.way*neonLanes*p.sizes[slice], p.sizes[slice], p.count)
	return v
}

// padded puts filler in the lanes of v that are past the end.
func (p neonPlace) padded(v *register, filler float64) *register {
	if p.count == nil {
		return v
	}
	count := p.emit(opcode{text: "VDUP R%[2]d, V%[1]d.S4"}, p.count)
	return p.choose(p.emit(cmgt, count, p.lanesOf([neonLanes]uint32{0, 1, 2, 3})), v, p.constant(filler))
}

// slices returns the place where the slices start, and the length of the shortest.
func (w *neon) slices(names ...string) (start neonPlace, n *register) {
	start.neon, n = w, w.word(w.parameter(names[0]).Len())
	for i, name := range names {
		elementBits := regexp.MustCompile(`[( ]` + name + `\b[^[]*\[\][a-z]+(\d+)`).FindStringSubmatch(w.declaration)[1]
		bits, _ := strconv.Atoi(elementBits)
		start.starts = append(start.starts, w.word(w.parameter(name).Base()))
		start.sizes = append(start.sizes, bits/8)
		if i > 0 {
			w.lower(n, w.word(w.parameter(name).Len()))
		}
	}
	return start, n
}

// sweep runs body on each vector of n elements, on several at once while it can, and advances the pointers.
func (p neonPlace) sweep(n *register, ways int, body func(p neonPlace)) {
	for _, ways := range []int{ways, 1} {
		p.while(n, ways*neonLanes, func() {
			interleave(ways, func(way int) { body(neonPlace{p.neon, p.starts, p.sizes, way, nil}) })
			for i, start := range p.starts {
				p.advance(ways*neonLanes*p.sizes[i], start)
			}
		})
	}
	p.unless(n, 0, func() { body(neonPlace{p.neon, p.starts, p.sizes, 0, n}) })
}

func (w *neon) mapping(size length, names []string, body func(p place[*register])) {
	start, n := w.slices(names...)
	start.sweep(n, map[length]int{short: 3, long: 2}[size], func(p neonPlace) { body(p) })
	w.finish()
}

func (w *neon) totals(count int, names []string, body func(p place[*register]) []*register) {
	const ways = 2
	start, n := w.slices(names...)
	doubles := w.zeros(count)
	w.loop(func(top string) {
		part, singles := w.integer("MOVD $%d, R%d", shortSum*ways*neonLanes), w.zeros(count*ways)
		w.lower(part, n)
		w.do("SUB R%d, R%d", part, n)
		start.sweep(part, ways, func(p neonPlace) {
			for i, term := range body(p) {
				single := singles[i*ways+p.way]
				w.run(fadd, single, single, p.padded(term, 0))
			}
		})
		for i, single := range singles {
			w.addAsDoubles(doubles[i/ways], single)
		}
		w.do("CBNZ R%d, "+top, n)
	})
	for i, total := range doubles {
		w.result(i, w.roundedSum(total))
	}
	w.finish()
}

func (w *neon) addAsDoubles(total, v *register) {
	w.run(faddDoubles, total, total, w.emit(faddDoubles, w.emit(toDoubles[0], v), w.emit(toDoubles[1], v)))
}

func (w *neon) roundedSum(doubles *register) *register {
	return w.emit(opcode{text: "FCVTDS F%[2]d, F%[1]d"}, w.emit(faddpDoubles, doubles, doubles))
}

// reduce gives absorb each vector of the slice a, with one of several totals, and combines those.
func (w *neon) reduce(
	initial float64, absorb func(total, v *register), combine func(a, b *register) *register,
) *register {
	totals := []*register{w.constant(initial), w.constant(initial), w.constant(initial), w.constant(initial)}
	start, n := w.slices("a")
	start.sweep(n, len(totals), func(p neonPlace) { absorb(totals[p.way], p.padded(p.read(0), initial)) })
	return combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]))
}

func (w *neon) addDoubles(a, b *register) *register { return w.emit(faddDoubles, a, b) }

func (w *neon) sum() {
	w.function("sum", "func(a []float32) float32")
	w.result(0, w.roundedSum(w.reduce(0, w.addAsDoubles, w.addDoubles)))
	w.finish()
}

func (w *neon) sumSquares() {
	w.function("sumSquaresWide", "func(a []float32) float64")
	total := w.reduce(0, func(total, v *register) {
		for _, widen := range toDoubles {
			wide := w.emit(widen, v)
			w.run(threeOf("VFMLA", "D2"), total, wide, wide)
		}
	}, w.addDoubles)
	w.do("FMOVD F%d, %s", w.emit(faddpDoubles, total, total), frameSlot(w.signature.Results().At(0)))
	w.finish()
}

func (w *neon) extreme(name string, op opcode, initial float64) {
	w.function(name, "func(a []float32) float32")
	pick := func(a, b *register) *register { return w.emit(op, a, b) }
	w.result(0, w.fold(w.reduce(initial, func(best, v *register) { w.run(op, best, best, v) }, pick), pick))
	w.finish()
}

func (w *neon) fill() {
	w.function("fill", "func(out []float32, x float32)")
	x := w.scalar("x")
	w.mapping(short, []string{"out"}, func(p place[*register]) { p.write(0, x) })
}

func (w *neon) casts() {
	cast := func(name, signature string, convert func(x *register) *register) {
		w.function(name, signature)
		w.mapping(short, []string{"out", "a"}, func(p place[*register]) { p.write(0, convert(p.read(1))) })
	}
	const widen, narrow = "func(out []float32, a []uint16)", "func(out []uint16, a []float32)"
	cast("fromFloat16", widen, func(x *register) *register { return w.emit(fromFloat16, x) })
	cast("toFloat16", narrow, func(x *register) *register { return w.emit(toFloat16, x) })
	cast("fromBFloat16", widen, func(x *register) *register { return w.emit(fromBFloat16, x) })
	cast("toBFloat16", narrow, func(x *register) *register {
		odd := w.emit(and, w.shiftRight(x, 16), w.bits(1))
		rounded := w.addIntegers(w.addIntegers(x, w.bits(0x7fff)), odd)
		quietNaN := w.or(x, w.bits(0x400000))
		return w.emit(upperHalves, w.choose(w.emit(fcmeq, x, x), rounded, quietNaN))
	})
}

func (w *neon) update(name string, names []string, coefficients int, body func(x, c []*register)) {
	w.function(name, "func("+strings.Join(names, ", ")+" []float32, coefficients *float32)")
	table, c := w.argument("coefficients"), make([]*register, coefficients)
	for i := range c {
		c[i] = w.loadEverywhere(table, 4*i)
	}
	w.mapping(long, names, func(p place[*register]) {
		x := make([]*register, len(names))
		for i := range x {
			x[i] = p.read(i)
		}
		body(x, c)
		for i := range x {
			if i != 1 {
				p.write(i, x[i])
			}
		}
	})
}

func (w *neon) keep() {
	w.function("keep", "func(a []float32, allowed []uint8, other float32)")
	other := w.scalar("other")
	w.mapping(short, []string{"a", "allowed"}, func(p place[*register]) {
		halves := w.emit(opcode{text: "VUXTL V%[2]d.B8, V%[1]d.H8"}, p.read(1))
		allowed := w.emit(opcode{text: "VUXTL V%[2]d.H4, V%[1]d.S4"}, halves)
		p.write(0, w.choose(w.emit(threeOf("VCMTST", "S4"), allowed, allowed), p.read(0), other))
	})
}

func (w *neon) drop() {
	w.function("drop", "func(out, a []float32, words []uint32, limit int32, scale float32)")
	limit, scale := w.scalar("limit"), w.scalar("scale")
	w.mapping(short, []string{"out", "a", "words"}, func(p place[*register]) {
		kept := w.emit(cmgt, w.emit(shift("VUSHR", "S4", 1), p.read(2)), limit)
		p.write(0, w.emit(and, kept, w.multiply(p.read(1), scale)))
	})
}

// philox computes four blocks at once, one in each lane.
func (w *neon) philox() {
	w.function("philox", "func(out []uint32, counter, number, seed uint64)")
	twice := func(r *register) *register { return w.emit(opcode{text: "VDUP R%[2]d, V%[1]d.D2"}, r) }
	number, seed, counter := twice(w.argument("number")), twice(w.argument("seed")), w.argument("counter")
	multipliers := [2]*register{w.bits(0xD2511F53), w.bits(0xCD9E8D57)}
	bumps := [2]*register{w.bits(0x9E3779B9), w.bits(0xBB67AE85)}
	product := func(a, b *register) (low, high *register) {
		return w.unzip("S4", w.emit(umull[0], a, b), w.emit(umull[1], a, b))
	}
	start, n := w.slices("out")
	w.while(n, 4*neonLanes, func() {
		counters := func(first uint32) *register {
			return w.emit(threeOf("VADD", "D2"), twice(counter), w.lanesOf([neonLanes]uint32{first, 0, first + 1, 0}))
		}
		var x [4]*register
		var keys [2]*register
		x[0], x[1] = w.unzip("S4", counters(0), counters(2))
		x[2], x[3] = w.unzip("S4", number, number)
		keys[0], keys[1] = w.unzip("S4", seed, seed)
		for round := range 10 {
			if round > 0 {
				keys = [2]*register{w.addIntegers(keys[0], bumps[0]), w.addIntegers(keys[1], bumps[1])}
			}
			low0, high0 := product(multipliers[0], x[0])
			low1, high1 := product(multipliers[1], x[2])
			x = [4]*register{w.xor(high1, w.xor(x[1], keys[0])), low1, w.xor(high0, w.xor(x[3], keys[1])), low0}
		}
		for i, block := range w.turned(x) {
			w.store(block, start.starts[0], i*neonBytes)
		}
		w.advance(neonLanes*neonBytes, start.starts...)
		w.advance(neonLanes, counter)
	})
	w.finish()
}
