package models

import (
	"iter"
	"slices"

	"github.com/meshcast/meshcast/internal/parallel"
)

// Texts lie end to end in rows, so that little is spent on padding, and a few shapes serve all lengths.
const (
	// rowTokens is the length of a row of short texts. Attention over so few costs little beside the products.
	rowTokens = 64
	// batchTokens bounds the memory and the time of one turn.
	batchTokens = 1024
	// lengthStep divides the length of every row.
	lengthStep = 4
)

// batch is rows of one length. Each list has a number for each token, and texts has -1 at padding.
type batch struct {
	rows, length       int
	ids, places, texts []int64
	// starts has where each of its texts begins.
	starts map[int]int
}

// pack fills each row with the longest texts that still fit. It makes a batch only once the last has been used.
func pack(texts [][]int) iter.Seq[*batch] {
	return func(yield func(*batch) bool) { packInto(texts, yield) }
}

func packInto(texts [][]int, yield func(*batch) bool) {
	var byLength [][]int
	left := 0
	for i, ids := range slices.Backward(texts) {
		byLength = append(byLength, make([][]int, max(len(ids)+1-len(byLength), 0))...)
		byLength[len(ids)] = append(byLength[len(ids)], i)
		left += len(ids)
	}
	longestWithin := func(room int) int {
		length := min(room, len(byLength)-1)
		for length > 0 && len(byLength[length]) == 0 {
			length--
		}
		return length
	}
	for left > 0 {
		longest := longestWithin(len(byLength))
		b := &batch{
			length: parallel.CeilDiv(max(longest, min(left, rowTokens)), lengthStep) * lengthStep,
			starts: map[int]int{},
		}
		for ; left > 0 && (b.rows == 0 || (b.rows+1)*b.length <= batchTokens); b.rows++ {
			room := b.length
			for length := longestWithin(room); length > 0; length = longestWithin(room) {
				waiting := byLength[length]
				text := waiting[len(waiting)-1]
				byLength[length] = waiting[:len(waiting)-1]
				room -= length
				left -= length
				b.starts[text] = len(b.ids)
				for place, id := range texts[text] {
					b.add(id, place, text)
				}
			}
			for range room {
				b.add(0, 0, -1)
			}
		}
		if !yield(b) {
			return
		}
	}
}

func (b *batch) add(id, place, text int) {
	b.ids = append(b.ids, int64(id))
	b.places = append(b.places, int64(place))
	b.texts = append(b.texts, int64(text))
}
