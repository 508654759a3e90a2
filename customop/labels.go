package customop

import (
	"regexp"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

const ellipsis = "..."

// term is the labels of one input or output.
type term struct {
	leading bool
	letters string
}

func (t term) String() string {
	if t.leading {
		return ellipsis + t.letters
	}
	return t.letters
}

// has takes a letter or the ellipsis.
func (t term) has(label string) bool { return strings.Contains(t.String(), label) }

// labelling is a parsed signature.
type labelling struct {
	in, out []term
	// sharded lists the letters, and perhaps the ellipsis, that may be cut.
	sharded []string
}

var (
	termPattern  = regexp.MustCompile(`^(\.\.\.)?([a-zA-Z]*)$`)
	labelPattern = regexp.MustCompile(`\.\.\.|[^\s,]`)
)

func parseLabelling(signature, split, summed string) *labelling {
	if signature == "" {
		if split+summed != "" {
			fault.Raise(fault.Value, "split and summed need a signature that has their labels")
		}
		return nil
	}
	inputs, outputs, ok := strings.Cut(strings.Join(strings.Fields(signature), ""), "->")
	if !ok {
		fault.Raise(fault.Value, `signature must look like "bh,h->bh", got %q`, signature)
	}
	l := &labelling{in: parseTerms(inputs), out: parseTerms(outputs)}
	for _, label := range labelPattern.FindAllString(split, -1) {
		l.allow("split", label)
		if !allHave(l.out, label) {
			fault.Raise(fault.Value,
				"split has label %q, which an output of %q lacks; list it in summed if the op adds over it",
				label, signature)
		}
	}
	for _, label := range labelPattern.FindAllString(summed, -1) {
		l.allow("summed", label)
		if allHave(l.out, label) {
			fault.Raise(fault.Value, "summed has label %q, which every output of %q keeps; list it in split",
				label, signature)
		}
	}
	return l
}

func parseTerms(text string) (terms []term) {
	for part := range strings.SplitSeq(text, ",") {
		match := termPattern.FindStringSubmatch(part)
		if match == nil {
			fault.Raise(fault.Value, `signature must label each axis with a letter, after an optional "...", got %q`,
				part)
		}
		terms = append(terms, term{match[1] != "", match[2]})
	}
	return terms
}

func allHave(terms []term, label string) bool {
	return !slices.ContainsFunc(terms, func(t term) bool { return !t.has(label) })
}

func (l *labelling) allow(list, label string) {
	if label == "." || !slices.ContainsFunc(l.in, func(t term) bool { return t.has(label) }) {
		fault.Raise(fault.Value, "%s has label %q, which no input of the signature has", list, label)
	}
	l.sharded = append(l.sharded, label)
}

// lengths is what one call's inputs say about the labels.
type lengths struct {
	leading tensor.Shape
	letters map[rune]int
}

func (l *labelling) measure(d *autograd.Def) lengths {
	found := lengths{tensor.Shape{}, map[rune]int{}}
	source := map[rune]int{}
	for i, t := range l.in {
		shape := d.In(i).Shape
		lead := len(shape) - len(t.letters)
		if lead < 0 || (lead > 0 && !t.leading) {
			fault.Raise(fault.Value, "%s must have an axis for each label of %q, got shape %v", d.Label(i), t, shape)
		}
		merged, ok := tensor.BroadcastShapes(found.leading, shape[:lead])
		if !ok {
			fault.Raise(fault.Value, "%s has shape %v, whose leading axes do not broadcast with %v",
				d.Label(i), shape, found.leading)
		}
		found.leading = merged
		for axis, letter := range t.letters {
			if n, seen := found.letters[letter]; seen && n != shape[lead+axis] {
				fault.Raise(fault.Value, "label %q has length %d in %s but %d in %s",
					letter, n, d.Label(source[letter]), shape[lead+axis], d.Label(i))
			}
			found.letters[letter], source[letter] = shape[lead+axis], i
		}
	}
	return found
}

func (found lengths) shapeOf(t term) tensor.Shape {
	shape := tensor.Shape{}
	if t.leading {
		shape = append(shape, found.leading...)
	}
	for _, letter := range t.letters {
		n, known := found.letters[letter]
		if !known {
			fault.Raise(fault.Value, "no input has label %q, so infer must give the output's shape", letter)
		}
		shape = append(shape, n)
	}
	return shape
}

// checkInferred raises an error unless an inferred shape agrees with the output's labels.
func (found lengths) checkInferred(t term, shape tensor.Shape) {
	lead := len(shape) - len(t.letters)
	agrees := lead == 0 && !t.leading || t.leading && lead >= 0 && shape[:lead].Equal(found.leading)
	for axis, letter := range t.letters {
		n, known := found.letters[letter]
		agrees = agrees && (!known || n == shape[lead+axis])
	}
	if !agrees {
		fault.Raise(fault.Value, "infer gave shape %v, which does not fit the output's labels %q", shape, t)
	}
}

// numbered returns the labels of a term's axes for the planner.
func (l *labelling) numbered(t term, shape tensor.Shape, found lengths) []int {
	labels := autograd.BroadcastLabels(shape[:len(shape)-len(t.letters)], found.leading)
	if !slices.Contains(l.sharded, ellipsis) {
		labels = slices.Repeat([]int{dist.Whole}, len(labels))
	}
	for _, letter := range t.letters {
		if slices.Contains(l.sharded, string(letter)) {
			labels = append(labels, int(letter))
		} else {
			labels = append(labels, dist.Whole)
		}
	}
	return labels
}
