package pipeline

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/optim"
)

var startReshard, finishReshard = optim.Internal(friend.Key{}).ReshardOps()

// mostRoutes bounds what is remembered of a model whose ops differ from call to call.
const mostRoutes = 1 << 12

// birth is where in a stage's work a value was made.
type birth struct{ stage, number int }

// depart starts to move a tensor's value. A 0-d one travels as a vector, since only that can be on one mesh alone.
func depart(s *autograd.Scope, t *autograd.Tensor, to *dist.Spec) (ticket *autograd.Tensor) {
	steps := untracked(s)
	defer steps.Close()
	// A bare handle keeps the shards of a stored parameter, which ops would gather.
	t = steps.Wrap(t.Value())
	if to.NDim() == 0 {
		t = op.Reshape(steps, t, []int{1})
	}
	return autograd.Default.Alias(steps.Apply(nil, startReshard, bridge.PackAll([]any{t, to.Mesh, to.Placements}))[0])
}

// arrive waits for what a ticket stands for. The caller holds the result.
func arrive(s *autograd.Scope, ticket *autograd.Tensor, isScalar bool) *autograd.Tensor {
	steps := untracked(s)
	defer steps.Close()
	t := steps.Apply(nil, finishReshard, []bridge.Arg{{Object: ticket}})[0]
	if isScalar {
		t = op.Reshape(steps, t, []int{})
	}
	return autograd.Default.Alias(t)
}

func untracked(s *autograd.Scope) *autograd.Scope {
	steps := s.Inner(opName)
	tape.Within(steps, opName)
	steps.NoGrad, steps.Recorder = true, nil
	return steps
}

// arrivals has the values that have set out for stages. It holds those, and not their sources.
type arrivals map[destination]*arrival

type destination struct {
	source *dist.Value
	stage  int
}

type arrival struct{ ticket, tensor *autograd.Tensor }

const allStages = -1

func (all arrivals) expect(st *step, s *autograd.Scope, t *autograd.Tensor, stage int) *arrival {
	key := destination{identityInUse(t), stage}
	if all[key] == nil {
		all[key] = &arrival{ticket: depart(s, t, st.onStage(t.SeenSpec(), stage))}
	}
	return all[key]
}

func (all arrivals) release(stage int) {
	for key, a := range all {
		if stage == allStages || key.stage == stage {
			a.ticket.Release()
			a.tensor.Release()
			delete(all, key)
		}
	}
}

// fetch returns t on the present stage, at its own place in the graph.
// Its gradient then waits on this stage until it is sent.
func (m *microbatch) fetch(s *autograd.Scope, t *autograd.Tensor) *autograd.Tensor {
	st, spec := m.step, t.Spec()
	if !st.covers(spec.Mesh) || spec.Mesh.Equal(st.meshOf(m.stage)) {
		return t
	}
	place := m.arrivals
	if born, isOwn := m.births[tape.Identity(t)]; isOwn {
		if !slices.Contains(st.routes[born], m.stage) && len(st.routes) < mostRoutes {
			st.routes[born] = append(st.routes[born], m.stage)
		}
	} else if st.isStage(spec.Mesh) && (t.IsLeaf() && tape.IsWeight(t) || t.Predates(st.epoch)) {
		place = st.weights
	}
	a := place.expect(st, s, t, m.stage)
	if ticket := a.ticket; ticket != nil {
		defer ticket.Release()
		a.ticket = nil
		a.tensor = arrive(s, ticket, spec.NDim() == 0)
	}
	if a.tensor == nil {
		fault.Raise(fault.Distributed, "a tensor failed to reach its stage")
	}
	m.note(a.tensor, m.originOf(t))
	return tape.WithValue(s, t, a.tensor.Value())
}

// noteBirths sends each result on to the stages that needed it the last time.
func (m *microbatch) noteBirths(s *autograd.Scope, results []*autograd.Tensor) {
	for _, t := range results {
		if m.isInBackward || !m.step.isStage(t.Spec().Mesh) {
			continue
		}
		born := birth{m.stage, m.results}
		m.results++
		// An op may hand back its operand.
		if _, isKnown := m.births[tape.Identity(t)]; isKnown || tape.IsWeight(t) && t.IsLeaf() {
			continue
		}
		m.births[tape.Identity(t)] = born
		for _, stage := range m.step.routes[born] {
			m.arrivals.expect(m.step, s, t, stage)
		}
	}
}

