package ops

import (
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	register(&record{
		Name: "einsum", Go: "Einsum", Python: inMain, Handwritten: "subscripts, *operands",
		Doc:    `Returns the sum of products that subscripts such as "bij,bjk->bik" describe, as NumPy does. Any label can be sharded.`,
		Params: params{param("subscripts", bridge.KindString), param("operands", bridge.KindTensorList)},
		Define: defineEinsum,
		Samples: samples{
			{"ij,kj->ki", []any{reals(5, 2), reals(3, 2)}}, {"ii->i", []any{reals(5, 5)}},
			{"...i,...i", []any{reals(2, 1, 2), reals(5, 2)}}, {"i,ij,j", []any{reals(2), reals(2, 5), reals(5)}},
		},
	})
}

// equation has a label for each axis. A letter is its own label. The axes
// of an ellipsis, which line up at their ends, have the labels below tensor.MaxDims.
type equation struct {
	in      [][]int
	out     []int
	lengths map[int]int
}

var subscriptPattern = regexp.MustCompile(`^([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)$`)

// parseSubscript returns the labels of one term, given how many axes an ellipsis stands for beside that many letters.
func parseSubscript(term string, elided func(letters int) int) (labels []int) {
	match := subscriptPattern.FindStringSubmatch(term)
	if match == nil {
		fault.Raise(fault.Value,
			`subscripts must label each axis with a letter, with at most one "..." in a term, got %.40q`, term)
	}
	for _, letter := range match[1] + match[3] {
		labels = append(labels, int(letter))
	}
	if match[2] == "" {
		return labels
	}
	return slices.Insert(labels, len(match[1]),
		sequence(tensor.MaxDims)[tensor.MaxDims-max(elided(len(labels)), 0):]...)
}

func labelName(label int) string {
	if label < tensor.MaxDims {
		return "..."
	}
	return string(rune(label))
}

func parseEquation(d *def) equation {
	unspaced := strings.Join(strings.Fields(d.Attr("subscripts").Object.(string)), "")
	inputs, output, explicit := strings.Cut(unspaced, "->")
	terms, e := strings.Split(inputs, ","), equation{lengths: map[int]int{}}
	if len(terms) != d.Operands() {
		fault.Raise(fault.Value, "subscripts must have a term for each of the %d operands, got %v",
			d.Operands(), d.Attr("subscripts"))
	}
	for i, term := range terms {
		shape := d.In(i).Shape
		labels := parseSubscript(term, func(letters int) int { return len(shape) - letters })
		if len(labels) != len(shape) {
			fault.Raise(fault.Value, "%s must have an axis for each label of %.40q, got shape %v",
				d.Label(i), term, shape)
		}
		for axis, label := range labels {
			known, seen := e.lengths[label]
			if n := shape[axis]; seen && n != known && n != 1 && known != 1 || n != shape[slices.Index(labels, label)] {
				fault.Raise(fault.Value, "label %q has length %d in %s, but %d before that",
					labelName(label), n, d.Label(i), known)
			} else if !seen || known == 1 {
				e.lengths[label] = n
			}
		}
		e.in = append(e.in, labels)
	}
	all := slices.Sorted(slices.Values(slices.Concat(e.in...)))
	elided := among(sequence(tensor.MaxDims), all)
	if !explicit {
		e.out = elided
		for i, label := range all {
			if label >= tensor.MaxDims && slices.Index(all, label) == i && !slices.Contains(all[i+1:], label) {
				e.out = append(e.out, label)
			}
		}
		return e
	}
	e.out = parseSubscript(output, func(int) int { return len(elided) })
	for i, label := range e.out {
		if !slices.Contains(all, label) || slices.Contains(e.out[:i], label) {
			fault.Raise(fault.Value,
				"subscripts must give the result only labels of the operands, each once, got %.40q", output)
		}
	}
	if len(except(elided, e.out)) > 0 {
		fault.Raise(fault.Value, `subscripts must give the result a "..." too, got %.40q`, output)
	}
	return e
}

// labelled is a tensor with a label for each axis.
type labelled struct {
	*handle
	labels []int
}

