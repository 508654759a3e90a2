package main

import (
	"math/bits"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	tileRows  = 6
	lineBytes = 64

	tileParameters  = "rows, columns, depth, panels int, a *float32, aRow, aStep int, b *float32, bStep, bPanel int, c *float32, cRow int, accumulate bool, bias *float32"
	fetchParameters = ", fetch *byte, ahead, fetchStep int"
)

// rowSet addresses evenly spaced rows with one register for every three.
type rowSet struct {
	bases  []reg.Register
	stride reg.Register
}

func newRowSet(first, stride reg.Register, rows int) rowSet {
	set := rowSet{[]reg.Register{first}, stride}
	for len(set.bases)*3 < rows {
		next := GP64()
		LEAQ(Mem{Base: set.bases[len(set.bases)-1], Index: stride, Scale: 2}, next)
		ADDQ(stride, next)
		set.bases = append(set.bases, next)
	}
	return set
}

func (s rowSet) at(row int) Mem {
	if row%3 == 0 {
		return Mem{Base: s.bases[row/3]}
	}
	return Mem{Base: s.bases[row/3], Index: s.stride, Scale: uint8(row % 3)}
}

// precision holds the instructions that depend on the element type. The rest
// of a tile loop counts in 32-bit lanes, two to a float64.
type precision struct{ broadcast, multiplyAdd, add func(...Op) }

var (
	single = precision{VBROADCASTSS, VFMADD231PS, VADDPS}
	double = precision{VBROADCASTSD, VFMADD231PD, VADDPD}
)

// tile holds a version of the loop for each shape of tile, so edges cost no more than their size.
func (w width) tile(name string, p precision) { w.tileLoops(name, p, false) }

// fetchingTile is tile, and also fetches memory from some bytes ahead of a pointer on, going further at each step.
func (w width) fetchingTile() { w.tileLoops("fetchingTile", single, true) }

func (w width) tileLoops(name string, p precision, fetches bool) {
	params := tileParameters
	if fetches {
		params += fetchParameters
	}
	w.function(name, "func("+params+")")
	rowCount, vectorCount := argument("rows"), argument("columns")
	DECQ(vectorCount)
	ANDQ(I32(-w.lanes), vectorCount)
	for rows := tileRows; rows > 0; rows-- {
		when(rowCount, rows, func() {
			for vectors := w.tileVectors; vectors > 0; vectors-- {
				when(vectorCount, (vectors-1)*w.lanes, func() {
					w.tilesOf(p, rows, vectors, func(b, c reg.Register) []vector {
						return w.tileTotals(p, rows, vectors, b, c, fetches)
					})
				})
			}
		})
	}
	RET()
}

// tilesOf stores tiles that lie side by side. sum computes one from its panel of b, given its place in c.
func (w width) tilesOf(p precision, rows, vectors int, sum func(b, c reg.Register) []vector) {
	panel, c := argument("b"), argument("c")
	repeat(argument("panels"), func() {
		totals := sum(clone(panel), c)
		results := newRowSet(c, stride("cRow"), rows)
		lastLanes, accumulate := argument("columns"), Load(Param("accumulate"), GP64())
		SUBQ(U32((vectors-1)*w.lanes), lastLanes)
		store := func(lastMask reg.Register) {
			each := func(body func(total vector, at Mem, mask reg.Register)) {
				for i, total := range totals {
					var mask reg.Register
					if i%vectors == vectors-1 {
						mask = lastMask
					}
					body(total, results.at(i/vectors).Offset(i%vectors*w.bytes()), mask)
				}
			}
			unless(accumulate, 0, func() {
				each(func(total vector, at Mem, mask reg.Register) { p.add(w.loadMasked(at, mask), total, total) })
			})
			bias := argument("bias")
			unless(bias, 0, func() {
				// The bias is as far along as c is.
				ADDQ(c, bias)
				SUBQ(argument("c"), bias)
				for j := range vectors {
					var mask reg.Register
					if j == vectors-1 {
						mask = lastMask
					}
					addend := w.loadMasked(Mem{Base: bias, Disp: j * w.bytes()}, mask)
					for i := range rows {
						p.add(addend, totals[i*vectors+j], totals[i*vectors+j])
					}
				}
			})
			each(w.storeMasked)
		}
		if w.wide() {
			store(w.firstLanes(lastLanes))
		} else {
			// AVX2's masked stores are slow on AMD processors.
			when(lastLanes, w.lanes, func() { store(nil) })
			unless(lastLanes, w.lanes, func() { store(w.firstLanes(lastLanes)) })
		}
		ADDQ(stride("bPanel"), panel)
		advance(vectors*w.bytes(), c)
	})
	finish()
}

