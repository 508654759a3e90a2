package autograd

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/launch"
	"github.com/meshcast/meshcast/tensor"
)

// dryRun puts each tensor that its thread uses on the meta device, and gives it back all that it had at the end.
type dryRun struct {
	*dry.Log
	epoch Epoch
	// found has the stand-in that each tensor from before the run was given.
	found map[*Tensor]*dist.Value
	// depth counts the ops in progress. The log had so many buffers when the innermost began.
	depth, buffers int
	watcher        Watcher
}

// Watcher hears of each op that is called in a dry run, but not of their steps or of backward.
// The results are not yet written to the target of an op in place.
type Watcher = func(op *Op, args []bridge.Arg, results []*Tensor, target *Tensor)

func currentRun() *dryRun {
	if log := dry.Current(); log != nil {
		return log.Owner.(*dryRun)
	}
	return nil
}

// DryRun calls work, which changes no tensor and draws nothing, and returns what it would have done.
func (machinery) DryRun(s *Scope, work func(s *Scope, log *dry.Log)) *dry.Log {
	s.Block()
	r := &dryRun{Log: dry.Start(), epoch: NewEpoch(), found: map[*Tensor]*dist.Value{}}
	r.Owner = r
	defer r.Stop()
	inner := s.Nest()
	inner.Traces, inner.Recorder, inner.Device, inner.Policy = nil, nil, tensor.Meta, bridge.PolicyAuto
	work(inner, r.Log)
	r.markUses()
	return r.Log
}

// RestartDryRun leaves all that has happened in this thread's dry run out of its log.
func (machinery) RestartDryRun() {
	r := requireRun()
	r.markUses()
	r.Restart()
}

// Watch has a watcher, or none, hear of the rest of this thread's dry run.
func (machinery) Watch(watcher Watcher) { requireRun().watcher = watcher }

// EnterModule begins a module's call in this thread's dry run, and LeaveModule ends it.
func (machinery) EnterModule(name string) { requireRun().Enter(name, nodeCount.Load()) }

func (machinery) LeaveModule() { requireRun().Leave(nodeCount.Load()) }

func requireRun() *dryRun {
	r := currentRun()
	if r == nil {
		fault.Raise(fault.Value, "no estimate is in progress on this thread")
	}
	return r
}

// KeepAsState has a dry run count an optimizer's new state as if an earlier step had made it.
func (machinery) KeepAsState(t *Tensor) {
	if r := currentRun(); r != nil && t.peek().value.Device() == tensor.Meta {
		r.standIn(t, true)
		values.MarkUse(r.Log, t.peek().value, dry.State)
	}
}

// NoteState tells a dry run, if there is one, that a tensor is an optimizer's state.
func (machinery) NoteState(t *Tensor) {
	if log := dry.Current(); log != nil && t.Device() == tensor.Meta {
		values.MarkUse(log, t.peek().value, dry.State)
	}
}

func (r *dryRun) touch(t *Tensor) {
	if _, isKnown := r.found[t]; isKnown {
		return
	}
	st := t.peek()
	// A count stays where the host can read it.
	isCount := !st.value.Spec.IsDist() && st.value.Spec.NDim() == 0 && !st.value.Spec.DType.IsFloat()
	if !t.Predates(r.epoch) {
		if st.value.Device() != tensor.Meta && !isCount && t.IsLeaf() && r.depth == 0 {
			r.standIn(t, false)
			constant(t)
		}
		return
	}
	if !t.IsLeaf() {
		fault.Raise(fault.Autograd,
			"an estimate cannot use a tensor that an earlier call recorded for backward; detach it")
	}
	r.OnStop(t.saved())
	if !isCount {
		r.standIn(t, true)
	}
	r.found[t] = t.peek().value
	r.markUse(t)
}

func (r *dryRun) standIn(t *Tensor, isLasting bool) {
	old := t.peek().value
	twin := values.Absent(old.Spec, old)
	if buffer := values.Access(r.Log, twin).Buffer; buffer != nil {
		buffer.Lasting = isLasting
	}
	t.change(func() { t.point(&twin) })
	twin.Release()
}

// point swaps t's value with another, and needs t locked.
func (t *Tensor) point(with **dist.Value) {
	t.value, *with = *with, t.value
	if n := t.node; n != nil && n.leaf == t {
		n.lock.Lock()
		n.outputs[0], n.device = t.pinned.seen(t.value.Spec), t.value.Device()
		n.lock.Unlock()
	}
}

// saved returns what puts a leaf back as it is now.
func (t *Tensor) saved() (restore func()) {
	t.lock.Lock()
	defer t.lock.Unlock()
	st, grad, more := t.retain(), t.grad, *t.more()
	t.Retain()
	if grad != nil {
		grad.Retain()
	}
	return func() {
		defer t.Release()
		t.lock.Lock()
		t.edge, st.edge, t.pinned, t.grad, grad = st.edge, t.edge, st.pinned, grad, t.grad
		t.extras.optimized, t.extras.reducer, t.extras.revision = more.optimized, more.reducer, more.revision
		t.extras.provenance = more.provenance
		t.point(&st.value)
		t.lock.Unlock()
		st.release()
		grad.Release()
	}
}