// sumOver adds up the listed axes.
func (t labelled) sumOver(c *call, axes ...int) labelled {
	if len(axes) == 0 {
		return t
	}
	total := op.Sum(c, t.handle, op.WithAxes(axes), op.WithDType(t.Spec().DType))
	return labelled{total, lengthsOf(t.labels, except(sequence(len(t.labels)), axes))}
}

// keeping sums over the labels that are not needed.
func (t labelled) keeping(c *call, needed []int) labelled {
	return t.sumOver(c, positions(t.labels, except(t.labels, needed))...)
}

// arranged returns the tensor with its axes in the order of labels, and length 1 for those that it lacks.
func (t labelled) arranged(c *call, labels []int) *handle {
	shape := make(tensor.Shape, len(labels))
	for i, axis := range positions(t.labels, labels) {
		shape[i] = 1
		if axis >= 0 {
			shape[i] = t.Spec().Shape[axis]
		}
	}
	return op.Reshape(c, op.PermuteDims(c, t.handle, positions(t.labels, among(labels, t.labels))), shape)
}

// simplified takes the diagonal for each repeated label, and drops the axes that only broadcast.
func (e equation) simplified(c *call, t labelled) labelled {
	for axis := len(t.labels) - 1; axis >= 0; axis-- {
		if first := slices.Index(t.labels, t.labels[axis]); first < axis {
			t = labelled{op.Band(c, t.handle, first, axis, 0, 0), t.labels}.sumOver(c, axis)
		} else if t.Spec().Shape[axis] != e.lengths[t.labels[axis]] {
			t = t.sumOver(c, axis)
		}
	}
	return t
}

// neededBeside returns the labels of the result and of all terms but the listed ones.
func (e equation) neededBeside(terms []labelled, without ...int) []int {
	needed := slices.Clone(e.out)
	for _, i := range except(sequence(len(terms)), without) {
		needed = append(needed, terms[i].labels...)
	}
	return needed
}

// smallestPair returns the two terms whose product grows the least.
func (e equation) smallestPair(terms []labelled) (first, second int) {
	size := func(labels []int) float64 {
		product := 1.0
		for _, label := range labels {
			product *= float64(e.lengths[label])
		}
		return product
	}
	first, second = 0, 1
	least := math.Inf(1)
	for j, b := range terms {
		for i, a := range terms[:j] {
			kept := among(slices.Concat(a.labels, except(b.labels, a.labels)), e.neededBeside(terms, i, j))
			if growth := size(kept) - size(a.labels) - size(b.labels); growth < least {
				first, second, least = i, j, growth
			}
		}
	}
	return first, second
}

func multiplyTerms(c *call, a, b labelled, needed []int) labelled {
	all := slices.Concat(a.labels, except(b.labels, a.labels))
	kept := among(all, needed)
	// A batch of matrix products is slow where nothing is summed, or where every matrix is a vector.
	if len(kept) == len(all) || len(kept) > 0 && len(among(a.labels, b.labels)) == len(all) {
		return labelled{c.Mul(a.arranged(c, all), b.arranged(c, all)), all}.keeping(c, needed)
	}
	return labelled{op.Contract(c, a.handle, b.handle, a.labels, b.labels, kept), kept}
}

// The search for an order of products grows with the fourth power of the number of operands.
const mostEinsumOperands = 64

func defineEinsum(d *def) {
	if d.Operands() > mostEinsumOperands {
		fault.Raise(fault.Value, "operands must have at most %d tensors, got %d", mostEinsumOperands, d.Operands())
	}
	e, dtype := parseEquation(d), productDType(d)
	d.Expand(func(c *call) *handle {
		terms := make([]labelled, len(e.in))
		for i, labels := range e.in {
			terms[i] = e.simplified(c, labelled{widened(c, asDType(c, c.Tensor(i), dtype)), labels})
		}
		for i, t := range terms {
			terms[i] = t.keeping(c, e.neededBeside(terms, i))
		}
		for len(terms) > 1 {
			i, j := e.smallestPair(terms)
			terms[i] = multiplyTerms(c, terms[i], terms[j], e.neededBeside(terms, i, j))
			terms = slices.Delete(terms, j, j+1)
		}
		return asDType(c, terms[0].arranged(c, e.out), dtype)
	})
}
