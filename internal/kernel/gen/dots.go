package main

import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	dotRows    = 2
	dotColumns = 4
	// fetchBytes ahead of a stream carries it over the edges of pages, where the processor's own fetching stops.
	fetchBytes = 512

	dotsSignature = "func(rows, groups, depth int, a *float32, aRow int, b *%s, bColumn int, c *float32, cRow int, accumulate bool)"
)

// stored is a type from which loops read float32 values, converting them in registers.
type stored struct {
	suffix, goType string
	bytes          int
	load           func(w width, from Mem) vector
}

var (
	float32s  = stored{"", "float32", 4, func(w width, from Mem) vector { return w.load(from) }}
	float16s  = stored{"Float16", "uint16", 2, func(w width, from Mem) vector { return w.emit(VCVTPH2PS, from) }}
	bfloat16s = stored{"BFloat16", "uint16", 2, func(w width, from Mem) vector {
		return w.emit(VPSLLD, U8(16), w.emit(VPMOVZXWD, from))
	}}
)

// stride loads a count of elements as bytes.
func (s stored) stride(name string) reg.Register {
	r := argument(name)
	SHLQ(U8(uint8(s.bytes/2)), r)
	return r
}

// apart returns the distance between the members of a group, given that between neighbouring columns. Each member
// comes from its own quarter of the columns, since a core reads four streams from memory nearly twice as fast as one.
func apart(neighbours reg.Register) reg.Register {
	r := argument("groups")
	IMULQ(neighbours, r)
	return r
}

// scatter stores the results of a group, or adds them to what is there.
func scatter(sums vector, to Mem, adds bool) {
	at, step := GP64(), argument("groups")
	LEAQ(to, at)
	for j := range dotColumns {
		one := XMM()
		VPERMILPS(U8(uint8(j)), sums.AsX(), one)
		if adds {
			VADDSS(Mem{Base: at}, one, one)
		}
		VMOVSS(one, Mem{Base: at})
		LEAQ(Mem{Base: at, Index: step, Scale: 4}, at)
	}
}

// dots streams groups of b's columns past a few rows of a. For 16-bit columns, the depth is whole vectors.
func (w width) dots(s stored) {
	w.function("dots"+s.suffix, fmt.Sprintf(dotsSignature, s.goType))
	rowCount := argument("rows")
	for rows := 1; rows <= dotRows; rows++ {
		when(rowCount, rows, func() {
			group, bColumn, c := argument("b"), s.stride("bColumn"), argument("c")
			repeat(argument("groups"), func() {
				totals := w.dotTotals(s, rows, clone(group), apart(bColumn))
				results := newRowSet(c, stride("cRow"), rows)
				for i := range rows {
					w.storeSums(totals[i*dotColumns:][:dotColumns], results.at(i))
				}
				ADDQ(bColumn, group)
				advance(4, c)
			})
			finish()
		})
	}
	RET()
}

func (w width) dotTotals(s stored, rows int, first, bColumn reg.Register) []vector {
	a := newRowSet(argument("a"), stride("aRow"), rows)
	b := newRowSet(first, bColumn, dotColumns)
	totals, left := w.zeros(rows*dotColumns), argument("depth")
	add := func(mask reg.Register) {
		x := make([]vector, rows)
		for i := range x {
			x[i] = w.loadMasked(a.at(i), mask)
		}
		for j := range dotColumns {
			var y vector
			if mask == nil {
				y = s.load(w, b.at(j))
			} else {
				y = w.loadMasked(b.at(j), mask)
			}
			for i := range x {
				VFMADD231PS(y, x[i], totals[i*dotColumns+j])
			}
		}
	}
	addWhole := func() {
		add(nil)
		advance(w.bytes(), a.bases...)
		advance(w.lanes*s.bytes, b.bases...)
	}
	while(left, lineBytes/s.bytes, func() {
		for j := range dotColumns {
			PREFETCHT0(b.at(j).Offset(fetchBytes))
		}
		for range lineBytes / s.bytes / w.lanes {
			addWhole()
		}
	})
	while(left, w.lanes, addWhole)
	if s.bytes == 4 {
		unless(left, 0, func() { add(w.firstLanes(left)) })
	}
	return totals
}

// storeSums sets four floats to the sums of four vectors' lanes, or adds those to them. Each is summed alike.
func (w width) storeSums(totals []vector, to Mem) {
	// Each step halves the lanes of a total, and puts two totals in one vector.
	pair := func(low, high func(...Op), a, b vector) vector { return w.add(w.emit(low, b, a), w.emit(high, b, a)) }
	sums := pair(VUNPCKLPD, VUNPCKHPD,
		pair(VUNPCKLPS, VUNPCKHPS, totals[0], totals[1]), pair(VUNPCKLPS, VUNPCKHPS, totals[2], totals[3]))
	sums = w.add(sums, w.swapHalves(sums))
	if w.wide() {
		sums = w.add(sums, w.emit(VSHUFF32X4, U8(0xb1), sums, sums))
	}
	accumulate := Load(Param("accumulate"), GP64())
	unless(accumulate, 0, func() { scatter(sums, to, true) })
	when(accumulate, 0, func() { scatter(sums, to, false) })
}

// widenRows is copyRows for 16-bit rows of whole vectors.
func (w width) widenRows(s stored) {
	w.function("copyRows"+s.suffix, "func(rows, columns int, dst *float32, dstRow int, src *uint16, srcRow int)")
	dst, dstRow, src, srcRow := argument("dst"), stride("dstRow"), argument("src"), s.stride("srcRow")
	repeat(argument("rows"), func() {
		to, from := clone(dst), clone(src)
		while(argument("columns"), w.lanes, func() {
			VMOVUPS(s.load(w, Mem{Base: from}), Mem{Base: to})
			advance(w.bytes(), to)
			advance(w.lanes*s.bytes, from)
		})
		ADDQ(dstRow, dst)
		ADDQ(srcRow, src)
	})
	finish()
}
