package ops

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// XLA's own generator has another stream, so the CPU's Philox is spelled out in integers.

// patch is a block of a global tensor.
type patch struct {
	global, shape tensor.Shape
	corner        []int
}

func patchOfResult(l form.Local, global tensor.Shape) patch {
	return patch{global, l.OutBox(0).Shape(), l.OutBox(0).Corner}
}

// indices returns each element's global row-major index.
func (p patch) indices() *node {
	first, fromFirst := p.relativeIndices()
	return fromFirst.Add(first)
}

func (p patch) relativeIndices() (first int, index *node) {
	index = prim.Full(prim.Int64, p.shape, 0)
	for axis := range p.shape {
		stride := p.global[axis+1:].Size()
		first, index = first+p.corner[axis]*stride, index.Add(prim.Positions(p.shape, axis).Mul(stride))
	}
	return first, index
}

// drawn is a draw's seed and number, which are operands of the program. So is first, if elements are left out.
type drawn struct {
	seed, number, first *node
	// anywhere makes a patch's place an operand too, for a program that serves many.
	anywhere bool
}

func drawnAt(l form.Local, operand int) drawn {
	d := drawn{seed: l.As(operand, tensor.Uint64), number: l.As(operand+1, tensor.Uint64)}
	if both := d.number; len(both.Shape) > 0 {
		d.number = both.Region([]int{0}, []int{1}).Reshape()
		d.first = both.Region([]int{1}, []int{1}).Reshape().As(prim.Int64)
	}
	return d
}

// indices returns the place in the draw of each element of a patch, in which an element stands for count of the draw's.
func (d drawn) indices(p patch, count int) *node {
	var indices *node
	if d.anywhere {
		corner, fromCorner := p.relativeIndices()
		indices = fromCorner.Add(prim.Position(corner))
	} else {
		indices = p.indices()
	}
	if d.first == nil {
		return indices
	}
	return indices.Add(d.first.Div(count))
}

func halves(word *node) (high, low *node) { return word.Shr(32).As(prim.Uint32), word.As(prim.Uint32) }

// block is random.Draw.Block for an array of counters.
func (d drawn) block(counter *node) []*node {
	x1, x0 := halves(counter.As(prim.Uint64))
	x3, x2 := halves(d.number)
	k1, k0 := halves(d.seed)
	for range 10 {
		high0, low0 := halves(x0.As(prim.Uint64).Mul(0xD2511F53))
		high1, low1 := halves(x2.As(prim.Uint64).Mul(0xCD9E8D57))
		x0, x1, x2, x3 = high1.Xor(x1).Xor(k0), low1, high0.Xor(x3).Xor(k1), low0
		k0, k1 = k0.Add(0x9E3779B9), k1.Add(0xBB67AE85)
	}
	return []*node{x0, x1, x2, x3}
}

// words returns a word for each element, where split makes count words of each block.
func (d drawn) words(p patch, count int, split func(block []*node) []*node) *node {
	last := len(p.shape) - 1
	if (last > 0 || last == 0 && d.first == nil) && p.shape[last]%count == 0 &&
		p.global[last]%count == 0 && p.corner[last]%count == 0 {
		// Each block then serves neighbours in one row, and is computed once for them all.
		blocks := patch{
			p.global.With(last, p.global[last]/count), p.shape.With(last, p.shape[last]/count), slices.Clone(p.corner),
		}
		blocks.corner[last] /= count
		return prim.Stack(last+1, split(d.block(d.indices(blocks, count)))...).Reshape(p.shape...)
	}
	index := d.indices(p, 1)
	choices := split(d.block(index.Div(count)))
	word := choices[0]
	for i, choice := range choices[1:] {
		word = prim.Where(index.And(count-1).Eq(i+1), choice, word)
	}
	return word
}

// wideWords is random.Draw.Words.
func (d drawn) wideWords(p patch) *node {
	return d.words(p, 2, func(block []*node) []*node {
		joined := func(high, low *node) *node {
			return prim.Map(prim.ShiftLeft, high.As(prim.Uint64), 32).Or(low.As(prim.Uint64))
		}
		return []*node{joined(block[0], block[1]), joined(block[2], block[3])}
	})
}

// dropout returns what applies one mask, as kernel.RowSet.Drop does.
func (d drawn) dropout(p patch, probability float64) func(x *node) *node {
	limit := int(math.Round(probability*0x1p31) - 1)
	kept := d.words(p, 4, func(block []*node) []*node {
		for i, word := range block {
			block[i] = word.Shr(1).As(prim.Int32).Gt(limit)
		}
		return block
	})
	return func(x *node) *node { return prim.Where(kept, x.Mul(1/(1-probability)), 0) }
}

func uniformForm(dtype tensor.DType, word *node) *node {
	precision := precisionBits[dtype]
	return word.Shr(64 - precision).As(prim.DType(dtype.Compute())).Mul(math.Ldexp(1, -precision))
}

func normalForm(_ tensor.DType, word *node) *node {
	share := func(bits *node, count int) *node { return bits.As(prim.Float64).Add(0.5).Mul(math.Ldexp(1, -count)) }
	radius := logForm(share(word.Shr(24), 40)).Mul(-2).Sqrt()
	return radius.Mul(prim.Map(prim.Cos, share(word.And(1<<24-1), 24).Mul(2*math.Pi)))
}

// belowForm is random.Below: the high half of a product of 128 bits.
func belowForm(word *node, n uint64) *node {
	const mask = 1<<32 - 1
	high, low := word.Shr(32), word.And(mask)
	middle := high.Mul(n & mask).Add(low.Mul(n & mask).Shr(32))
	return high.Mul(n >> 32).Add(middle.Shr(32)).Add(middle.And(mask).Add(low.Mul(n >> 32)).Shr(32))
}