func (r *dryRun) markUse(t *Tensor) {
	st := t.peek()
	switch {
	case t.parameter || st.pinned != unpinned:
		values.MarkUse(r.Log, st.value, dry.Parameter)
	case t.extras != nil && t.extras.optimized.Parameter != nil:
		values.MarkUse(r.Log, st.value, dry.State)
	}
}

func (r *dryRun) markUses() {
	for t := range r.found {
		r.markUse(t)
	}
}

// markGradient notes that a tensor, which may be nil, is a leaf's gradient.
func markGradient(g *Tensor) {
	if log := dry.Current(); log != nil && g != nil {
		values.MarkUse(log, g.peek().value, dry.Gradient)
	}
}

// markGradient does so if the edge leads to a parameter.
func (e edge) markGradient(g *Tensor) {
	if e.node.leaf != nil && e.node.leaf.parameter {
		markGradient(g)
	}
}

func (r *dryRun) apply(s *Scope, op *Op, args []bridge.Arg, w writes) []*Tensor {
	settings.MapArgs(args, func(a bridge.Arg) bridge.Arg {
		if t, ok := a.Object.(*Tensor); ok && t != nil {
			r.touch(t)
		} else if _, ok := a.Object.(interface{ KeepsState() }); ok {
			fault.Raise(fault.Value, "%s: an estimate cannot use a KVCache, which it would change", op.Name)
		}
		return a
	})
	if op == toDevice && args[0].Object.(*Tensor).Device() == tensor.Meta {
		return []*Tensor{s.Alias(args[0].Object.(*Tensor))}
	}
	outer := r.buffers
	r.depth, r.buffers = r.depth+1, len(r.Buffers)
	defer func() { r.depth, r.buffers = r.depth-1, outer }()
	results := s.applyNow(nil, op, args, w)
	if r.depth == 1 && r.watcher != nil && !r.IsInBackward() {
		r.depth++
		defer func() { r.depth-- }()
		r.watcher(op, args, results, w.target)
	}
	return results
}

// ran logs the frame's work. A move is in the log already, as its collectives.
func (r *dryRun) ran(f *frame, op *Op, p *plan) {
	k := &dry.Kernel{Op: op.Name, Place: r.Here(f.reporter.Op), FLOPs: p.flops, Share: 1, Replaces: len(f.updated)}
	defer r.Add(dry.Event{Kernel: k})
	if p.Plan != nil {
		k.Share, k.Spread = values.ShareOf(slices.Concat(p.In, p.Out))
	}
	for _, v := range f.runner.Out {
		if out := values.Access(r.Log, v); out.Buffer != nil && out.Index >= r.buffers || f.target != nil {
			k.Writes = append(k.Writes, out)
		}
	}
	if p.work.View || p.move != nil || p.Plan != nil && p.work.Exchange != nil && r.exchanged() {
		k.Writes = nil
		return
	}
	for _, out := range k.Writes {
		if out.Buffer != nil && out.Index >= r.buffers {
			out.Computed = true
		}
	}
	if p.work.Kernel == nil && k.Writes == nil {
		return
	}
	for _, v := range f.runner.In {
		if v != nil {
			k.Reads = append(k.Reads, values.Access(r.Log, v))
			if k.Width == 0 {
				k.Width = v.Spec.DType.Size()
			}
		}
	}
	k.Elements, k.Small = int(float64(p.work.Elements)*k.Share), p.work.Elements < launch.LongWork
	k.Deferrable = p.work.Deferrable && p.work.Elements >= tensor.DeferElements && !f.scope.NoFusion
}

// exchanged reports whether the op in progress has just moved data between ranks, which has made its result.
func (r *dryRun) exchanged() bool {
	for _, e := range slices.Backward(r.Events) {
		if e.Kernel != nil || e.Collective != nil {
			return e.Collective != nil
		}
	}
	return false
}

// fingerprinted logs a pass over a value that is no op.
func fingerprinted(v *dist.Value) {
	if log := dry.Current(); log != nil {
		k := &dry.Kernel{
			Op: "checksum", Place: log.Here("recompute"), Reads: []dry.Access{values.Access(log, v)},
			Width: v.Spec.DType.Size(),
		}
		k.Share, k.Spread = values.ShareOf([]*dist.Spec{v.Spec})
		k.Elements = k.Reads[0].Bytes / k.Width
		log.Add(dry.Event{Kernel: k})
	}
}

// readDry gives a read of one number its collectives, and zero. More zeros than that might end up in a file.
func readDry(log *dry.Log, s *Scope, op string, t *Tensor) tensor.Dense {
	inner, spec := s.Inner(op), t.Spec()
	defer inner.Close()
	if spec.Shape.Size() > 1 {
		fault.Raise(fault.Device, "an estimate has no values, so it cannot read a tensor of shape %v (at %v)",
			spec.Shape, settings.Site(&s.Settings))
	}
	inner.NoGrad = true
	if spec.IsDist() && spec.NDim() > 0 {
		inner.MoveLike(t, spec.ReplicatedOn(spec.Mesh))
	}
	log.Reads++
	syncDry()
	return tensor.IntScalar(0).Dense(spec.DType).Broadcast(spec.Shape)
}

func syncDry() {
	if log := dry.Current(); log != nil {
		log.Add(dry.Event{Sync: true})
	}
}
