//go:build unix

package kernel

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/meshcast/meshcast/internal/half"
)

// fences lends buffers that touch a page which cannot be read or written. On their other side are marked bytes.
type fences struct {
	t      *testing.T
	rooms  [][]byte
	atEnd  bool
	spares [][]byte
}

var fenceMarks = bytes.Repeat([]byte{0xff}, 256)

func newFences(t *testing.T) *fences {
	f, page := &fences{t: t}, os.Getpagesize()
	for range 5 {
		const room = 128 << 10
		all, err := unix.Mmap(-1, 0, room+2*page, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, unix.Munmap(all)) })
		f.rooms = append(f.rooms, all[page:][:room])
		require.NoError(t, unix.Mprotect(all[page:][:room], unix.PROT_READ|unix.PROT_WRITE))
	}
	return f
}

// fenced returns a copy of data, which lasts until the next call of bothSides's body.
func fenced[T any](f *fences, data []T) []T {
	room, size := f.rooms[len(f.spares)], len(data)*int(unsafe.Sizeof(data[0]))
	start, spare := 0, size
	if f.atEnd {
		start, spare = len(room)-size, len(room)-size-len(fenceMarks)
	}
	f.spares = append(f.spares, room[spare:][:copy(room[spare:], fenceMarks)])
	buffer := Slice[T](unsafe.Add(unsafe.Pointer(&room[0]), start), len(data))
	copy(buffer, data)
	return buffer
}

// bothSides runs body with the closed pages before the buffers, and then after them.
func (f *fences) bothSides(what string, body func()) {
	for _, f.atEnd = range []bool{false, true} {
		f.spares = nil
		body()
		for _, spare := range f.spares {
			if !bytes.Equal(spare, fenceMarks) {
				f.t.Fatalf("%s wrote outside a buffer", what)
			}
		}
	}
}

// A sliceLoop runs a loop on five slices of one length, and returns its totals.
type sliceLoop func(v [][]float32) []float32

func sliceLoops(set Float32Set, updates *UpdateSet[float32], f *fences) map[string]sliceLoop {
	rows, loops := set.Rows, map[string]sliceLoop{}
	writes := func(name string, loop func(v [][]float32)) {
		loops[name] = func(v [][]float32) []float32 { loop(v); return nil }
	}
	totals := func(name string, loop func(v [][]float32) float32) {
		loops[name] = func(v [][]float32) []float32 { return []float32{loop(v)} }
	}
	for _, c := range unaryCases(set) {
		writes(c.name, func(v [][]float32) { c.loop(v[0], v[1]) })
	}
	for name, loop := range map[string]func(out, a, b []float32){
		"add": set.Add, "subtract": set.Subtract, "multiply": set.Multiply, "divide": set.Divide, "maximum": set.Maximum,
		"minimum": set.Minimum, "reluGrad": set.ReLUGrad, "tanhGrad": set.TanhGrad, "geluGrad": set.GELUGrad,
		"geluTanhGrad": set.GELUTanhGrad, "siluGrad": set.SiLUGrad,
	} {
		writes(name, func(v [][]float32) { loop(v[0], v[1], v[2]) })
	}
	// The slices of other types lie where one of float32 would.
	writes("float16", func(v [][]float32) {
		narrow := retyped[uint16](f, v, 4)
		set.ToFloat16(narrow, v[1])
		set.FromFloat16(v[0], narrow)
	})
	writes("bfloat16", func(v [][]float32) {
		narrow := retyped[uint16](f, v, 4)
		set.ToBFloat16(narrow, v[1])
		set.FromBFloat16(v[0], narrow)
	})
	writes("keep", func(v [][]float32) {
		allowed := retyped[uint8](f, v, 4)
		copy(allowed, slices.Repeat([]uint8{0, 1, 128, 0, 255}, len(allowed)))
		rows.Keep(v[1], allowed, 7)
	})
	writes("drop", func(v [][]float32) { rows.drop(v[0], v[1], retyped[uint32](f, v, 4), 1<<30, 2) })
	writes("fill", func(v [][]float32) { set.Fill(v[0], 7) })
	writes("affine", func(v [][]float32) { rows.Affine(v[0], v[1], 0.5, 2, 3) })
	writes("addScaled", func(v [][]float32) { rows.AddScaled(v[0], v[1], v[2], 0.3) })
	writes("weigh", func(v [][]float32) { rows.weigh(v[0], v[1], v[2], 0.3) })
	writes("normalize", func(v [][]float32) { rows.normalize(v[0], v[1], v[2], v[3], 0.3, 0.5) })
	writes("normGrad", func(v [][]float32) { rows.normGrad(v[0], v[1], v[2], v[3], 0.3, 0.5, 2, 3) })
	loops["normTotals"] = func(v [][]float32) []float32 {
		plain, along := rows.normTotals(v[0], v[4], v[1], v[2], v[3], 0.3, 0.1)
		return []float32{plain, along}
	}
	totals("sum", func(v [][]float32) float32 { return set.Sum(v[1]) })
	totals("max", func(v [][]float32) float32 { return set.Max(v[1]) })
	totals("min", func(v [][]float32) float32 { return set.Min(v[1]) })
	totals("dot", func(v [][]float32) float32 { return rows.Dot(v[1], v[2], 0.5, -1) })
	totals("scaledExp", func(v [][]float32) float32 { return rows.Exp(v[0], v[1], 2, 0.5) })
	totals("sumExp", func(v [][]float32) float32 { return rows.SumExp(v[1], 2) })
	totals("sumSquares", func(v [][]float32) float32 { return float32(updates.SumSquares(v[1])) })
	descent := &Descent[float32]{Sign: -1, GradientRate: 0.2, VelocityRate: 0.3, Keep: 0.9, Gain: 0.7}
	writes("descend", func(v [][]float32) { updates.Descend(v[1], v[0], descent) })
	writes("momentum", func(v [][]float32) { updates.Momentum(v[1], v[0], v[2], descent) })
	writes("adam", func(v [][]float32) {
		set.Abs(v[3], v[3])
		updates.Adam(v[1], v[0], v[2], v[3], &Adam[float32]{1, 0, 0.99, 0.1, 0.9, 0.1, 3, 1e-3, 0.2})
	})
	return loops
}