// sendBack starts a gradient on its way to an earlier stage.
func (m *microbatch) sendBack(s *autograd.Scope, g *autograd.Tensor, to *dist.Spec) (finish func() *autograd.Tensor) {
	ticket := m.scope.Own([]*autograd.Tensor{depart(s, g, to)})[0]
	return func() *autograd.Tensor { return arrive(m.scope, ticket, to.NDim() == 0) }
}

func tensorsIn(args []bridge.Arg) (all []*autograd.Tensor) {
	mapTensors(args, func(_ int, t *autograd.Tensor) *autograd.Tensor {
		all = append(all, t)
		return t
	})
	return all
}

// mapTensors returns a copy of some arguments with other tensors. It counts those from 0.
func mapTensors(args []bridge.Arg, change func(i int, t *autograd.Tensor) *autograd.Tensor) []bridge.Arg {
	count := 0
	return settings.MapArgs(args, func(a bridge.Arg) bridge.Arg {
		if t, ok := a.Object.(*autograd.Tensor); ok && t != nil {
			a.Object, count = change(count, t), count+1
		}
		return a
	})
}

// isStaged leaves out the batch, whose mesh equals that of the stages if they all have one position.
func (st *step) isStaged(t *autograd.Tensor) bool {
	mesh := t.Spec().Mesh
	return st.isStage(mesh) && (len(st.positions) > 1 || values.WholeOf(mesh) != nil)
}

// onStageIfAny moves a call to the present stage if any operand is on a stage.
// One on the batch alone runs where that is.
func (m *microbatch) onStageIfAny(args []bridge.Arg, move func(*autograd.Tensor) *autograd.Tensor) []bridge.Arg {
	if !slices.ContainsFunc(tensorsIn(args), m.step.isStaged) {
		return args
	}
	args = mapTensors(args, func(_ int, t *autograd.Tensor) *autograd.Tensor { return move(t) })
	for i, a := range args {
		if mesh, ok := a.Object.(*dist.Mesh); ok && m.step.covers(mesh) {
			args[i].Object = m.step.meshOf(m.stage)
		}
	}
	return args
}

// run applies an op on the present stage.
func (m *microbatch) run(
	s *autograd.Scope, o *autograd.Op, args []bridge.Arg, target *autograd.Tensor,
) []*autograd.Tensor {
	if m.step.positions == nil {
		return tape.Undirected(s, o, args, keptTarget(args, target))
	}
	moves := untracked(s)
	defer moves.Close()
	args = m.onStageIfAny(args, func(t *autograd.Tensor) *autograd.Tensor { return m.fetch(moves, t) })
	results := tape.Undirected(s, o, args, keptTarget(args, target))
	m.noteBirths(s, results)
	return results
}

// keptTarget returns the tensor that an op may write over, unless another has taken its place among the operands.
func keptTarget(args []bridge.Arg, target *autograd.Tensor) *autograd.Tensor {
	if target == nil || args[0].Object != any(target) {
		return nil
	}
	return target
}

// What follows is for another library, which must cut its own graph wherever a tensor changes stages.

func (p *Pipeline) directed() *microbatch {
	st, _ := tape.Director().(*step)
	if st == nil || st.Pipeline != p || st.current == nil {
		fault.Raise(fault.Value, "no step of the pipeline is running on this thread")
	}
	return st.current
}

// Fetch returns t on the present stage.
func (p *Pipeline) Fetch(s *autograd.Scope, t *autograd.Tensor) *autograd.Tensor {
	defer tape.Busy(true)()
	steps := untracked(s)
	defer steps.Close()
	return s.Wrap(p.directed().fetch(steps, t).Value())
}

// Send starts to move a gradient to a stage, and returns a ticket for Receive.
func (p *Pipeline) Send(s *autograd.Scope, g *autograd.Tensor, stage int) *autograd.Tensor {
	defer tape.Busy(true)()
	p.directed()
	if stage < 0 || stage >= p.Stages() || !p.covers(g.Spec().Mesh) {
		fault.Raise(fault.Value, "a gradient can go only from the pipeline's mesh to one of its %d stages", p.Stages())
	}
	ticket := depart(s, g, p.onStage(g.Spec(), stage))
	defer ticket.Release()
	return s.Alias(ticket)
}

// Receive waits for what Send started.
func (p *Pipeline) Receive(s *autograd.Scope, ticket *autograd.Tensor, isScalar bool) *autograd.Tensor {
	defer tape.Busy(true)()
	p.directed()
	if !values.IsTicket(tape.Identity(ticket)) {
		fault.Raise(fault.Value, "the tensor is no ticket")
	}
	t := arrive(s, ticket, isScalar)
	defer t.Release()
	return s.Alias(t)
}
