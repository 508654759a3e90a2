package dist

import (
	"slices"

	"github.com/meshcast/meshcast/tensor"
)

// Signature is one legal way to run an op along a single mesh dim: with inputs
// placed as In, the kernel's results are placed as Out.
type Signature struct {
	In, Out Placements
}

// Rule lists an op's signatures. All-replicated is always legal and is not listed.
type Rule struct {
	Signatures []Signature
	// Legal, if set, can refuse a combination of signatures across the mesh.
	Legal func(in, out []*Spec) bool
	// Reduction combines the parts of a Partial result. Any but a sum is applied at once.
	Reduction tensor.Reduction
}

// Whole labels an axis that is never cut.
const Whole = -1

// AddLabels adds a signature for each label, as in einsum: axes that carry the
// label are cut together, an input without it is replicated, and an output
// without it is a pending sum. A label that one operand repeats is never cut.
func (r *Rule) AddLabels(in, out [][]int) {
	labels := slices.Concat(slices.Concat(in...), slices.Concat(out...))
	slices.Sort(labels)
	for _, label := range slices.Compact(labels) {
		inputs, uniqueIn := placeLabel(in, label, Replicate())
		outputs, uniqueOut := placeLabel(out, label, Partial())
		if label != Whole && uniqueIn && uniqueOut {
			r.Signatures = append(r.Signatures, Signature{inputs, outputs})
		}
	}
}

func placeLabel(operands [][]int, label int, without Placement) (placements Placements, unique bool) {
	placements = make(Placements, len(operands))
	for i, labels := range operands {
		placements[i] = without
		if axis := slices.Index(labels, label); axis >= 0 {
			if slices.Contains(labels[axis+1:], label) {
				return nil, false
			}
			placements[i] = Shard(axis)
		}
	}
	return placements, true
}

// AddLinear states that the outputs are linear in the listed inputs taken
// together, so that pending sums in all of those may stay pending.
func (r *Rule) AddLinear(inputs, outputs int, linear ...int) {
	s := Signature{make(Placements, inputs), slices.Repeat(Placements{Partial()}, outputs)}
	for _, i := range linear {
		s.In[i] = Partial()
	}
	r.Signatures = append(r.Signatures, s)
}
