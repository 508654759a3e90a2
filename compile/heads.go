package compile

import (
	"fmt"
	"slices"
)

// headShape is the shape of queries, keys or values. If they are transposed, the tokens are the last axis.
type headShape struct {
	batch, heads, tokens, width int
	transposed                  bool
}

func (h headShape) size() int { return h.batch * h.heads * h.tokens * h.width }

// index returns the row-major index of an element.
func (h headShape) index(row, head, token, j int) int {
	first := (row*h.heads + head) * h.tokens * h.width
	if h.transposed {
		return first + j*h.tokens + token
	}
	return first + token*h.width + j
}

// all reports whether something holds for every element.
func (h headShape) all(holds func(row, head, token, j int) bool) bool {
	for matrix := range h.batch * h.heads {
		for token := range h.tokens {
			for j := range h.width {
				if !holds(matrix/h.heads, matrix%h.heads, token, j) {
					return false
				}
			}
		}
	}
	return true
}

// split says how a mixture makes heads from each token's row of its source.
type split struct {
	// columns has those of the source that each head takes, in the order in which a norm sees them.
	columns []int
	factor  float64
	// A rotation has pairs, as in fused.Heads, and the arguments of fused.RotaryTables.
	pairs, first, byRow, byToken, signs []int
}

// splits remembers what mixtures do, since each layer of a model has the same ones.
type splits map[string]*split

// of returns nil unless every token and every head is made in the same way, from its own columns of its own row.
func (known splits) of(x *mixture, h headShape) *split {
	source := x.source.spec.Shape
	if len(source) == 0 || x.result.spec.Shape.Size() != h.size() ||
		source.Size() != h.batch*h.tokens*source[len(source)-1] {
		return nil
	}
	key := string(fmt.Append(x.key(), h))
	if _, isKnown := known[key]; !isKnown {
		known[key] = nil
		if m := x.evaluate(); m != nil && (x.norm == nil || x.norm.attr("normalized_shape").Ints()[0] == h.width) {
			known[key] = m.split(h, source[len(source)-1])
		}
	}
	return known[key]
}

// split guesses from the first tokens, and then checks every element.
func (m *meaning) split(h headShape, stride int) *split {
	s := &split{factor: m.factor, columns: m.headColumns(h, stride)}
	if s.columns == nil {
		return nil
	}
	for _, addends := range m.addends {
		for j := range h.width {
			column, table, sign := addends[h.index(0, 0, 0, j)].parts()
			_, inNextRow, _ := addends[h.index(min(1, h.batch-1), 0, 0, j)].parts()
			_, inNextToken, _ := addends[h.index(0, 0, min(1, h.tokens-1), j)].parts()
			s.pairs = append(s.pairs, slices.Index(s.columns[:h.width], column))
			s.signs = append(s.signs, sign)
			s.first = append(s.first, table)
			s.byRow = append(s.byRow, inNextRow-table)
			s.byToken = append(s.byToken, inNextToken-table)
		}
	}
	for i, addends := range m.addends {
		if slices.Contains(s.pairs, -1) || !h.all(func(row, head, token, j int) bool {
			source, table, sign := addends[h.index(row, head, token, j)].parts()
			at := i*h.width + j
			return source == (row*h.tokens+token)*stride+s.columns[head*h.width+s.pairs[at]] && sign == s.signs[at] &&
				table == s.first[at]+row*s.byRow[at]+token*s.byToken[at] &&
				(m.hasTables || sign == 1 && s.pairs[at] == j)
		}) {
			return nil
		}
	}
	if !m.hasTables {
		s.pairs = nil
	}
	return s
}

// headColumns returns the columns from which the first token's heads are made,
// or nil if they are not as many as their width.
func (m *meaning) headColumns(h headShape, stride int) (columns []int) {
	normed := m.normedColumns(h.width, stride)
	for head := range h.heads {
		var own []int
		for _, addends := range m.addends {
			for j := range h.width {
				column, _, _ := addends[h.index(0, head, 0, j)].parts()
				own = append(own, column)
			}
		}
		if slices.Max(own) >= stride {
			return nil
		}
		if m.normed != nil {
			own = normed[own[0]]
		} else if m.hasTables {
			own = slices.Compact(slices.Sorted(slices.Values(own)))
		}
		columns = append(columns, own...)
		if len(own) != h.width {
			return nil
		}
	}
	return columns
}

// normedColumns lists for each column those that are normalised with it. It is nil unless that is so for every token.
func (m *meaning) normedColumns(width, stride int) map[int][]int {
	together := map[int][]int{}
	for row := range slices.Chunk(m.normed, width) {
		first, _, _ := row[0].parts()
		start, isNew := first-first%stride, together[first%stride] == nil
		if isNew {
			together[first%stride] = make([]int, width)
		}
		columns := together[first%stride]
		for j, t := range row {
			source, _, sign := t.parts()
			column := source - start
			if isNew && (j == 0 || together[column] == nil) {
				columns[j], together[column] = column, columns
			} else if isNew || columns[j] != column {
				return nil
			}
			if sign != 1 || column < 0 || column >= stride {
				return nil
			}
		}
	}
	return together
}

// isPlain reports whether the mixture only rearranges.
func (s *split) isPlain(x *mixture) bool { return s.factor == 1 && s.pairs == nil && x.norm == nil }

// repeats returns how many times in a row each head comes, if that is the same for all.
func (s *split) repeats(width int) int {
	heads := slices.Collect(slices.Chunk(s.columns, width))
	for times := len(heads); times > 1; times-- {
		isRepeated := len(heads)%times == 0
		for i := 0; isRepeated && i < len(heads); i++ {
			isRepeated = slices.Equal(heads[i], heads[i-i%times])
		}
		if isRepeated {
			return times
		}
	}
	return 1
}

// columnsFor returns the columns of a number of heads, leaving out repeats or adding them.
func (s *split) columnsFor(heads, width int) (columns []int) {
	for head := range heads {
		columns = append(columns, s.columns[head*(len(s.columns)/width)/heads*width:][:width]...)
	}
	return columns
}

// joinsHeads reports whether the mixture puts each token's heads side by side, in order.
func (known splits) joinsHeads(x *mixture, h headShape) bool {
	shape := x.result.spec.Shape
	if x.source.spec.Shape.Size() != h.size() || shape.Size() != h.size() || shape[len(shape)-1] != h.heads*h.width {
		return false
	}
	key := string(fmt.Append(x.key(), h, "joins"))
	if _, isKnown := known[key]; !isKnown {
		m := x.evaluate()
		known[key] = nil
		if m != nil && h.all(func(row, head, token, j int) bool {
			source, _, _ := m.addends[0][((row*h.tokens+token)*h.heads+head)*h.width+j].parts()
			return source == h.index(row, head, token, j)
		}) {
			known[key] = &split{}
		}
	}
	return known[key] != nil
}
