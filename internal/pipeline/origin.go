package pipeline

import (
	"cmp"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

// A micro-batch may leave the script, as Python's own conditions let it. That matters only if its loss depends on what
// it did there, so each value carries where it came from, and the loss is judged at the end. No op raises the error,
// since whoever called that might catch it and go on.

// origin is what a micro-batch knows of one of its values.
type origin struct {
	// cues has the calls that gave it. There are several if an op has handed back its operand.
	cues []*cue
	// fault is the first step on the way to it that was not the whole batch's.
	fault *fault.Error
	// rows is set if it follows the rows though the rehearsal could not tell, as noise of the batch's shape does.
	rows *rowAxis
}

func diverged(how string) *fault.Error {
	return fault.New(fault.Value,
		"loss_fn %s for a micro-batch than for the whole batch, so micro-batches would change the answer; %s",
		how, inexactAdvice)
}

func (m *mixer) mixes() *fault.Error {
	return fault.New(fault.Value, "%v mixes the rows of the batch, so micro-batches would change the answer; %s",
		m, inexactAdvice)
}

func (m *microbatch) originOf(t *autograd.Tensor) origin { return m.origins[tape.Identity(t)] }

// isFrom gives a value whose origin has been lost the benefit of the doubt.
func (o origin) isFrom(q *cue) bool { return q == nil || o.cues == nil || slices.Contains(o.cues, q) }

func (m *microbatch) note(t *autograd.Tensor, made origin) {
	if m.origins == nil || made.cues == nil && made.fault == nil {
		return
	}
	known := m.originOf(t)
	for _, q := range made.cues {
		if !slices.Contains(known.cues, q) {
			known.cues = append(slices.Clip(known.cues), q)
		}
	}
	m.origins[tape.Identity(t)] = origin{known.cues, cmp.Or(known.fault, made.fault), cmp.Or(made.rows, known.rows)}
}

// noteUnscripted follows a call that the rehearsal did not make, or made on nothing of the batch or of the weights.
func (m *microbatch) noteUnscripted(at callSite, operands, results []*autograd.Tensor, isWrite bool) {
	var made origin
	isKnown := false
	for _, t := range operands {
		from := m.originOf(t)
		made.fault = cmp.Or(made.fault, from.fault)
		isKnown = isKnown || slices.ContainsFunc(from.cues, func(q *cue) bool { return !q.isWhole }) ||
			tape.IsWeight(t) || m.step.isStaged(t)
	}
	if isKnown && made.fault == nil {
		made.fault = diverged("called " + (&mixer{at.op.Name, at.site}).String() + " more times")
	}
	for _, t := range results {
		if isWrite ||
			!slices.ContainsFunc(operands,
				func(x *autograd.Tensor) bool { return tape.Identity(x) == tape.Identity(t) }) {
			m.note(t, made)
		}
	}
}

// passesOn reports whether a call only shows or copies one tensor. The script does not count these, since another
// library leaves some out where an axis has length 1.
func passesOn(o *autograd.Op, operands []*autograd.Tensor) bool {
	return len(operands) == 1 && (o.View || copies(o) || o == ref.BroadcastTo)
}

// moves reports whether an op only puts a tensor somewhere else.
func moves(o *autograd.Op) bool {
	// autograd keeps the last one's record to itself.
	return o == ref.Reshard || o == ref.ShardTensor || o == ref.UnshardDtensor || o == ref.ToDevice ||
		o.Name == "own_copy"
}

func copies(o *autograd.Op) bool { return o == ref.Clone || o == ref.AsType || moves(o) }

// passOn runs such a call.
func (m *microbatch) passOn(
	s *autograd.Scope, o *autograd.Op, args []bridge.Arg, x, target *autograd.Tensor,
) []*autograd.Tensor {
	from, shape := m.originOf(x), x.Spec().Shape
	results := m.run(s, o, args, target)
	var axes []rowAxis
	if from.rows != nil && from.fault == nil && !copies(o) {
		axes = m.shown(s, o, args, *from.rows, shape, results[0].Spec().Shape)
		if axes == nil {
			from.fault = (&mixer{o.Name, settings.Site(&s.Settings)}).mixes()
		}
	}
	for i, t := range results {
		if axes != nil {
			from.rows = &axes[i]
		}
		m.note(t, from)
	}
	return results
}

// shown returns where a view has some rows, or nil if it mixes them.
func (m *microbatch) shown(
	s *autograd.Scope, o *autograd.Op, args []bridge.Arg, rows rowAxis, from, to tensor.Shape,
) (axes []rowAxis) {
	switch o {
	case ref.BroadcastTo:
		rows.axis += len(to) - len(from)
		return []rowAxis{rows}
	case ref.Reshape, ref.Flatten:
		rows.count = m.rows
		axes = rows.reshaped(from, to)
		if axes != nil {
			axes[0].count = m.step.rows
		}
		return axes
	}
	steps := silenced(s)
	defer steps.Close()
	whole := from.With(rows.axis, from[rows.axis]/m.rows*m.step.rows)
	c := m.step.script.imagined(steps, o, args, []tensor.Shape{whole}, []fact{{role: byRow, rowAxis: rows}})
	return c.rowAxes(steps, c.args)
}

// checkEnd raises an error unless a micro-batch's loss is its part of the whole batch's.
func (sc *script) checkEnd(m *microbatch) {
	switch from := m.originOf(m.loss); {
	case from.fault != nil:
		panic(from.fault)
	case !from.isFrom(sc.last):
		panic(diverged("returned the result of another call"))
	}
}
