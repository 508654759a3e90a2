package compile

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/launch"
)

const stepOp = "compile"

// callStep is Call for a training step. The scope owns the results.
func (c *Compiled) callStep(s *autograd.Scope, fn Function, in Inputs) (results []*autograd.Tensor, label string) {
	k := in.key(fn.State, s.NoGrad, s.Policy, s.Device, s.Autocast)
	// A program has room for the draws of one call.
	c.stepping.Lock()
	locked := true
	defer func() {
		if locked {
			c.stepping.Unlock()
		}
	}()
	var sources []*autograd.Tensor
	p, _ := c.find(k, func(p *program, _ *variant) bool {
		sources = p.step.resolve(s, in.Tensors)
		return sources != nil
	})
	refusal := ""
	if p != nil {
		refusal = p.refusal
		if refusal == "" && p.step.writesTwice(sources) {
			refusal = writtenTwice
		}
	}
	// A replay leaves out and reorders collectives, and a capture has checks of its own,
	// so all processes must do the same.
	inAll := func(holds bool) bool {
		return values.Unanimous(launch.NewContext(&s.Settings, stepOp), c.meshes, "a compiled step",
			func() bool { return holds })
	}
	if inAll(p != nil && refusal == "") {
		return p.replayStep(s, sources, &c.stepsTaken), p.label
	}
	if !inAll(p != nil) {
		return c.captureStep(s, fn, in, k), ""
	}
	locked = false
	c.stepping.Unlock()
	return c.fallBack(s, fn, in, cmp.Or(refusal, "another process runs it eagerly")), ""
}

// captureStep takes one step as usual, and keeps its program. If that fails, it undoes the step.
func (c *Compiled) captureStep(s *autograd.Scope, fn Function, in Inputs, k key) []*autograd.Tensor {
	r, done := newStepRecorder(), false
	defer func() {
		if !done {
			r.undo()
			r.releaseAll()
		}
		r.release()
	}()
	aliases := aliasesOf(s, in.Tensors)
	for i, alias := range aliases {
		if slices.Index(aliases, alias) < i {
			s.Own(aliases[i : i+1])
		}
	}
	passOn := passWritesOn(s, in.Tensors, aliases)
	results := r.run(s, fn.Body, in.Tensors, aliases)
	r.finish(results)
	state, label := fn.captured()
	if r.refusal != "" {
		c.publish(report{refusal: r.refusal})
		fn.refuseIfStrict(r.refusal)
	}
	cannotFail := r.refusal == "" && r.endsWithUpdates()
	values.Unanimous(launch.NewContext(&s.Settings, stepOp), r.meshes, "the end of a captured step", func() bool {
		if !cannotFail {
			launch.SyncDevices(&s.Settings)
		}
		return true
	})
	p := &program{key: k.withState(state), label: label, step: r.stepState, report: report{refusal: r.refusal}}
	if r.refusal == "" {
		p.graph, p.meshes = r.graph, r.meshes
		p.planStep(r.backwardFrom)
		for i, t := range results {
			results[i] = s.Wrap(t.Value())
		}
	}
	for _, w := range r.twins {
		w.passGradOn()
	}
	passOn()
	done = true
	c.stepsTaken.Add(1)
	for _, mesh := range r.meshes {
		if !slices.ContainsFunc(c.meshes, mesh.Equal) {
			c.meshes = append(c.meshes, mesh)
		}
	}
	c.keep(s, p)
	if cannotFail {
		r.commit(s)
	}
	return results
}

// replayStep runs a step in two phases. The first may fail, and changes nothing. The second overwrites.
func (p *program) replayStep(
	s *autograd.Scope, sources []*autograd.Tensor, taken *atomic.Int64,
) (results []*autograd.Tensor) {
	st := p.step
	r := p.newRun(s)
	defer r.release()
	r.steps.NoGrad, r.steps.Quiet = true, true
	for i, src := range st.sources {
		if r.made[src.value] == nil {
			r.set(src.value, r.steps.Wrap(sources[i].Value()))
		}
	}
	for _, d := range st.draws {
		d.first = d.generator.Take(d.count)
	}
	committed := false
	defer func() {
		if !committed {
			st.rewind()
		}
	}()
	for _, step := range st.prelude {
		if data := step.make(); data != nil {
			r.set(step.value, r.steps.Wrap(data))
		}
	}
	for _, g := range st.grads {
		if !g.read {
			// As zero_grad does, this frees the old gradient before the new one is made.
			tape.StoreGrad(g.leaf, nil)
		}
	}
	r.applyAll(p.onHost)
	r.applyStretch(p.stretch)
	launch.BeforeUpdate(&s.Settings, stepOp, p.meshes, func() int { return p.makeRoom(r, sources) })
	committed = true
	taken.Add(1)
	p.secondPhase(r, sources)
	for _, v := range p.outputs[:st.results] {
		results = append(results, s.Wrap(r.made[v].Value()))
	}
	return results
}

// makeRoom gives the tensors that will be overwritten buffers of their own,
// and returns the room that is needed besides.
func (p *program) makeRoom(r *run, sources []*autograd.Tensor) int {
	for _, t := range r.made {
		tape.RaiseIfSpoiled(t)
	}
	for v, i := range p.donated {
		if alias := r.made[v]; alias != nil {
			alias.Release()
			delete(r.made, v)
			tape.Unshare(r.steps, sources[i])
			r.set(v, r.steps.Wrap(sources[i].Value()))
		}
	}
	return p.secondPhaseBytes
}

func (p *program) secondPhase(r *run, sources []*autograd.Tensor) {
	st := p.step
	r.steps.Interrupt = nil
	defer st.loseOnFailure(sources)
	// Each tensor is written as soon as its value is ready, which frees the old one.
	waiting := map[*value][]*autograd.Tensor{}
	for i, src := range st.sources {
		if src.written >= 0 {
			waiting[p.outputs[src.written]] = append(waiting[p.outputs[src.written]], sources[i])
		}
	}
	write := func(v *value) {
		for _, t := range waiting[v] {
			t.Replace(ownedValue(r.made[v]))
		}
	}
	for v := range waiting {
		if r.made[v] != nil {
			write(v)
		}
	}
	for _, n := range p.nodes[p.firstPhase:] {
		for _, v := range n.overwritten() {
			if i, ok := p.donated[v]; ok && r.lastUse[v] == n && sameValue(sources[i], r.made[v]) {
				// Only through the tensor itself can its memory be written.
				r.made[v].Release()
				r.set(v, sources[i].Retain())
				r.lent[v] = true
			}
		}
		r.apply(n)
		for _, v := range n.results {
			write(v)
		}
	}
	for _, g := range st.grads {
		if g.written >= 0 {
			tape.StoreGrad(g.leaf, autograd.Default.Wrap(ownedValue(r.made[p.outputs[g.written]])))
		} else if g.replaced {
			tape.StoreGrad(g.leaf, nil)
		}
	}
	launch.StartDevices(&r.steps.Settings)
}

func ownedValue(t *autograd.Tensor) *dist.Value {
	data := t.Value()
	defer data.Release()
	var c dist.Context
	defer c.Stream.Close()
	return data.Owned(&c.Stream)
}
