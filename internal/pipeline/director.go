package pipeline

import (
	"maps"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/random"
)

// These are what autograd asks of a thread's director.

func (st *step) isRehearsing() bool { return st.current.index == Rehearsal }

func (st *step) Apply(
	s *autograd.Scope, o *autograd.Op, args []bridge.Arg, target *autograd.Tensor,
) []*autograd.Tensor {
	m := st.current
	st.followWeights(s, args)
	m.raiseIfCancelled()
	switch {
	case st.isRehearsing():
		return st.script.learn(s, o, args, target)
	case st.script == nil:
		return m.run(s, o, args, target)
	default:
		return m.follow(s, o, args, target)
	}
}

func (st *step) followWeights(s *autograd.Scope, args []bridge.Arg) {
	if st.stageOf == nil {
		return
	}
	m := st.current
	for _, t := range tensorsIn(args) {
		m.enter(s, st.stageOf[tape.Identity(t)])
	}
	// The step has had its turn meanwhile.
	tape.Busy(true)
}

// outlives reports whether a tensor was there before the step.
func (st *step) outlives(t *autograd.Tensor) bool { return tape.WasMadeBefore(t, st.epoch) }

func (st *step) WillWrite(s *autograd.Scope, o *autograd.Op, args []bridge.Arg, target *autograd.Tensor) bool {
	if st.isRehearsing() {
		return st.script.willWrite(s, o, args, target)
	}
	if !st.outlives(target) && st.isStaged(target) && (target.IsLeaf() != target.RequiresGrad()) {
		// Otherwise the result would go back to the stage that made the tensor.
		steps := untracked(s)
		defer steps.Close()
		if moved := st.current.fetch(steps, target); moved != target {
			target.Replace(moved.Value())
		}
	}
	return true
}

func (st *step) placed(s *autograd.Scope, inputs []*autograd.Tensor) []*autograd.Tensor {
	args := []bridge.Arg{bridge.Pack(inputs)}
	st.followWeights(s, args)
	if st.isRehearsing() {
		return tensorsIn(st.script.standIns(s, args))
	}
	return tensorsIn(st.current.onStageIfAny(args, func(t *autograd.Tensor) *autograd.Tensor {
		return st.current.fetch(s, t)
	}))
}

func (st *step) Convert(
	s *autograd.Scope, inputs []*autograd.Tensor, convert func([]*autograd.Tensor) []*autograd.Tensor,
) []*autograd.Tensor {
	steps := untracked(s)
	defer steps.Close()
	converted := convert(st.placed(steps, inputs))
	if st.isRehearsing() {
		isAbsent := slices.ContainsFunc(inputs, st.script.isAbsent)
		for i, t := range converted {
			known := st.script.factOf(inputs[i])
			known.isAbsent = isAbsent
			st.script.facts[tape.Identity(t)] = known
		}
		return converted
	}
	for i, t := range converted {
		st.current.note(t, st.current.originOf(inputs[i]))
	}
	return converted
}

func (st *step) Opaque(
	s *autograd.Scope, name string, inputs []*autograd.Tensor, work func([]*autograd.Tensor) []*autograd.Tensor,
) []*autograd.Tensor {
	steps := untracked(s)
	defer steps.Close()
	if st.isRehearsing() {
		return st.script.learnOpaque(s, name, inputs, func() []*autograd.Tensor {
			return work(st.placed(steps, inputs))
		})
	}
	results := work(st.placed(steps, inputs))
	st.current.noteBirths(s, results)
	for _, t := range results {
		for _, input := range inputs {
			st.current.note(t, origin{fault: st.current.originOf(input).fault})
		}
	}
	return results
}

func (st *step) Read(s *autograd.Scope, op string, t *autograd.Tensor) *autograd.Tensor {
	if st.isRehearsing() {
		return st.script.read(s, t)
	}
	return t
}

func (st *step) Drew(generator *random.Generator, draw random.Draw) (first, rows int) {
	if m := st.current; st.script != nil && m != nil && st.script.drew(m, generator, draw) {
		return m.first, m.rows
	}
	return 0, 0
}

func (st *step) Mark() (again func(fn func())) {
	m := st.current
	mark := m.progress
	mark.calls = maps.Clone(mark.calls)
	return func(fn func()) {
		if tape.Director() != any(st) || m.births == nil {
			// The graph has outlived its step, and any stage will do.
			fn()
			return
		}
		now, current, wasRepeating := m.progress, st.current, m.isRepeating
		defer func() { m.progress, st.current, m.isRepeating = now, current, wasRepeating }()
		m.progress, st.current, m.isRepeating = mark, m, true
		m.calls = maps.Clone(mark.calls)
		defer tape.Busy(false)()
		fn()
	}
}