// retyped takes a slice out of v, and returns as many narrower elements, which touch the same page.
func retyped[T any](f *fences, v [][]float32, index int) []T {
	n, first := len(v[index]), unsafe.Pointer(&v[index][0])
	if v[index] = nil; f.atEnd {
		first = unsafe.Add(first, n*(4-int(unsafe.Sizeof(*new(T)))))
	}
	return Slice[T](first, n)
}

func near(want, got, tolerance float32) bool {
	return same(want, got) || !math.IsInf(float64(want), 0) && max(want-got, got-want) <= tolerance
}

func TestLoopsMatchThePortableOnesAndStayInTheirSlices(t *testing.T) {
	f := newFences(t)
	twins, source := sliceLoops(portableSet(), portableUpdates[float32](), f), randoms(1500)
	odd := withNegatives(0, inf, nan, math.SmallestNonzeroFloat32, 200)
	for _, set := range vectorSets() {
		for name, loop := range sliceLoops(set, Float32Updates, f) {
			for n := 1; n < 300; n += 1 + n/50*60 {
				// Each special value comes last in each lane.
				for _, last := range []float32{1.5, odd[n%len(odd)], odd[n/4%len(odd)]} {
					what := fmt.Sprintf("%s: %s of %d, ending in %g", set.Name, name, n, last)
					run := func(loop sliceLoop) []float32 {
						f.spares = nil
						v := make([][]float32, 5)
						for i := range v {
							v[i] = fenced(f, source[i*n:][:n])
						}
						v[1][n-1] = last
						totals := loop(v)
						return append(slices.Concat(v...), totals...)
					}
					want := run(twins[name])
					f.bothSides(what, func() {
						for i, got := range run(loop) {
							if !near(want[i], got, 5e-5+2e-6*max(want[i], -want[i])) {
								t.Fatalf("%s: %g, not %g, at %d", what, got, want[i], i)
							}
						}
					})
				}
			}
		}
	}
}

func TestCopyTouchesOnlyItsColumns(t *testing.T) {
	const rows = 3
	f := newFences(t)
	for columns := 1; columns <= 40; columns++ {
		for stride := 1; stride <= 3; stride++ {
			srcRow := (columns-1)*stride + 1
			src, want := make([]float32, rows*srcRow), make([]float32, rows*(columns+1)-1)
			for i := range src {
				src[i] = float32(i + 1)
			}
			for i := range rows * columns {
				want[i+i/columns] = src[i/columns*srcRow+i%columns*stride]
			}
			for _, set := range availableSets() {
				what := fmt.Sprintf("%s: %d columns, %d apart", set.Name, columns, stride)
				f.bothSides(what, func() {
					got := fenced(f, make([]float32, len(want)))
					set.Matrices.Copy(rows, columns, MatrixOf(got, columns+1, 1), MatrixOf(fenced(f, src), srcRow, stride))
					require.Equal(t, want, got, what)
				})
			}
		}
	}
}

