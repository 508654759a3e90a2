package dist

import (
	"iter"
	"slices"

	"github.com/meshcast/meshcast/tensor"
)

// A band is what a cut of one axis leaves of the row-major indices: those from low to high in every period.
type band struct {
	period, low, high int
	// kept counts the indices in a period that this band and all inside it leave.
	kept int
}

// bands is a block of a value as a set of row-major indices. The outermost band is first.
type bands []band

// bandsOf describes a block that is not empty. It reuses buffer.
func bandsOf(buffer bands, block extent, global tensor.Shape) bands {
	all, stride, kept := buffer[:0], 1, 1
	for axis, n := range slices.Backward(global) {
		start, length := block.corner[axis], block.shape[axis]
		kept *= length
		if length < n {
			all = append(all, band{n * stride, start * stride, (start + length) * stride, kept})
		}
		stride *= n
	}
	slices.Reverse(all)
	return all
}

// below counts the block's indices under a global one, which is where that one lies in a contiguous shard.
func (b bands) below(index int) (count int) {
	for _, each := range b {
		count += index / each.period * each.kept
		index = min(max(index%each.period, each.low), each.high) - each.low
	}
	return count + index
}

func (b bands) period() int {
	if len(b) == 0 {
		return 1
	}
	return b[0].period
}

// A stripe is elements that are evenly spaced in both of two contiguous shards.
type stripe struct {
	from, to               int
	shape                  tensor.Shape
	fromStrides, toStrides []int
}

func (s *stripe) push(n, fromStride, toStride int) {
	s.shape = append(s.shape, n)
	s.fromStrides = append(s.fromStrides, fromStride)
	s.toStrides = append(s.toStrides, toStride)
}

func (s *stripe) pop() {
	n := len(s.shape) - 1
	s.shape, s.fromStrides, s.toStrides = s.shape[:n], s.fromStrides[:n], s.toStrides[:n]
}

func (s *stripe) in(source tensor.Dense) tensor.Dense {
	return tensors.Strided(source, s.from, slices.Clone(s.shape), slices.Clone(s.fromStrides))
}

func (s *stripe) within(result tensor.Dense) tensor.Dense {
	return tensors.Strided(result, s.to, slices.Clone(s.shape), slices.Clone(s.toStrides))
}

// weave is what a flat piece takes from one block to another. Its size does not depend on theirs.
type weave struct {
	source, result bands
	// The piece has count elements, and starts at these global indices.
	from, to, count int
}

// stripes finds the elements anew each time. A stripe is good only until the next.
func (w *weave) stripes() iter.Seq[*stripe] {
	return func(yield func(*stripe) bool) {
		(&weaver{weave: w, yield: yield}).over(w.source, w.result, 0, w.count)
	}
}

type weaver struct {
	*weave
	at    stripe
	yield func(*stripe) bool
}

// over yields what bands a and b leave of a stretch of the piece, and reports whether to go on.
func (w *weaver) over(a, b bands, start, stop int) bool {
	if len(a)+len(b) == 0 {
		w.at.from, w.at.to = w.source.below(w.from+start), w.result.below(w.to+start)
		w.at.push(stop-start, 1, 1)
		defer w.at.pop()
		return w.yield(&w.at)
	}
	if multiple := a.period() / gcd(a.period(), b.period()); multiple <= (stop-start)/2/b.period() {
		period := multiple * b.period()
		times := (stop - start) / period
		w.at.push(times, a.below(period), b.below(period))
		if !w.split(a, b, start, start+period) {
			return false
		}
		w.at.pop()
		start += times * period
	}
	return w.split(a, b, start, stop)
}

// split is over, for each interval that the band with the longest period leaves.
func (w *weaver) split(a, b bands, start, stop int) bool {
	var outer band
	var shift int
	if a.period() >= b.period() {
		outer, shift, a = a[0], w.from, a[1:]
	} else {
		outer, shift, b = b[0], w.to, b[1:]
	}
	for at := start - (start+shift)%outer.period; at < stop; at += outer.period {
		first, last := max(at+outer.low, start), min(at+outer.high, stop)
		if first < last && !w.over(a, b, first, last) {
			return false
		}
	}
	return true
}

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
