package kvcache

import (
	"slices"

	"github.com/meshcast/meshcast/internal/fused"
)

// rows says where each row of the batch has its tokens. Padding is not stored, so a row's real
// tokens lie end to end from the first slot on, less those that a window has left behind.
type rows struct {
	// counts has each row's real tokens, of which the buffers have lost the first dropped.
	counts, dropped []int
	// padding lists, in order of index, the tokens that truncating may yet take back.
	padding []pad
}

type pad struct{ index, row int }

func (r *rows) stored(row int) int { return r.counts[row] - r.dropped[row] }

func (r *rows) mostStored() (most int) {
	for row := range r.counts {
		most = max(most, r.stored(row))
	}
	return most
}

func (r *rows) longest() (most int) {
	for _, count := range r.counts {
		most = max(most, count)
	}
	return most
}

// spans returns where each row has its last tokens, up to a window, or with 0, all of them.
func (r *rows) spans(window int) spans {
	kept := spans{make([]int, len(r.counts)), make([]int, len(r.counts))}
	for row := range r.counts {
		kept.count[row] = r.stored(row)
		if window > 0 && r.stored(row) > window {
			kept.first[row], kept.count[row] = r.stored(row)-window, window
		}
	}
	return kept
}

// drop records that the buffers have only the kept tokens.
func (r *rows) drop(kept spans) {
	for row, first := range kept.first {
		r.dropped[row] += first
	}
}

// slots returns where the next tokens go. isReal is nil, or has a flag for each of them in each row.
func (r *rows) slots(tokens int, isReal []bool) *fused.Slots {
	s := &fused.Slots{First: r.mostStored(), Tokens: tokens}
	isRagged := slices.Contains(isReal, false)
	for row := range r.counts {
		isRagged = isRagged || r.stored(row) != s.First
	}
	if !isRagged {
		return s
	}
	s.Each = make([]int, len(r.counts)*tokens)
	for row := range r.counts {
		next := r.stored(row)
		for i := row * tokens; i < (row+1)*tokens; i++ {
			s.Each[i] = fused.Padding
			if isReal == nil || isReal[i] {
				s.Each[i], next = next, next+1
			}
		}
	}
	return s
}

// add counts the tokens that follow a length.
func (r *rows) add(length, tokens int, isReal []bool) {
	for row := range r.counts {
		r.counts[row] += tokens
	}
	for token := 0; isReal != nil && token < tokens; token++ {
		for row := range r.counts {
			if !isReal[row*tokens+token] {
				r.counts[row]--
				r.padding = append(r.padding, pad{length + token, row})
			}
		}
	}
}

func (r *rows) paddingFrom(index int) int {
	first, _ := slices.BinarySearchFunc(r.padding, index, func(p pad, index int) int { return p.index - index })
	return first
}

func (r *rows) truncate(from, to int) {
	for row := range r.counts {
		r.counts[row] -= from - to
	}
	first := r.paddingFrom(to)
	for _, p := range r.padding[first:] {
		r.counts[p.row]++
	}
	r.padding = r.padding[:first]
}

func (r *rows) forgetPaddingBefore(index int) { r.padding = r.padding[r.paddingFrom(index):] }
