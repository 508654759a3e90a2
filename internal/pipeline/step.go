package pipeline

import (
	"fmt"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/internal/launch"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/schedule"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/internal/thread"
	"github.com/meshcast/meshcast/tensor"
)

const (
	stepName = "Pipeline.step"
	// mostEstimated is how many micro-batches an estimate runs in full.
	mostEstimated = 8
)

// Caller is the language or the library whose function a step runs.
type Caller struct {
	// Start has a new thread call Work.
	Start func()
	// Backward, if set, does the Task for another library, which has kept the graph.
	Backward func()
}

// Task is what a step is doing.
type Task struct {
	Kind              string
	Stage, Microbatch int
	// Splits says that the schedule has the weights' gradients apart,
	// and Factor is the gradient of the micro-batch's loss.
	Splits bool
	Factor float64
}

// Task serves a Caller.
func (p *Pipeline) Task() Task { return p.directed().step.task }

// Rehearsal is the index of the run on the whole batch.
const Rehearsal = -1

// backwardPass is meshcast's own backward.
type backwardPass interface {
	Seed(output *autograd.Tensor)
	Run(from, to uint64, postpone bool) (rest func(run bool))
	Send(start func(s *autograd.Scope, g *autograd.Tensor, to *dist.Spec) (finish func() *autograd.Tensor))
	Finish(agree func())
	Close()
}

// step is one call of Step, and its thread's director.
type step struct {
	*Pipeline
	Caller
	// user has the caller's settings, and scope owns what lasts for the step.
	user, scope *autograd.Scope
	owner       int
	epoch       autograd.Epoch
	rows        int
	device      tensor.Device
	site        bridge.Site
	// script is nil unless there has been a rehearsal.
	script       *script
	microbatches []*microbatch
	// like has the micro-batch that runs for each of the batch's, which is itself except in an estimate.
	like    []int
	current *microbatch
	task    Task
	// weights has what was made before the step and has been moved to a stage, once for all micro-batches.
	weights arrivals
	// stageOf has, if stages follow the weights, the stage of each.
	stageOf  map[*dist.Value]int
	backward backwardPass
	loss     *autograd.Tensor
	dtype    tensor.DType
}

// Step runs a function on each micro-batch, forward and unless gradients are off, backward. It adds to the gradients,
// and returns the whole batch's loss. If it fails, it fails in every process, and no gradient has changed.
func (p *Pipeline) Step(s *autograd.Scope, batch []*autograd.Tensor, caller Caller) *autograd.Tensor {
	defer fault.Name(stepName)
	s.Block()
	if tape.Director() != nil || !p.running.TryLock() {
		fault.Raise(fault.Value, "a step is running already")
	}
	defer p.running.Unlock()
	st := &step{
		Pipeline: p, Caller: caller, user: s, scope: s.Inner(opName), epoch: autograd.NewEpoch(), weights: arrivals{},
	}
	if s.Recorder != nil {
		s.Recorder.Bypassed(stepName)
	}
	st.site = settings.Site(&s.Settings)
	if s.NoGrad {
		st.Backward = nil
	}
	st.scope.Recorder, st.scope.Autocast = nil, 0
	defer st.scope.Close()
	defer tape.Direct(st)()
	defer tape.Busy(true)()
	st.owner, p.step = thread.Owner(), st
	beginRound()
	defer st.end()
	st.prepare(batch)
	st.runActions()
	return s.Alias(st.finish())
}

// round has each replay of a compiled step start a round of mail too.
type round struct{}

func (round) Run()     { job.NextRound() }
func (round) Release() {}

func beginRound() {
	if dry.Current() == nil {
		job.NextRound()
		tap.Tell(func(l tap.Listener) { l.Repeat(round{}) })
	}
}

