package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// maskedPlace is a place whose mask, unless it is nil, has the lanes that are left.
type maskedPlace struct {
	width
	starts []reg.Register
	offset int
	mask   reg.Register
}

func (p maskedPlace) read(slice int) vector {
	return p.loadMasked(Mem{Base: p.starts[slice], Disp: p.offset}, p.mask)
}

func (p maskedPlace) write(slice int, v vector) vector {
	p.storeMasked(v, Mem{Base: p.starts[slice], Disp: p.offset}, p.mask)
	return v
}

// scalar spreads a 32-bit parameter over a vector.
func (w width) scalar(name string) vector {
	return w.emit(VBROADCASTSS, address(Param(name)))
}

// A lane adds up this many terms before its total moves on to float64.
const shortSum = 32

// totals is mapping for a body that gives terms, whose sums the function returns.
func (w width) totals(count int, names []string, body func(p place[vector]) []vector) {
	starts, n := slices(names...)
	doubles := w.zeros(count)
	addDoubles := func(a, b vector) vector { return w.emit(VADDPD, a, b) }
	top := newLabel("block")
	Label(top)
	part, singles := GP64(), w.zeros(count)
	MOVQ(U32(shortSum*w.lanes), part)
	CMPQ(n, part)
	CMOVQLT(n, part)
	SUBQ(part, n)
	w.sweep(part, starts, func(mask reg.Register) {
		for i, term := range body(maskedPlace{w, starts, 0, mask}) {
			if mask != nil {
				term = w.choose(mask, term, w.zeros(1)[0])
			}
			VADDPS(term, singles[i], singles[i])
		}
	})
	for i, v := range singles {
		VADDPD(w.lowerAsDoubles(w.add(v, w.swapHalves(v))), doubles[i], doubles[i])
	}
	TESTQ(n, n)
	JNZ(LabelRef(top))
	for i, v := range doubles {
		total := w.foldPairs(v, addDoubles).AsX()
		VCVTSD2SS(total, total, total)
		VMOVSS(total, address(ReturnIndex(i)))
	}
	finish()
}

func (w width) lowerAsDoubles(v vector) vector {
	if w.wide() {
		return w.emit(VCVTPS2PD, v.AsY())
	}
	return w.emit(VCVTPS2PD, v.AsX())
}

// keep takes whole vectors only.
func (w width) keep() {
	w.function("keep", "func(a []float32, allowed []uint8, other float32)")
	p, n := slices("a", "allowed")
	other := w.scalar("other")
	while(n, w.lanes, func() {
		isZero := w.signSet(w.emit(VPSUBD, w.bits(1), w.emit(VPMOVZXBD, Mem{Base: p[1]})))
		VMOVUPS(w.choose(isZero, other, w.load(Mem{Base: p[0]})), Mem{Base: p[0]})
		advance(w.bytes(), p[0])
		advance(w.lanes, p[1])
	})
	finish()
}

// philox keeps each word in the lower half of a 64-bit lane. Nothing reads the upper halves.
func (w width) philox() {
	w.function("philox", "func(out []uint32, counter, number, seed uint64)")
	spread := func(name string) vector { return w.emit(VBROADCASTSD, address(Param(name))) }
	upper := func(v vector) vector { return w.emit(VPSRLQ, U8(32), v) }
	join := func(low, high vector) vector {
		return w.emit(VPUNPCKLDQ, w.emit(VPSHUFD, U8(0x08), high), w.emit(VPSHUFD, U8(0x08), low))
	}
	// The lanes take their counters in the order that the last two shuffles undo.
	blocks := w.lanes / 2
	order := GLOBL("counterOrder"+w.name, RODATA|NOPTR)
	for lane := range blocks {
		DATA(8*lane, U64(lane/2+lane%2*blocks/2))
	}
	counters := w.emit(VPADDQ, w.load(order), spread("counter"))
	multipliers := [2]vector{w.bits(0xD2511F53), w.bits(0xCD9E8D57)}
	bumps := [2]vector{w.bits(0x9E3779B9), w.bits(0xBB67AE85)}
	out, n := slices("out")
	while(n, 4*blocks, func() {
		number, seed := spread("number"), spread("seed")
		x, keys := [4]vector{counters, upper(counters), number, upper(number)}, [2]vector{seed, upper(seed)}
		for range 10 {
			first, second := w.emit(VPMULUDQ, multipliers[0], x[0]), w.emit(VPMULUDQ, multipliers[1], x[2])
			x = [4]vector{
				w.xor(upper(second), w.xor(x[1], keys[0])), second, w.xor(upper(first), w.xor(x[3], keys[1])), first,
			}
			keys = [2]vector{w.emit(VPADDD, bumps[0], keys[0]), w.emit(VPADDD, bumps[1], keys[1])}
		}
		front, back := join(x[0], x[1]), join(x[2], x[3])
		VMOVUPS(w.emit(VPUNPCKLQDQ, back, front), Mem{Base: out[0]})
		VMOVUPS(w.emit(VPUNPCKHQDQ, back, front), Mem{Base: out[0], Disp: w.bytes()})
		advance(2*w.bytes(), out...)
		VPADDQ(upper(w.bits(uint32(blocks))), counters, counters)
	})
	finish()
}

func (w width) drop() {
	w.function("drop", "func(out, a []float32, words []uint32, limit int32, scale float32)")
	limit, scale, zero := w.scalar("limit"), w.scalar("scale"), w.zeros(1)[0]
	w.mapping(short, []string{"out", "a", "words"}, func(p place[vector]) {
		var kept reg.Register = YMM()
		if w.wide() {
			kept = K()
		}
		VPCMPGTD(limit, w.emit(VPSRLD, U8(1), p.read(2)), kept)
		p.write(0, w.choose(kept, w.multiply(p.read(1), scale), zero))
	})
}