func (w width) tileTotals(p precision, rows, vectors int, b, c reg.Register, fetches bool) []vector {
	results := newRowSet(c, stride("cRow"), rows)
	for i := range rows * vectors {
		PREFETCHT0(results.at(i / vectors).Offset(i % vectors * w.bytes()))
	}
	a, aStep, bStep := newRowSet(argument("a"), stride("aRow"), rows), stride("aStep"), stride("bStep")
	totals := w.zeros(rows * vectors)
	var ahead, fetchStep reg.Register
	if fetches {
		ahead, fetchStep = argument("ahead"), argument("fetchStep")
		ADDQ(argument("fetch"), ahead)
	}
	repeat(argument("depth"), func() {
		if fetches {
			PREFETCHT1(Mem{Base: ahead})
			ADDQ(fetchStep, ahead)
		}
		w.tileStep(p, totals, vectors, a, aStep, Mem{Base: b})
		ADDQ(bStep, b)
	})
	return totals
}

// tileStep adds to a tile the products of one column of a with one row of b, and moves a on.
func (w width) tileStep(p precision, totals []vector, vectors int, a rowSet, aStep reg.Register, b Mem) {
	right := make([]vector, vectors)
	for j := range right {
		right[j] = w.load(b.Offset(j * w.bytes()))
	}
	for i := range len(totals) / vectors {
		left := w.emit(p.broadcast, a.at(i))
		for j := range right {
			p.multiplyAdd(right[j], left, totals[i*vectors+j])
		}
	}
	for _, base := range a.bases {
		ADDQ(aStep, base)
	}
}

// wholeTile is tile for the largest shape, on packed panels whose depth is a multiple of fetchSteps. In each run of
// that many steps it fetches a row of c and one of a patch, as wide as the tile.
// Fetches that come in a burst are dropped.
func (w width) wholeTile() {
	const fetchSteps = 16
	w.function("wholeTile", "func(columns, depth, panels int, a *float32, aRow, aStep int, b *float32, bPanel int, "+
		"c *float32, cRow int, accumulate bool, bias *float32, patch *byte, patchStride int)")
	rowBytes := w.tileVectors * w.bytes()
	lines := rowBytes / lineBytes
	w.tilesOf(single, tileRows, w.tileVectors, func(b, c reg.Register) []vector {
		// The patch is as far along as c is.
		results, patch := clone(c), argument("patch")
		ADDQ(c, patch)
		SUBQ(argument("c"), patch)
		a, aStep, runs := newRowSet(argument("a"), stride("aRow"), tileRows), stride("aStep"), argument("depth")
		SHRQ(U8(bits.TrailingZeros(fetchSteps)), runs)
		totals := w.zeros(tileRows * w.tileVectors)
		repeat(runs, func() {
			for i := range fetchSteps {
				if apart := fetchSteps / lines; i%apart == 0 {
					PREFETCHT1(Mem{Base: results, Disp: i / apart * lineBytes})
				} else if i%apart == apart/2 {
					PREFETCHT1(Mem{Base: patch, Disp: i / apart * lineBytes})
				}
				w.tileStep(single, totals, w.tileVectors, a, aStep, Mem{Base: b, Disp: i * rowBytes})
			}
			advance(fetchSteps*rowBytes, b)
			ADDQ(stride("cRow"), results)
			ADDQ(argument("patchStride"), patch)
		})
		return totals
	})
}

