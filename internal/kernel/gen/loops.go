package main

import (
	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/gotypes"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// slices loads where each slice starts, and the length of the shortest.
func slices(names ...string) (starts []reg.Register, n reg.Register) {
	n = Load(Param(names[0]).Len(), GP64())
	for i, name := range names {
		starts = append(starts, Load(Param(name).Base(), GP64()))
		if i > 0 {
			length := Load(Param(name).Len(), GP64())
			CMPQ(length, n)
			CMOVQLT(length, n)
		}
	}
	return starts, n
}

// mapping runs body along the named slices, and finishes the function.
func (w width) mapping(size length, names []string, body func(p place[vector])) {
	const ways = 3
	starts, n := slices(names...)
	if size == long && w.wide() {
		while(n, ways*w.lanes, func() {
			interleave(ways, func(way int) { body(maskedPlace{w, starts, way * w.bytes(), nil}) })
			advance(ways*w.bytes(), starts...)
		})
	}
	w.sweep(n, starts, func(mask reg.Register) { body(maskedPlace{w, starts, 0, mask}) })
	finish()
}

func (w width) fill() {
	w.function("fill", "func(out []float32, x float32)")
	p, n := slices("out")
	x := w.emit(VBROADCASTSS, Load(Param("x"), reg.X0))
	while(n, 4*w.lanes, func() {
		for i := range 4 {
			VMOVUPS(x, Mem{Base: p[0], Disp: i * w.bytes()})
		}
		advance(4*w.bytes(), p...)
	})
	w.sweep(n, p, func(mask reg.Register) { w.storeMasked(x, Mem{Base: p[0]}, mask) })
	finish()
}

// reduce passes absorb the slice's vectors, combined four at a time where it can.
func (w width) reduce(
	start, n reg.Register, read func(Mem, reg.Register) vector, combine func(a, b vector) vector, absorb func(vector),
) {
	at := func(i int) vector { return read(Mem{Base: start, Disp: i * w.bytes()}, nil) }
	while(n, 4*w.lanes, func() {
		absorb(combine(combine(at(0), at(1)), combine(at(2), at(3))))
		advance(4*w.bytes(), start)
	})
	w.sweep(n, []reg.Register{start}, func(mask reg.Register) { absorb(read(Mem{Base: start}, mask)) })
}

// finishWith returns x's first lane. avo's Store would use an SSE move, which cannot reach the upper registers.
func finishWith(x reg.Register) {
	VMOVSS(x, address(ReturnIndex(0)))
	finish()
}

func address(parameter gotypes.Component) Mem {
	resolved, err := parameter.Resolve()
	if err != nil {
		panic(err)
	}
	return resolved.Addr
}

// sum keeps its totals in float64, so its error does not grow with the length.
func (w width) sum() {
	w.function("sum", "func(a []float32) float32")
	p, n := slices("a")
	totals := w.zeros(2)
	w.reduce(p[0], n, w.loadMasked, w.add, func(v vector) {
		for i, part := range []vector{v, w.swapHalves(v)} {
			VADDPD(w.lowerAsDoubles(part), totals[i], totals[i])
		}
	})
	addDoubles := func(a, b vector) vector { return w.emit(VADDPD, a, b) }
	total := w.foldPairs(addDoubles(totals[0], totals[1]), addDoubles).AsX()
	VCVTSD2SS(total, total, total)
	finishWith(total)
}

// extreme finds the least element, after flipping the given bits of each.
func (w width) extreme(name string, flip uint32) {
	w.function(name, "func(a []float32) float32")
	p, n := slices("a")
	flipped := w.bits(flip)
	least := w.constant(infinity)
	w.reduce(p[0], n, func(at Mem, mask reg.Register) vector {
		v := w.xor(w.loadMasked(at, mask), flipped)
		if mask == nil {
			return v
		}
		return w.choose(mask, v, least)
	}, w.minimum, func(v vector) { VMOVAPS(w.minimum(least, v), least) })
	finishWith(w.xor(w.fold(least, w.minimum), flipped).AsX())
}

// casts convert whole vectors only. They are exact, so Go can do the rest.
func casts() {
	w := avx2
	cast := func(name, signature string, outSize, inSize int, body func(out, a Mem)) {
		w.function(name, signature)
		p, n := slices("out", "a")
		while(n, w.lanes, func() {
			body(Mem{Base: p[0]}, Mem{Base: p[1]})
			advance(outSize*w.lanes, p[0])
			advance(inSize*w.lanes, p[1])
		})
		finish()
	}
	const widen, narrow = "func(out []float32, a []uint16)", "func(out []uint16, a []float32)"
	cast("fromFloat16", widen, 4, 2, func(out, a Mem) { VMOVUPS(float16s.load(w, a), out) })
	cast("toFloat16", narrow, 2, 4, func(out, a Mem) { VCVTPS2PH(U8(0), w.load(a), out) })
	cast("fromBFloat16", widen, 4, 2, func(out, a Mem) { VMOVUPS(bfloat16s.load(w, a), out) })
	cast("toBFloat16", narrow, 2, 4, func(out, a Mem) {
		x := w.load(a)
		odd := w.emit(VANDPS, w.bits(1), w.emit(VPSRLD, U8(16), x))
		rounded := w.emit(VPADDD, w.emit(VPADDD, w.bits(0x7fff), x), odd)
		quietNaN := w.emit(VORPS, w.bits(0x400000), x)
		upper := w.emit(VPSRLD, U8(16), w.choose(w.compare(x, atMost, infinity), rounded, quietNaN))
		VMOVUPS(w.emit(VPACKUSDW, w.swapHalves(upper), upper).AsX(), out)
	})
}