// end frees all that the step holds, and if it has failed, tells the other processes.
func (st *step) end() {
	recovered := recover()
	if recovered != nil && dry.Current() == nil {
		failure := fault.From(recovered)
		kind, message := failure.Kind, failure.Message
		if kind == fault.Callback {
			kind, message = fault.Distributed, "a function that backward called raised an error"
		}
		job.FailRound(kind, fmt.Sprintf("process %d failed in %s: %s", job.Here.Index, stepName, message))
	}
	st.user.Block()
	for _, m := range st.microbatches {
		m.cancel()
		m.release()
	}
	if st.backward != nil {
		st.backward.Close()
	}
	st.script.release()
	st.weights.release(allStages)
	st.step = nil
	if recovered != nil {
		panic(recovered)
	}
}

// identityInUse allows for a dry run, which gives a tensor another value when it is first used.
func identityInUse(t *autograd.Tensor) *dist.Value {
	t.Device()
	return tape.Identity(t)
}

func rowsOf(batch []*autograd.Tensor) (rows int) {
	rows = -1
	for _, t := range batch {
		switch shape := t.Spec().Shape; {
		case len(shape) == 0:
		case rows >= 0 && shape[0] != rows:
			fault.Raise(fault.Value,
				"the batch is cut on axis 0, but its tensors have %d and %d rows; have loss_fn close over what is not to be cut", rows, shape[0])
		default:
			rows = shape[0]
		}
	}
	if rows < 1 {
		fault.Raise(fault.Value, "the batch must have a tensor with one or more rows")
	}
	return rows
}

// prepare rehearses, and cuts the batch into pieces whose rows differ by one at most.
func (st *step) prepare(batch []*autograd.Tensor) {
	st.rows, st.device = rowsOf(batch), batch[0].Device()
	if st.FollowsWeights {
		st.stageOf = map[*dist.Value]int{}
		for _, owner := range st.owners {
			st.stageOf[identityInUse(owner.parameter)] = owner.stage
		}
	}
	count := min(st.Microbatches, st.rows)
	if st.Exact && count > 1 {
		st.rehearse(batch)
	}
	for index, first := 0, 0; index < count; index++ {
		rows := (st.rows + count - 1 - index) / count
		// An estimate of many micro-batches runs only two of each size. The first of all has no gradients to add to.
		n := len(st.microbatches)
		if dry.Current() != nil && count > mostEstimated && n >= 2 && st.microbatches[n-2].rows == rows {
			st.cut(st.scope, batch, first, rows)
		} else {
			m := st.newMicrobatch(n, first, rows)
			m.pieces = st.cut(m.scope, batch, first, rows)
		}
		st.like = append(st.like, len(st.microbatches)-1)
		first += rows
	}
}

// cut returns some rows of each tensor, in its layout.
func (st *step) cut(s *autograd.Scope, batch []*autograd.Tensor, first, rows int) (pieces []*autograd.Tensor) {
	for _, t := range batch {
		if spec := t.Spec(); spec.NDim() > 0 && rows < st.rows {
			t = s.MoveLike(op.Narrow(s, t, 0, first, rows), spec.On(spec.Mesh, spec.Placements.Reduced()))
		}
		pieces = append(pieces, t)
	}
	return pieces
}

func (st *step) scheduleFor(microbatches int) schedule.Schedule {
	plan := schedule.New(st.Schedule, st.Stages(), max(len(st.positions), 1), microbatches)
	if st.user.NoGrad {
		return plan.ForwardsOnly()
	}
	return plan
}

func (st *step) runActions() {
	defer values.Confine(values.Confine(true))
	plan := st.scheduleFor(len(st.microbatches))
	if log := dry.Current(); log != nil {
		whole := &dry.Pipeline{Schedule: st.scheduleFor(len(st.like)), Like: st.like, Stages: make([]int, len(plan))}
		for position, mesh := range st.positions {
			whole.Stages[position] = 1 + mesh.Ranks()[0]
		}
		defer log.Run(whole)()
	}
	if !st.user.NoGrad && st.Backward == nil {
		st.backward = tape.BackwardInParts(st.scope)
	}
	for _, t := range st.ties {
		if st.isStage(t.parameter.Spec().Mesh) {
			st.weights.expect(st, st.scope, t.parameter, t.stage)
		}
	}
	splits, interruptible := plan.Splits(), tensor.Stream{Interrupt: st.user.Interrupt}
	for _, a := range plan.Order() {
		interruptible.CheckInterrupt()
		end := st.announce(a)
		st.current = st.microbatches[a.Microbatch]
		st.task = Task{a.Kind.String(), a.Stage, a.Microbatch, splits, st.current.factor}
		st.current.stage = a.Stage
		if a.Kind == schedule.Forward {
			st.forward(st.current)
		} else {
			st.differentiate(st.current, a.Action, splits)
		}
		end()
	}
}