func (w width) copyRows() {
	w.function("copyRows", "func(rows, columns int, dst *float32, dstRow int, src *float32, srcRow int)")
	dst := argument("dst")
	dstRow := stride("dstRow")
	src := argument("src")
	srcRow := stride("srcRow")
	columns := argument("columns")
	repeat(argument("rows"), func() {
		to, from, left := clone(dst), clone(src), clone(columns)
		while(left, w.tileVectors*w.lanes, func() {
			for j := range w.tileVectors {
				VMOVUPS(w.load(Mem{Base: from, Disp: j * w.bytes()}), Mem{Base: to, Disp: j * w.bytes()})
			}
			advance(w.tileVectors*w.bytes(), to, from)
		})
		// The padding that a partial vector gets is zero.
		w.sweep(left, []reg.Register{to, from},
			func(mask reg.Register) { VMOVUPS(w.loadMasked(Mem{Base: from}, mask), Mem{Base: to}) })
		ADDQ(dstRow, dst)
		ADDQ(srcRow, src)
	})
	finish()
}

// copyEveryOther is copyRows for a source whose columns are two apart, and at least a vector of them.
// It touches no others.
func copyEveryOther() {
	w := avx2
	w.function("copyEveryOther", "func(rows, columns int, dst *float32, dstRow int, src *float32, srcRow int)")
	dst := argument("dst")
	dstRow := stride("dstRow")
	src := argument("src")
	srcRow := stride("srcRow")
	columns := argument("columns")
	copyVector := func(to, from Mem) {
		// The second load starts a lane early, so as to end at the last element.
		pairs := w.emit(VSHUFPS, U8(0b11_01_10_00), from.Offset(w.bytes()-4), w.load(from))
		VMOVUPS(w.emit(VPERMPD, U8(0b11_01_10_00), pairs), to)
	}
	repeat(argument("rows"), func() {
		to, from, left := clone(dst), clone(src), clone(columns)
		while(left, w.lanes, func() {
			copyVector(Mem{Base: to}, Mem{Base: from})
			advance(w.bytes(), to)
			advance(2*w.bytes(), from)
		})
		// The last vector overlaps the one before it.
		copyVector(Mem{Base: to, Index: left, Scale: 4, Disp: -w.bytes()}, Mem{
			Base: from, Index: left, Scale: 8, Disp: -2 * w.bytes(),
		})
		ADDQ(dstRow, dst)
		ADDQ(srcRow, src)
	})
	finish()
}

// transpose turns squares of one vector a side, which lie side by side in src, and stacks them in dst.
func (w width) transpose(s stored) {
	w.function("transpose"+s.suffix, "func(squares int, dst *float32, dstRow int, src *"+s.goType+", srcRow int)")
	dst, dstRow, src, srcRow := argument("dst"), stride("dstRow"), argument("src"), s.stride("srcRow")
	repeat(argument("squares"), func() {
		rows, from := make([]vector, w.lanes), clone(src)
		for i := range rows {
			rows[i] = s.load(w, Mem{Base: from})
			ADDQ(srcRow, from)
		}
		// exchange replaces each pair of rows that are distance apart.
		exchange := func(distance int, shuffle func(high int, a, b vector) vector) {
			for i := range rows {
				if i&distance == 0 {
					a, b := rows[i], rows[i+distance]
					rows[i], rows[i+distance] = shuffle(0, a, b), shuffle(1, a, b)
				}
			}
		}
		unpack := func(high int, a, b vector) vector { return w.emit([]func(...Op){VUNPCKLPS, VUNPCKHPS}[high], b, a) }
		quarters := func(high int, a, b vector) vector {
			if w.wide() {
				return w.emit(VSHUFF32X4, []U8{0x88, 0xdd}[high], b, a)
			}
			result := w.vector()
			VPERM2F128([]U8{0x20, 0x31}[high], b, a, result)
			return result
		}
		exchange(2, unpack)
		exchange(1, unpack)
		for distance := 4; distance < w.lanes; distance *= 2 {
			exchange(distance, quarters)
		}
		for _, row := range rows {
			VMOVUPS(row, Mem{Base: dst})
			ADDQ(dstRow, dst)
		}
		advance(w.lanes*s.bytes, src)
	})
	finish()
}
