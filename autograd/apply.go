package autograd

import (
	"cmp"
	"slices"
	"sync"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/launch"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// frame is the working memory of one Apply. Frames are pooled, so a small op
// allocates only its result. The pool empties at each collection, so stale pointers in them do no harm.
type frame struct {
	scope    *Scope
	reporter launch.Reporter
	call     bridge.Call
	// states has each operand's place in the graph and its pin. Their values are in call.
	states []state
	specs  []*dist.Spec
	runner dist.Runner
	// attributeBytes is the part of the call's key that describes its attributes.
	attributeBytes int
	// node is held from when it is made until the results hold it.
	node *node
	// locked keeps the list of one locked target off the heap.
	locked [1]*Tensor
	writes
}

// writes lists the tensors that an op may write over.
type writes struct {
	// target is the tensor that will take the result, in an in-place op.
	target *Tensor
	// asStored has the op work on the target's shards, even if they are cut only to save memory.
	asStored bool
	// updated has a tensor for each result of an update, and those are its first operands.
	updated []*Tensor
}

var frames = sync.Pool{New: func() any { return new(frame) }}

// Apply runs an op and appends its results to dst.
func (s *Scope) Apply(dst []*Tensor, op *Op, args []bridge.Arg) []*Tensor {
	if s.Autocast != 0 && s.within == "" && autocasts[op] != nil {
		return s.applyAutocast(dst, op, args)
	}
	return s.applyAsGiven(dst, op, args)
}

func (s *Scope) applyAsGiven(dst []*Tensor, op *Op, args []bridge.Arg) []*Tensor {
	if s.Recorder != nil {
		return s.applyRecorded(dst, op, args)
	}
	return s.apply(dst, op, args, writes{})
}

func (s *Scope) apply(dst []*Tensor, op *Op, args []bridge.Arg, w writes) []*Tensor {
	if d := idleDirection(); d != nil {
		return append(dst, d.apply(s, op, slices.Clone(args), w)...)
	}
	if log := dry.Current(); log != nil {
		// The copies keep the callers' slices on their stacks.
		return append(dst, log.Owner.(*dryRun).apply(s, op, slices.Clone(args), w)...)
	}
	return s.applyNow(dst, op, args, w)
}

func (s *Scope) applyNow(dst []*Tensor, op *Op, args []bridge.Arg, w writes) []*Tensor {
	if s.sweeper != nil {
		s.sweepIfDue()
	}
	f := frames.Get().(*frame)
	f.scope, f.reporter.Settings, f.reporter.Op = s, &s.Settings, s.nameOf(cmp.Or(op.Called, op.Name))
	defer f.finish()
	if s.watch != nil {
		s.checkContext()
	}
	var seen *traced
	if s.Traces != nil {
		var end func()
		seen, end = f.trace(op)
		defer end()
	}
	// Copying op.Signature() here shows in a small op's profile.
	f.call.Bind(&bridge.Signature{Name: op.Name, Params: op.Params}, args)
	f.states = acquireOperands(f.states, f.call.Operands)
	seen.given(f.call.Operands)
	if w.target != nil || w.updated != nil {
		f.willWrite(w)
	}
	if values.AnyStages() && op != publish {
		joinStages(&s.Settings, f.reporter.Op, f.call.Operands, func(i int) bool {
			return f.states[i].pinned != unpinned
		})
	}
	mesh := convert(&s.Settings, f.reporter.Op, f.call.Operands)
	p := f.plan(op, mesh)
	if p.expand != nil {
		return seen.gave(f.expand(dst, op, p), len(dst))
	}
	seen.runs(f.call.Operands, p)
	if p.work.Elements >= launch.LongWork && !op.View {
		s.Block()
	}
	f.runner.Observer, f.runner.Stream.Interrupt, f.reporter.NoRule = &f.reporter, s.Interrupt, p.noRule
	if !s.NoGrad {
		f.record(p)
	}
	switch {
	case p.move != nil:
		f.runner.Out = append(f.runner.Out, f.runner.Reshard(f.call.Operands[0].Value, p.move))
		f.report(op, p)
	case mesh != nil && f.hasStoredOperand():
		f.runOnStored(op, p, mesh)
	default:
		f.run(p)
		f.report(op, p)
	}
	return seen.gave(f.results(dst, op), len(dst))
}

// acquireOperands gives each tensor operand its value, and its place in the graph in states, which starts empty.
func acquireOperands(states []state, operands []bridge.Operand) []state {
	for i := range operands {
		states = append(states, state{})
		if o := &operands[i]; o.Tensor != nil {
			st := o.Tensor.(*Tensor).acquire()
			o.Value, o.Spec = st.value, st.value.Spec
			states[i].edge, states[i].pinned, states[i].cutOff = st.edge, st.pinned, st.cutOff
		}
	}
	return states
}

func (f *frame) run(p *plan) {
	r := &f.runner
	r.Constants = slices.Grow(r.Constants, len(f.call.Operands))[:len(f.call.Operands)]
	for i := range f.call.Operands {
		o := &f.call.Operands[i]
		r.In, r.Constants[i] = append(r.In, o.Value), tensor.Dense{}
		if o.Value != nil {
			r.Stream.Device = o.Value.Device()
		} else if o.Scalar.DType() != 0 {
			CheckFits(o.Name, o.Scalar, p.dtypes[i])
			r.Constants[i] = o.Scalar.Dense(p.dtypes[i])
		}
	}
	r.Payload, r.CheckReplicas = f.call.Payload, f.scope.CheckReplicas
	if !launch.Begin(&f.scope.Settings, r, &p.work, f.target != nil && r.Stream.Device == tensor.Meta && f.mayOverwrite(p, 1)) {
		return
	}
	if written := f.lockForWriting(p); written != nil {
		defer unlockAll(written)
		// Half a write could not be undone.
		r.Writable, r.Stream.Interrupt = true, nil
	}
	launch.RunKernel(r, &p.work)
}

// CheckFits raises an error if the argument v is an integer outside the range of dtype.
func CheckFits(name string, v tensor.Scalar, dtype tensor.DType) {
	if !v.Fits(dtype) {
		fault.Raise(fault.Overflow, "%s must fit in %v, got %v", name, dtype, v)
	}
}

// report tells those who listen of the work that has made the results.
func (f *frame) report(op *Op, p *plan) {
	for slot, v := range f.runner.Out {
		// An op with nothing to do, such as a sum of one row, may hand back its input's memory.
		if !op.View && v.IsBorrowed() {
			f.runner.Out[slot] = v.Clone(&f.runner.Stream)
			v.Release()
		}
	}
	if tap.Any() {
		f.tellRan(op, p)
	}
	if r := currentRun(); r != nil {
		r.ran(f, op, p)
	} else if f.runner.Stream.Device == tensor.Meta && op != toDevice {
		f.logRecipes(op)
	}
}

func (f *frame) results(dst []*Tensor, op *Op) []*Tensor {
	if f.node != nil {
		f.node.finish(&f.runner)
	}
	for slot, v := range f.runner.Out {
		// Filling the handle in place is measurably cheaper than copying a state in.
		result := newTensor(v)
		if op.View {
			result.pinned = f.states[0].pinned
		}
		if f.node != nil && v.Spec.DType.IsFloat() {
			result.edge, f.node.outputs[slot] = edge{f.node.retain(), slot}, result.pinned.seen(v.Spec)
		} else if f.scope.Host == nil {
			result.cutOff = v.Spec.DType.IsFloat() && f.scope.cutsOff(f.states...)
		}
		f.scope.adoptResult(result, op.newBytes())
		dst = append(dst, result)
	}
	return dst
}

func (f *frame) expand(dst []*Tensor, op *Op, p *plan) []*Tensor {
	c := &Call{
		Scope: f.scope.Inner(f.reporter.Op), Payload: f.call.Payload, inputs: make([]any, len(f.states)), expanding: f,
	}
	c.Recorder = nil
	if tap.Any() {
		f.tellExpanded()
	}
	defer c.Close()
	for i, o := range f.call.Operands {
		converted := f.states[i]
		if o.Value != nil {
			converted.value = o.Value
			c.workOn(o.Value.Device())
			c.inputs[i] = c.handle(converted.retain())
		} else if o.Scalar.DType() != 0 {
			c.inputs[i] = o.Scalar
		}
	}
	results := p.expand(c)
	if !op.View {
		c.copyBorrowed(results...)
	}
	for _, t := range results {
		result := t.acquire()
		if f.scope.NoGrad {
			// A step may hand back its input.
			result.node.release()
			result.edge = edge{}
		}
		result.cutOff = result.node == nil && result.value.Spec.DType.IsFloat() && f.scope.cutsOff(f.states...)
		dst = append(dst, f.scope.result(result, op.newBytes()))
	}
	return dst
}

func (f *frame) finish() {
	name := f.reporter.Op
	f.runner.Reset()
	args, operands := f.call.Args, f.call.Operands
	f.call.Reset()
	if f.scope != nil && f.scope.sweeper != nil {
		// A sweep would take these pointers for the user's.
		clear(args)
		clear(operands)
	}
	for _, st := range f.states {
		st.node.release()
	}
	f.node.release()
	f.states, f.specs, f.node, f.scope = f.states[:0], f.specs[:0], nil, nil
	if f.target != nil || f.updated != nil {
		f.writes, f.locked = writes{}, [1]*Tensor{}
	}
	frames.Put(f)
	if r := recover(); r != nil {
		panic(fault.Named(r, name))
	}
}
