package ops_test

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	kit "github.com/meshcast/meshcast/internal/testkit"
)

// spelledOut returns a term's labels. The axes of an ellipsis get the labels -elided to -1.
func spelledOut(term string, elided int) (labels []rune, ok bool) {
	before, after, hasEllipsis := strings.Cut(term, "...")
	labels = []rune(before)
	for axis := -elided; hasEllipsis && axis < 0; axis++ {
		labels = append(labels, rune(axis))
	}
	rest := strings.TrimFunc(before+after, func(r rune) bool { return 'a' <= r|32 && r|32 <= 'z' })
	return append(labels, []rune(after)...), rest == ""
}

// loops is an einsum as nested loops, one for each label.
type loops struct {
	shapes  [][]int
	in      [][]rune
	out     []rune
	lengths map[rune]int
	uses    map[rune]int
	valid   bool
}

// loopsOf gives the operands shapes that fit their terms, except where a choice says otherwise.
func loopsOf(subscripts string, choices []byte) loops {
	choose := func() (choice int) {
		if len(choices) > 0 {
			choice, choices = int(choices[0]), choices[1:]
		}
		return choice
	}
	inputs, output, explicit := strings.Cut(strings.Join(strings.Fields(subscripts), ""), "->")
	l := loops{lengths: map[rune]int{}, uses: map[rune]int{}, valid: true}
	for term := range strings.SplitSeq(inputs, ",") {
		labels, ok := spelledOut(term, choose()%3)
		l.valid = l.valid && ok
		l.add(labels, choose)
	}
	elided := 0
	for _, label := range slices.Sorted(maps.Keys(l.uses)) {
		if label < 0 {
			elided++
		}
		if label < 0 || l.uses[label] == 1 {
			l.out = append(l.out, label)
		}
	}
	if explicit {
		var ok bool
		l.out, ok = spelledOut(output, elided)
		l.valid = l.valid && ok && (elided == 0 || slices.Contains(l.out, -1))
	}
	for i, label := range l.out {
		l.valid = l.valid && l.uses[label] > 0 && slices.Index(l.out, label) == i
	}
	return l
}

func (l *loops) add(labels []rune, choose func() int) {
	shape := make([]int, len(labels))
	for axis, label := range labels {
		n := 2 + int(label&1)
		if choice := choose(); choice >= 192 {
			n = choice % 4
		}
		shape[axis] = n
		if l.uses[label]++; l.uses[label] == 1 || l.lengths[label] == 1 {
			l.lengths[label] = n
		}
		broadcasts := n == 1 || n == l.lengths[label]
		l.valid = l.valid && broadcasts && n == shape[slices.Index(labels, label)]
	}
	l.in, l.shapes = append(l.in, labels), append(l.shapes, shape)
}

// run takes each operand's elements to count from 0.
func (l *loops) run() (shape []int, values []float64) {
	shape, size := []int{}, 1
	for _, label := range l.out {
		shape, size = append(shape, l.lengths[label]), size*l.lengths[label]
	}
	values, at := make([]float64, size), map[rune]int{}
	offset := func(labels []rune, shape []int) (flat int) {
		for axis, label := range labels {
			flat = flat*shape[axis] + at[label]%shape[axis]
		}
		return flat
	}
	var nest func(labels []rune)
	nest = func(labels []rune) {
		if len(labels) == 0 {
			product := 1.0
			for i := range l.in {
				product *= float64(offset(l.in[i], l.shapes[i]))
			}
			values[offset(l.out, shape)] += product
			return
		}
		for at[labels[0]] = range l.lengths[labels[0]] {
			nest(labels[1:])
		}
	}
	nest(slices.Collect(maps.Keys(l.lengths)))
	return shape, values
}

// FuzzEinsum requires the loops' answer, or a refusal of just what they refuse.
func FuzzEinsum(f *testing.F) {
	for _, subscripts := range []string{
		"ij,jk->ik", "ii", "ii->i", "iji->j", " b i j , b j k ", "i,ij,j", "aB,Ba", "", ",", "->",
		"...i,...i", "i...j,j...->...i", "...->", "i->...i", "i..j", "......", "i->ii", "i->j",
		"i->->i", "i-j", "é", "\xff", "i1",
	} {
		f.Add(subscripts, []byte{})
		f.Add(subscripts, []byte{2, 193, 0, 0, 1, 193})
		f.Add(subscripts, []byte{1, 192, 0, 0, 192})
	}
	f.Fuzz(func(t *testing.T, subscripts string, choices []byte) {
		// These keep the loops short, and every sum exact.
		const mostOperands, mostAxes, mostLabels = 5, 5, 7
		l := loopsOf(subscripts, choices)
		isLarge := len(l.in) > mostOperands || len(l.lengths) > mostLabels ||
			slices.ContainsFunc(l.in, func(labels []rune) bool { return len(labels) > mostAxes })
		operands := []*mc.Tensor{kit.Count(2, 3)}
		if !isLarge {
			operands = nil
			for _, shape := range l.shapes {
				operands = append(operands, kit.Count(shape...))
			}
		}
		var got *mc.Tensor
		err := mc.Try(func() { got = mc.Einsum(subscripts, operands...) })
		if isLarge || !l.valid {
			require.ErrorIs(t, err, mc.ErrValue)
			return
		}
		require.NoError(t, err)
		shape, values := l.run()
		require.Equal(t, shape, append([]int{}, got.Shape()...))
		require.True(t, slices.Equal(values, kit.Floats(got)), "%v != %v", kit.Floats(got), values)
	})
}