func TestProductsStayInTheirMatrices(t *testing.T) {
	f, r := newFences(t), rand.New(rand.NewPCG(1, 1))
	integers := func(n int) []float32 {
		all := make([]float32, n)
		for i := range all {
			all[i] = float32(r.IntN(9) - 4)
		}
		return all
	}
	sizes := [][3]int{{9, 19, 129}, {13, 27, 131}, {1, 131, 67}, {7, 133, 67}, {12, 128, 16}, {54, 64, 272}, {12, 49, 160}, {18, 123, 96}}
	for m := 1; m <= tileRows+1; m++ {
		for n := 1; n <= 20; n++ {
			sizes = append(sizes, [3]int{m, n, 1 + (m*20+n)%37})
		}
	}
	for _, size := range sizes {
		m, n, k := size[0], size[1], size[2]
		a, b, c, bias := integers(m*k), integers(k*n), integers(m*n), integers(n)
		for _, strides := range [][2]int{{n, 1}, {1, k}} {
			want := slices.Clone(c)
			for i := range want {
				for p := range k {
					want[i] += a[i/n*k+p] * b[p*strides[0]+i%n*strides[1]]
				}
				want[i] += bias[i%n]
			}
			for _, set := range availableSets() {
				for kind := range 3 {
					what := fmt.Sprintf("%s: %v with strides %v, of kind %d", set.Name, size, strides, kind)
					f.bothSides(what, func() {
						got, right := fenced(f, c), fencedOperand(f, set.Matrices, kind, b, strides)
						p := set.Matrices.Linear(m, n, k, Plain(MatrixOf(fenced(f, a), k, 1)), right, MatrixOf(got, n, 1))
						p.Bias = &fenced(f, bias)[0]
						p.Run(true)
						require.True(t, slices.Equal(want, got), what)
					})
				}
			}
		}
	}
}

// fencedOperand stores values as float32, float16 or bfloat16.
func fencedOperand(f *fences, set *MatrixSet[float32], kind int, values []float32, strides [2]int) Operand[float32] {
	if kind == 0 {
		return Plain(MatrixOf(fenced(f, values), strides[0], strides[1]))
	}
	bits := make([]uint16, len(values))
	for i, x := range values {
		bits[i] = [...]uint16{uint16(half.ToFloat16(x)), uint16(half.ToBFloat16(x))}[kind-1]
	}
	return [...]*Widening[float32]{set.Float16, set.BFloat16}[kind-1].Operand(MatrixOf(fenced(f, bits), strides[0], strides[1]))
}

// extremeBlocks returns inputs and blocks, with scales of 1, among which are those whose products are the largest.
func extremeBlocks(r *rand.Rand, c Coding, rows, columns, blocks int) (x []float32, codes []byte) {
	x, codes = normals(r, rows*blocks*BlockWidth), make([]byte, columns*blocks*c.Bytes())
	for block := range slices.Chunk(x, BlockWidth) {
		if kind := r.IntN(6); kind < 3 {
			Fill(block, float32(kind-1))
		}
	}
	for block := range slices.Chunk(codes, c.Bytes()) {
		for i := range block {
			block[i] = byte(r.Uint32())
		}
		if kind := r.IntN(8); kind < 4 {
			Fill(block, []byte{0, 0x7f, 0x80, 0xff}[kind])
		}
		copy(block[c.codeBytes:], []byte{0x80, 0x3f})
	}
	return x, codes
}

func TestBlockProductsMatchThePortableOnesAndStayInTheirBuffers(t *testing.T) {
	eachCoding(t, func(t *testing.T, set *BlockSet) {
		f, r, twin := newFences(t), rand.New(rand.NewPCG(1, 1)), portableBlocks(set.Coding)
		for rows := 1; rows <= 2*blockTileRows; rows++ {
			for columns := 1; columns <= widestPanel+1; columns++ {
				blocks := 1 + r.IntN(3)
				x, codes := extremeBlocks(r, set.Coding, rows, columns, blocks)
				inputs, want := make([]byte, rows*blocks*set.RoundedBytes()), make([]float32, rows*columns)
				twin.Round(inputs, x)
				twin.Multiply(MatrixOf(want, columns, 1), inputs, codes, rows, columns, blocks)
				what := fmt.Sprintf("%d rows, %d columns and %d blocks", rows, columns, blocks)
				f.bothSides(what, func() {
					rounded, got := fenced(f, make([]byte, len(inputs))), fenced(f, slices.Repeat([]float32{nan}, len(want)))
					set.Round(rounded, fenced(f, x))
					for at := 0; at < len(inputs); at += set.RoundedBytes() {
						require.True(t, bytes.Equal(inputs[at:][:set.inputBytes+4], rounded[at:][:set.inputBytes+4]), what)
					}
					set.Multiply(MatrixOf(got, columns, 1), rounded, fenced(f, codes), rows, columns, blocks)
					// This is a few roundings of the largest sum of a block.
					tolerance := BlockWidth * -set.low * 0x1p-21
					require.True(t, slices.EqualFunc(want, got, func(a, b float32) bool { return near(a, b, tolerance) }), what)
				})
			}
		}
	})
}