// announce tells the traces and any dry run of an action, until end is called.
func (st *step) announce(a schedule.Timed) (end func()) {
	if log := dry.Current(); log != nil {
		return log.Act(a.Action)
	}
	if st.user.Traces == nil {
		return func() {}
	}
	return st.user.TimeAction(friend.Key{}, bridge.Action{
		Kind: a.Kind.String(), Stage: a.Stage, Microbatch: a.Microbatch, Position: a.Position,
		Tick: int(a.Start), Ticks: int(a.End - a.Start),
	})
}

func (st *step) forward(m *microbatch) {
	stage := m.stage
	m.stretches[stage].from = tape.NodeCount()
	m.advance()
	if m.isOver {
		st.takeLoss(m)
	}
	m.stretches[stage].to = tape.NodeCount()
	if m.isOver && st.user.NoGrad {
		m.release()
	}
}

// takeLoss adds a micro-batch's part to the loss.
func (st *step) takeLoss(m *microbatch) {
	m.factor = m.share()
	if st.script != nil {
		st.script.checkEnd(m)
		if st.script.lossIsSum {
			m.factor = 1
		}
	}
	steps := st.scope.Inner(opName)
	defer steps.Close()
	spec := m.loss.Spec()
	part := op.AsType(steps, op.Reshape(steps, m.loss, []int{}), spec.DType.Compute())
	st.dtype = spec.DType
	if m.factor != 1 {
		part = op.Multiply(steps, part, m.factor)
	}
	if st.backward != nil {
		if !part.RequiresGrad() {
			fault.Raise(fault.Autograd,
				"the loss does not require a gradient; to find only its value, call step under no_grad")
		}
		m.output = m.scope.Alias(part)
	}
	steps.NoGrad = true
	if st.loss != nil {
		part = op.Add(steps, st.loss, part)
	}
	st.loss = st.scope.Wrap(part.Value())
}

func (st *step) differentiate(m *microbatch, a schedule.Action, splits bool) {
	m.isInBackward = true
	own := &m.stretches[a.Stage]
	switch {
	case st.Backward != nil:
		defer tape.Busy(false)()
		st.Backward()
		if m.failure != nil {
			panic(m.failure)
		}
	case a.Kind == schedule.Weights:
		own.rest(true)
	default:
		if a.Stage == st.Stages()-1 {
			st.backward.Seed(m.output)
		}
		own.rest = st.backward.Run(own.from, own.to, splits)
		st.backward.Send(m.sendBack)
		if !splits {
			own.rest(true)
		}
	}
	if splits && a.Kind != schedule.Weights {
		return
	}
	m.arrivals.release(a.Stage)
	m.unfinished--
	if m.unfinished == 0 {
		m.release()
	}
}

// finish has the processes agree that none has failed, and only then changes the gradients.
func (st *step) finish() (loss *autograd.Tensor) {
	agree := func() {
		steps := st.scope.Inner(opName)
		defer steps.Close()
		steps.NoGrad, loss = true, st.loss
		if st.positions != nil {
			loss = steps.MoveLike(loss, loss.Spec().ReplicatedOn(st.Mesh))
		}
		loss = st.scope.Alias(op.AsType(steps, loss, st.dtype))
		if !tap.IsCapturing() {
			launch.BeforeUpdate(&steps.Settings, stepName, []*dist.Mesh{loss.Spec().Mesh}, func() int { return 0 })
		}
	}
	if st.backward != nil {
		st.backward.Finish(agree)
		return loss
	}
	agree()
	return loss
}
