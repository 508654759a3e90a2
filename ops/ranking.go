package ops

import (
	"math"

	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

// Sorting and searching work on keys: integers in the order of the values that they
// stand for. Both zeros have one key, and every NaN has the last.
const (
	zeroKey = 1 << 63
	nanKey  = math.MaxUint64
)

var keyLoops = map[tensor.DType]kernel.Loop{
	tensor.Uint64: kernel.Unary(func(out, a []uint64) { copy(out, a) }),
	tensor.Int64:  kernel.Each(func(x uint64) uint64 { return x ^ zeroKey }),
	tensor.Float64: kernel.Each(func(x float64) uint64 {
		switch size := math.Float64bits(math.Abs(x)); {
		case math.IsNaN(x):
			return nanKey
		case x < 0:
			return zeroKey - size
		default:
			return zeroKey + size
		}
	}),
}

// widest returns the first of int64, uint64 and float64 that holds every value of a dtype.
func widest(dtype tensor.DType) tensor.DType {
	switch {
	case dtype.IsFloat():
		return tensor.Float64
	case dtype == tensor.Uint64:
		return dtype
	default:
		return tensor.Int64
	}
}

// keysOf returns the keys of t in row-major order. They compare with others that were made for the same dtype.
func keysOf(l *local, t tensor.Dense, dtype tensor.DType) []uint64 {
	keys := l.New(tensor.Uint64, t.Shape())
	l.Map(&tensor.Elementwise{Loop: keyLoops[widest(dtype)], In: [3]tensor.DType{widest(dtype)}, Out: tensor.Uint64},
		keys, t)
	return tensor.Data[uint64](keys)
}

// entry is an element's key and its place in its row.
type entry struct {
	key   uint64
	index int64
}

// ranker finds the first k entries of rows. It serves one goroutine.
type ranker struct {
	stream         *tensor.Stream
	k              int
	entries, spare []entry
}

func newRanker(s *tensor.Stream, k, rowLength int) *ranker {
	// Even an empty row gets room, so that the pointer below is to a whole entry.
	room := max(min(2*k+8, rowLength), 1)
	both := kernel.Slice[entry](s.New(tensor.Uint64, tensor.Shape{2 * room, 2}).Pointer(), 2*room)
	return &ranker{s, k, both[:room:room], both[room:]}
}

// first returns the first k entries of a row in order, and of equal ones the earliest.
// They are good until the next call.
func (r *ranker) first(keys []uint64, descending bool) []entry {
	if r.k == 0 {
		return nil
	}
	var flip uint64
	if descending {
		flip = math.MaxUint64
	}
	kept, limit, pruned := r.entries[:0], uint64(0), false
	for i, key := range interruptibly(r.stream, keys) {
		key ^= flip
		if pruned && key >= limit {
			continue
		}
		if len(kept) == cap(kept) {
			r.sort(kept)
			kept, limit, pruned = kept[:r.k], kept[r.k-1].key, true
		}
		kept = append(kept, entry{key, int64(i)})
	}
	r.sort(kept)
	return kept[:r.k]
}

// sort is stable. Long rows are sorted by one byte after another, apart from the bytes in which all keys agree.
func (r *ranker) sort(entries []entry) {
	const shortRow = 96
	if len(entries) <= shortRow {
		for i, e := range entries {
			for ; i > 0 && entries[i-1].key > e.key; i-- {
				entries[i] = entries[i-1]
			}
			entries[i] = e
		}
		return
	}
	var differing uint64
	for _, e := range interruptibly(r.stream, entries) {
		differing |= e.key ^ entries[0].key
	}
	from, to := entries, r.spare[:len(entries)]
	for shift := 0; shift < 64; shift += 8 {
		if byte(differing>>shift) == 0 {
			continue
		}
		var next [256]int
		for _, e := range interruptibly(r.stream, from) {
			next[byte(e.key>>shift)]++
		}
		total := 0
		for digit, count := range next {
			next[digit], total = total, total+count
		}
		for _, e := range interruptibly(r.stream, from) {
			digit := byte(e.key >> shift)
			to[next[digit]] = e
			next[digit]++
		}
		from, to = to, from
	}
	if &from[0] != &entries[0] {
		for i, e := range interruptibly(r.stream, from) {
			entries[i] = e
		}
	}
}

// rankAlong returns the indices, counted from offset, of the first k elements along an axis of t.
func rankAlong(l *local, t tensor.Dense, axis, k, offset int, descending bool) tensor.Dense {
	if l.Device != tensor.CPU {
		return rankOnDevice(l, t, axis, k, offset, descending)
	}
	last, n := t.NDim()-1, t.Shape()[axis]
	rows := t.SwapAxes(axis, last)
	keys, out := keysOf(l, rows, t.DType()), l.New(tensor.Int64, rows.Shape().With(last, k))
	found := tensor.Data[int64](out)
	l.ForRange(len(found)/max(k, 1), 8*n, func(start, stop int) {
		s := l.Fork()
		defer s.Close()
		r := newRanker(s, k, n)
		for row := start; row < stop; row++ {
			for i, e := range interruptibly(s, r.first(keys[row*n:][:n], descending)) {
				found[row*k+i] = e.index + int64(offset)
			}
		}
	})
	return out.SwapAxes(axis, last)
}
