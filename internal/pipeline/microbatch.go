package pipeline

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/thread"
)

// microbatch is one run of the user's function. Its thread and the step's take turns.
type microbatch struct {
	step               *step
	index, first, rows int
	// scope owns the pieces and the loss.
	scope        *autograd.Scope
	pieces       []*autograd.Tensor
	loss, output *autograd.Tensor
	// factor is what the loss counts for.
	factor float64

	progress
	stretches []stretch
	// unfinished counts the stages whose backward has not ended.
	unfinished int
	arrivals   arrivals
	// births has, without holds, the results on stages' meshes.
	births map[*dist.Value]birth
	// origins has no holds either, and is nil without a script.
	origins map[*dist.Value]origin
	// modules has, in an estimate, those that the function is in.
	modules []string
	// generators has where each that the rehearsal drew from stands for this run.
	generators map[*random.Generator]random.Draw

	resumed, paused                              chan struct{}
	hasStarted, isOver, isCancelled, isRepeating bool
	isInBackward, hasDrawnAnew                   bool
	failure                                      *fault.Error
}

// progress is how far the function has come.
type progress struct {
	stage int
	// results counts the stage's births.
	results int
	// calls is its place in the script.
	calls map[callSite]int
}

// stretch is a stage's part of the graph.
type stretch struct {
	from, to uint64
	rest     func(run bool)
}

func (st *step) newMicrobatch(index, first, rows int) *microbatch {
	m := &microbatch{
		step: st, index: index, first: first, rows: rows, scope: st.scope.Inner(opName),
		stretches: make([]stretch, st.Stages()), unfinished: st.Stages(),
		arrivals: arrivals{}, births: map[*dist.Value]birth{},
		resumed: make(chan struct{}), paused: make(chan struct{}), generators: st.script.firstDraws(),
	}
	m.calls = map[callSite]int{}
	if st.script != nil && index != Rehearsal {
		m.origins = map[*dist.Value]origin{}
	}
	st.microbatches = append(st.microbatches, m)
	return m
}

func (m *microbatch) share() float64 { return float64(m.rows) / float64(m.step.rows) }

// advance runs the function until its stage ends, and raises any error that it has.
func (m *microbatch) advance() {
	m.step.current, m.results = m, 0
	for g, position := range m.generators {
		defer g.Rewind(g.Peek())
		g.Rewind(position)
	}
	if log := dry.Current(); log != nil {
		pause := log.Resume(m.modules, tape.NodeCount())
		defer func() { m.modules = pause(tape.NodeCount()) }()
	}
	m.takeTurn()
	for g := range m.generators {
		m.generators[g] = g.Peek()
	}
	if m.failure != nil {
		panic(m.failure)
	}
}

func (m *microbatch) takeTurn() {
	defer tape.Busy(false)()
	if !m.hasStarted {
		m.step.Start()
		m.hasStarted = true
	}
	m.step.user.Block()
	m.resumed <- struct{}{}
	<-m.paused
}

// cancel has a function that waits for its next stage raise an error there, and waits for it to end.
func (m *microbatch) cancel() {
	if m.hasStarted && !m.isOver {
		m.step.current, m.isCancelled = m, true
		m.takeTurn()
	}
}

func (m *microbatch) release() {
	for i, each := range m.stretches {
		m.stretches[i].rest = nil
		if each.rest != nil {
			each.rest(false)
		}
	}
	m.arrivals.release(allStages)
	m.scope.Close()
	m.births, m.calls, m.origins = nil, nil, nil
}

// Work is what the thread of a Caller's Start does: it runs the function on its micro-batch,
// and raises any error that that has.
// The scope gives it only the thread's own host.
func (p *Pipeline) Work(s *autograd.Scope, function autograd.Callback) {
	s.Block()
	if p.step == nil || p.step.current == nil {
		fault.Raise(fault.Value, "no step of the pipeline has started a micro-batch")
	}
	st := p.step
	m := st.current
	<-m.resumed
	stop := thread.ActFor(st.owner)
	steps := st.user.Inner(opName)
	steps.Host, steps.Interrupt, steps.Recorder = s.Host, s.Interrupt, nil
	defer func() {
		recovered := recover()
		if recovered != nil {
			failure := *fault.From(recovered)
			m.failure = &failure
			if failure.Kind == fault.Callback {
				// The host's own error stays with this thread.
				m.failure = fault.New(fault.Distributed, "loss_fn raised an error")
			}
		}
		steps.Close()
		stop()
		m.isOver = true
		m.paused <- struct{}{}
		if recovered != nil {
			panic(recovered)
		}
	}()
	m.keepLoss(steps.CallUser(function, m.pieces...))
}

func (m *microbatch) keepLoss(results []*autograd.Tensor) {
	defer fault.Name(stepName)
	m.raiseIfCancelled()
	if len(results) != 1 || results[0] == nil {
		fault.Raise(fault.Type, "loss_fn must return one tensor")
	}
	if spec := results[0].Spec(); spec.Shape.Size() != 1 || !spec.DType.IsFloat() {
		fault.Raise(fault.Value, "loss_fn must return one floating-point number, got %v %v", spec.DType, spec.Shape)
	}
	if m.stage < len(m.step.SplitAt) {
		fault.Raise(fault.Value, "split_at has %q, but loss_fn never called that module", m.step.SplitAt[m.stage])
	}
	m.loss = m.scope.Alias(results[0])
}

func (m *microbatch) raiseIfCancelled() {
	if m.isCancelled {
		fault.Raise(fault.Interrupted, "the step has failed in another micro-batch")
	}
}

// Enter is called before the module that starts a stage.
// In a step, it returns when the schedule gives that stage its turn.
func (p *Pipeline) Enter(s *autograd.Scope, stage int) {
	defer fault.Name(stepName)
	st, _ := tape.Director().(*step)
	if st != nil && st.Pipeline == p && tape.IsDirected() {
		st.current.enter(s, stage)
	}
}

func (m *microbatch) enter(s *autograd.Scope, stage int) {
	p := m.step.Pipeline
	m.raiseIfCancelled()
	switch {
	case stage <= m.stage || m.isInBackward && !m.isRepeating:
	case stage > len(p.SplitAt):
		fault.Raise(fault.Value, "the pipeline has %d stages, got stage %d", p.Stages(), stage)
	case stage > m.stage+1:
		fault.Raise(fault.Value, "split_at has %q after %q, but loss_fn calls it first",
			p.SplitAt[stage-1], p.SplitAt[m.stage])
	case m.index == Rehearsal || m.isRepeating:
		m.stage = stage
	default:
		s.Block()
		m.paused <- struct{}{}
		<-m.resumed
		m.raiseIfCancelled()
	}
}
