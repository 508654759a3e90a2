package pipeline

import (
	"cmp"
	"maps"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/schedule"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// In a rehearsal, whatever depends on a weight is absent: it runs on meta, unseen by traces, captures and estimates.
// All else is really computed, so counts of targets and the like are known before any micro-batch runs.

// script is what a rehearsal has found.
type script struct {
	*step
	// facts has no holds on its values.
	facts map[*dist.Value]fact
	// cues has, for each place in the user's code, what to do at each call there, or nil for nothing.
	cues map[callSite][]*cue
	// held owns the tensors of the cues.
	held *autograd.Scope
	// isByRow says of each draw whether a micro-batch takes only its own rows.
	isByRow map[random.Draw]bool
	starts  map[*random.Generator]random.Draw
	// drawn lists the draws of the op in progress.
	drawn            []random.Draw
	isProbing, isDry bool
	// hasReadBlind says that an absent number has been read as 0.
	hasReadBlind bool
	// last made the loss.
	last *cue
	// write is the first to a tensor that outlives the step.
	write     *mixer
	lossIsSum bool
}

const inexactAdvice = "pass exact=False to weight each micro-batch's loss by its rows"

func (st *step) rehearse(batch []*autograd.Tensor) {
	sc := &script{
		step: st, facts: map[*dist.Value]fact{}, cues: map[callSite][]*cue{},
		held: untracked(st.scope), isDry: dry.Current() != nil,
		isByRow: map[random.Draw]bool{}, starts: map[*random.Generator]random.Draw{},
	}
	st.script = sc
	m := st.newMicrobatch(Rehearsal, 0, st.rows)
	for _, t := range batch {
		m.pieces = append(m.pieces, t)
		if t.Spec().NDim() > 0 {
			sc.facts[identityInUse(t)] = fact{role: byRow, rowAxis: rowAxis{groups: 1, count: st.rows}}
		}
	}
	st.task = Task{Kind: schedule.Forward.String(), Microbatch: Rehearsal}
	m.advance()
	loss := sc.factOf(m.loss)
	switch {
	case loss.role == mixed:
		panic(loss.mixer.mixes())
	case sc.write != nil:
		fault.Raise(fault.Value,
			"%v writes to a tensor that outlives the step, and would do so for each micro-batch; %s",
			sc.write, inexactAdvice)
	case loss.role == byRow:
		fault.Raise(fault.Value, "the loss is that of one row of the batch; %s", inexactAdvice)
	}
	sc.lossIsSum, sc.last, sc.facts = loss.role == summed, loss.cue, nil
	m.release()
	st.microbatches = nil
}

func (sc *script) release() {
	if sc != nil {
		sc.held.Close()
	}
}

// firstDraws returns where each generator stood before the rehearsal. Each micro-batch makes the same draws again.
func (sc *script) firstDraws() map[*random.Generator]random.Draw {
	if sc == nil {
		return nil
	}
	return maps.Clone(sc.starts)
}

// drew notes a draw of the rehearsal, or reports whether one of a micro-batch is by row.
func (sc *script) drew(m *microbatch, generator *random.Generator, draw random.Draw) bool {
	if sc.isProbing || sc.isDry {
		return false
	}
	if m.index != Rehearsal {
		isByRow, isKnown := sc.isByRow[draw]
		m.hasDrawnAnew = m.hasDrawnAnew || !isKnown
		return isByRow
	}
	if _, isKnown := sc.starts[generator]; !isKnown {
		sc.starts[generator] = draw
	}
	sc.isByRow[draw] = false
	sc.drawn = append(sc.drawn, draw)
	return false
}

func (sc *script) factOf(t *autograd.Tensor) fact {
	v := tape.Identity(t)
	known, isKnown := sc.facts[v]
	isWeight := tape.IsWeight(t) || sc.isStaged(t)
	if !isKnown && v.Device() == tensor.Meta && !sc.isOnMeta() && !t.Predates(sc.epoch) && !tape.IsParameter(t) {
		return fact{role: mixed, isAbsent: true, mixer: &mixer{op: "a function of gradients or of local shards"}}
	}
	known.isAbsent = known.isAbsent || isWeight
	return known
}

// isOnMeta reports whether the step has no values even outside its rehearsal.
func (sc *script) isOnMeta() bool {
	return sc.isDry || sc.device == tensor.Meta || sc.user.Device == tensor.Meta
}

func (sc *script) isAbsent(t *autograd.Tensor) bool { return sc.factOf(t).isAbsent }

// standIn returns a meta tensor for t, where an op on the present stage would find it.
func (sc *script) standIn(s *autograd.Scope, t *autograd.Tensor, isStaged bool) *autograd.Tensor {
	spec := t.SeenSpec()
	if stage := sc.current.stage; isStaged && sc.covers(spec.Mesh) && !spec.Mesh.Equal(sc.meshOf(stage)) {
		spec = sc.onStage(spec, stage)
	}
	return tape.WithValue(s, t, values.Absent(spec, nil))
}

// standIns returns the arguments of a call as they are, or if any is absent, all on meta.
func (sc *script) standIns(s *autograd.Scope, args []bridge.Arg) []bridge.Arg {
	if !slices.ContainsFunc(tensorsIn(args), sc.isAbsent) {
		return args
	}
	return sc.onMeta(s, args)
}

func (sc *script) onMeta(s *autograd.Scope, args []bridge.Arg) (standIns []bridge.Arg) {
	unseen(func() {
		isStaged := slices.ContainsFunc(tensorsIn(args), sc.isStaged)
		standIns = sc.current.onStageIfAny(args, func(t *autograd.Tensor) *autograd.Tensor { return t })
		standIns = mapTensors(standIns, func(_ int, t *autograd.Tensor) *autograd.Tensor {
			return sc.standIn(s, t, isStaged)
		})
	})
	return standIns
}

func unseen(work func()) { dry.Unlogged(func() { tap.Unheard(work) }) }

// silenced returns a scope for ops that are no part of the step. It owns their results.
func silenced(s *autograd.Scope) *autograd.Scope {
	quiet := s.Nest()
	quiet.Owning, quiet.Traces, quiet.Recorder, quiet.Policy = true, nil, nil, bridge.PolicyAuto
	if dry.Current() != nil {
		quiet.Creation = noDraws
	}
	return quiet
}

var noDraws = &bridge.Creation{Draw: func(*random.Generator) random.Draw { return random.Draw{} }}

func aliases(s *autograd.Scope, tensors []*autograd.Tensor) []*autograd.Tensor {
	all := make([]*autograd.Tensor, len(tensors))
	for i, t := range tensors {
		all[i] = s.Alias(t)
	}
	return all
}

// learn runs a call of the rehearsal, and notes what its results are and what a micro-batch must do there.
func (sc *script) learn(
	s *autograd.Scope, o *autograd.Op, args []bridge.Arg, target *autograd.Tensor,
) []*autograd.Tensor {
	c := &call{
		script: sc, op: o, args: args, operands: tensorsIn(args), site: settings.Site(&s.Settings),
		isForeign: sc.Backward != nil && s.NoGrad,
	}
	for _, t := range c.operands {
		c.facts = append(c.facts, sc.factOf(t))
		c.isAbsent = c.isAbsent || c.facts[len(c.facts)-1].isAbsent
	}
	if c.writesState() {
		c.isAbsent, sc.write = true, cmp.Or(sc.write, c.mixer())
	}
	sc.drawn = nil
	results := c.run(s, target)
	c.results = results
	facts, change := c.classify(s)
	var q *cue
	if passesOn(o, c.operands) {
		q = c.facts[0].cue
	} else if at := (callSite{o, c.site}); len(results) > 0 {
		q = c.cue(facts[0].role, change)
		sc.cues[at] = append(sc.cues[at], q)
	}
	for i, t := range results {
		facts[i].isAbsent, facts[i].cue = c.isAbsent, q
		if _, isKnown := sc.facts[tape.Identity(t)]; !isKnown {
			sc.facts[tape.Identity(t)] = facts[i]
		}
	}
	return results
}

func (c *call) run(s *autograd.Scope, target *autograd.Tensor) (results []*autograd.Tensor) {
	if c.isAbsent {
		quiet := silenced(s)
		defer quiet.Close()
		if mask := c.mask(); mask != nil && !c.script.isAbsent(mask) {
			return []*autograd.Tensor{c.selected(s, mask)}
		}
		standIns := c.onMeta(quiet, c.args)
		if c.fillsByMask() {
			return aliases(s, tensorsIn(standIns)[:1])
		}
		unseen(func() { results = aliases(s, c.applyBlind(quiet, standIns)) })
		return results
	}
	// Code that follows the device of an absent tensor means the real one.
	switch {
	case c.isOnMeta():
	case c.op == ref.ToDevice && c.argument("device").Object == any("meta"):
		return aliases(s, c.operands)
	case s.Device == tensor.Meta:
		onDevice := s.Nest()
		onDevice.Owning, onDevice.Device = true, c.device
		defer onDevice.Close()
		return aliases(s, tape.Undirected(onDevice, c.op, c.args, nil))
	}
	return tape.Undirected(s, c.op, c.args, target)
}

// applyBlind explains the error of an op that needs values.
func (c *call) applyBlind(s *autograd.Scope, args []bridge.Arg) (results []*autograd.Tensor) {
	if c.op == ref.ToDevice {
		return tensorsIn(args)
	}
	defer func() {
		if recovered := recover(); recovered != nil {
			if failure := fault.From(recovered); failure.Kind == fault.Device {
				fault.Raise(fault.Value,
					"%v needs values that depend on the weights, so it is not known whether it mixes the rows of the batch; %s",
					c.mixer(), inexactAdvice)
			}
			panic(recovered)
		}
	}()
	return tape.Undirected(s, c.op, args, nil)
}

// selected returns what a real mask picks from an absent tensor.
func (c *call) selected(s *autograd.Scope, mask *autograd.Tensor) (result *autograd.Tensor) {
	steps := untracked(s)
	defer steps.Close()
	x, cut := c.operands[0].Spec(), mask.Spec().Shape
	if len(cut) > x.NDim() || !x.Shape[:len(cut)].Equal(cut) {
		fault.Raise(fault.Index, "a mask of shape %v cannot index a tensor of shape %v", cut, x.Shape)
	}
	count := steps.Item(opName, op.Sum(steps, op.AsType(steps, mask, tensor.Int64))).Int()
	spec := dist.DenseSpec(x.DType, slices.Concat(tensor.Shape{count}, x.Shape[len(cut):]))
	unseen(func() { result = tape.WithValue(s, c.operands[0], values.Absent(spec, nil)) })
	return result
}

func (sc *script) learnOpaque(
	s *autograd.Scope, name string, inputs []*autograd.Tensor, work func() []*autograd.Tensor,
) (results []*autograd.Tensor) {
	var made fact
	made.isAbsent = slices.ContainsFunc(inputs, sc.isAbsent)
	if made.isAbsent {
		unseen(func() { results = work() })
	} else {
		results = work()
	}
	if made.isAbsent &&
		slices.ContainsFunc(inputs, func(t *autograd.Tensor) bool { return sc.factOf(t).role != fixed }) {
		made.role, made.mixer = mixed, &mixer{name, settings.Site(&s.Settings)}
	}
	for _, t := range results {
		sc.facts[tape.Identity(t)] = made
	}
	return results
}

// willWrite leaves out a write that would outlive the rehearsal, and makes the target of an absent result absent.
func (sc *script) willWrite(s *autograd.Scope, o *autograd.Op, args []bridge.Arg, target *autograd.Tensor) bool {
	if sc.outlives(target) {
		sc.write = cmp.Or(sc.write, &mixer{o.Name, settings.Site(&s.Settings)})
		return false
	}
	known := sc.factOf(target)
	if slices.ContainsFunc(tensorsIn(args), sc.isAbsent) {
		if !known.isAbsent && known.role == fixed {
			known.constant = sc.held.Alias(target)
		}
		unseen(func() {
			steps := silenced(s)
			defer steps.Close()
			target.Replace(sc.standIn(steps, target, true).Value())
		})
		known.isAbsent = true
		sc.facts[tape.Identity(target)] = known
	}
	return true
}

// read gives zero for an absent number.
func (sc *script) read(s *autograd.Scope, t *autograd.Tensor) *autograd.Tensor {
	spec := t.Spec()
	if !sc.isAbsent(t) || t.Device() != tensor.Meta {
		return t
	}
	if spec.Shape.Size() > 1 {
		fault.Raise(fault.Value,
			"loss_fn reads a tensor of shape %v that depends on the weights (at %v), so it is not known whether it mixes "+
				"the rows of the batch; %s", spec.Shape, settings.Site(&s.Settings), inexactAdvice)
	}
	sc.hasReadBlind = true
	return s.Constant(tensor.IntScalar(0).Dense(spec.DType).Broadcast(spec.Shape))
}
