package dist

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// Local is one rank's share of an op: the kernel reads In and sets Out.
type Local struct {
	*tensor.Stream
	In, Out []tensor.Dense
	// Payload is the call's opaque argument, if the op has one.
	Payload any
	// Writable says that nothing else holds In[0], so that the kernel may make it Out[0].
	Writable bool

	plan     *Plan
	position int
	// On a device, checks has the faults that would spoil the results, and context knows the user's line.
	checks  []*prim.Node
	context *Context
}

// Kernel computes one rank's results.
type Kernel func(l *Local)

// InBox returns the block of input i that this rank holds.
func (l *Local) InBox(i int) Box { return l.box(l.plan.In[i]) }

// OutBox returns the block of result i that this rank must make.
func (l *Local) OutBox(i int) Box { return l.box(l.plan.Out[i]) }

// NewOut sets result i to a buffer with arbitrary contents, and returns it.
func (l *Local) NewOut(i int) tensor.Dense {
	out := l.Allocate(l.geometry(l.plan.Out[i]))
	l.Out[i] = out
	return out
}

// ReuseOut is NewOut(0) for a kernel that cannot fail and can write over In[0]. It does so if that is Writable.
func (l *Local) ReuseOut() tensor.Dense {
	if !l.Writable {
		return l.NewOut(0)
	}
	l.Out[0] = l.In[0]
	return l.Out[0]
}

// Runner runs plans. It keeps its buffers between runs, and serves one goroutine.
type Runner struct {
	Context
	// In holds the inputs, or nil where Constants has what every rank gets.
	In        []*Value
	Constants []tensor.Dense
	// Out holds the results of the last run, which the caller takes over.
	Out []*Value

	// Payload and Writable are passed on to the kernel.
	Payload  any
	Writable bool
	// CheckReplicas also runs the kernel on ranks that would share another's result
	// although their inputs differ, and raises an error unless they agree.
	CheckReplicas bool

	moved []*Value
	forks []*tensor.Stream
	local Local
}

// Place moves the inputs to where the plan wants them.
func (r *Runner) Place(plan *Plan) {
	for i, moves := range plan.moves {
		if moves {
			r.In[i] = r.move(r.In[i], plan.In[i])
			r.moved = append(r.moved, r.In[i])
		}
	}
}

// Run runs the kernel on the placed inputs, once for each group of ranks with
// the same results, and with parallel set, on all cores at once.
func (r *Runner) Run(plan *Plan, kernel Kernel, parallel bool) {
	switch {
	case r.Stream.Device == tensor.Meta:
		r.runAbsent(plan)
	case plan.across:
		r.runAcross(plan, kernel, parallel)
	case plan.Out == nil:
		r.runUnplanned(plan, kernel)
	default:
		r.runPlanned(plan, kernel, parallel)
	}
	for _, v := range r.Out {
		if v.device = r.Stream.Device; v.absent == nil {
			v.seal()
		}
	}
	for i, v := range r.Out {
		if plan.reduceNow {
			r.moved = append(r.moved, v)
			r.Out[i] = r.moveOnMesh(v, v.Spec.On(v.Spec.Mesh, v.Spec.Placements.Reduced()))
		}
		r.settle(r.Out[i])
	}
}

func (r *Runner) runPlanned(plan *Plan, kernel Kernel, parallel bool) {
	for _, spec := range plan.Out {
		r.Out = append(r.Out, newValue(spec))
	}
	if positions := plan.positions(); parallel && len(positions) > 1 {
		r.runInParallel(plan, kernel)
	} else {
		r.local.Stream = &r.Stream
		for _, position := range positions {
			r.runAt(&r.local, plan, kernel, position)
		}
	}
	if r.CheckReplicas {
		r.compareReplicas(plan, kernel)
	}
}

func (r *Runner) runInParallel(plan *Plan, kernel Kernel) {
	streams := make([]*tensor.Stream, len(plan.positions()))
	for i := range streams {
		streams[i] = r.Stream.Fork()
	}
	r.forks = append(r.forks, streams...)
	r.Stream.For(len(streams), func(i int) { r.runAt(&Local{Stream: streams[i]}, plan, kernel, plan.positions()[i]) })
}

func (r *Runner) load(l *Local, plan *Plan, position int) {
	l.plan, l.position, l.Payload, l.Writable = plan, position, r.Payload, r.Writable
	// Filling these in place is measurably cheaper than appending.
	l.In, l.Out = slices.Grow(l.In[:0], len(r.In))[:len(r.In)], slices.Grow(l.Out[:0], len(plan.Out))[:len(plan.Out)]
	for i, v := range r.In {
		if v == nil {
			l.In[i] = r.Constants[i]
		} else {
			l.In[i] = v.shards[position]
		}
	}
	for i := range plan.Out {
		l.Out[i] = tensor.Dense{}
	}
}

func (r *Runner) invoke(l *Local, plan *Plan, kernel Kernel, position int) {
	r.load(l, plan, position)
	if plan.roundsAddends {
		l.roundInputs()
	}
	if l.Device == tensor.CPU {
		kernel(l)
	} else {
		r.runForm(l, kernel)
	}
	for i, spec := range plan.Out {
		if spec.DType.IsHalf() {
			l.Out[i] = spec.asStored(l.Stream, l.Out[i])
		}
	}
}

func (r *Runner) runAt(l *Local, plan *Plan, kernel Kernel, position int) {
	r.invoke(l, plan, kernel, position)
	for i, v := range r.Out {
		got, want := &l.Out[i], v.Spec.boxes[position].Geometry
		if got.Geometry != want && !plan.ragged && (got.DType() != want.DType() || !got.Shape().Equal(want.Shape())) {
			panic(fmt.Sprintf("dist: kernel made %v %v in place of %v %v", got.DType(), got.Shape(), want.DType(), want.Shape()))
		}
		v.shards[position] = *got
	}
}

func (r *Runner) compareReplicas(plan *Plan, kernel Kernel) {
	r.local.Stream = &r.Stream
	for i, v := range r.Out {
		for position, holder := range v.Spec.holders {
			differs := func(in *Spec) bool {
				return in != nil && in.Boxes()[position].original != in.Boxes()[holder].original
			}
			if plan.mesh == nil || !plan.mesh.isLocal(position) || !slices.ContainsFunc(plan.In, differs) {
				continue
			}
			r.invoke(&r.local, plan, kernel, position)
			if !r.sameBytes(r.local.Out[i], v.shards[holder]) {
				fault.Raise(fault.Value,
					"the rule places result %d as %v, but ranks %d and %d compute different replicas",
					i, v.Spec.Placements, plan.mesh.ranks[holder], plan.mesh.ranks[position])
			}
		}
	}
}

// sameBytes compares on the host, whichever device has the two.
func (r *Runner) sameBytes(a, b tensor.Dense) bool {
	host := tensor.Stream{Interrupt: r.Stream.Interrupt}
	defer host.Close()
	read := func(d tensor.Dense) []byte { return bytesOf(host.Contiguous(tensors.Download(&host, d))) }
	return bytes.Equal(read(a), read(b))
}

// readCount runs the device's queue, and with it the form's checks so far, for one integer. The trace shows the copy.
func (l *Local) readCount(count *prim.Node) int {
	there := whole(DenseSpec(tensor.Int64, tensor.Shape{}), tensors.FromNode(l.Stream, count.Reshape()))
	there.device, l.checks = l.Device, nil
	defer there.Release()
	here := l.context.transfer(there, tensor.CPU)
	defer here.Release()
	return here.shards[0].Item().Int()
}

// runUnplanned serves kernels that append results of any shape. Their inputs are replicated.
func (r *Runner) runUnplanned(plan *Plan, kernel Kernel) {
	r.local.Stream = &r.Stream
	r.invoke(&r.local, plan, kernel, plan.positions()[0])
	for _, d := range r.local.Out {
		spec := DenseSpec(d.DType(), d.Shape())
		if plan.mesh != nil {
			spec = spec.ReplicatedOn(plan.mesh)
		}
		v := newValue(spec)
		v.shards[plan.positions()[0]] = d
		r.Out = append(r.Out, v)
	}
}

// Reset frees the temporaries of a run, finished or not, and forgets its inputs and results.
func (r *Runner) Reset() {
	for _, v := range r.moved {
		v.Release()
	}
	for _, fork := range r.forks {
		fork.Close()
	}
	r.Stream.Close()
	r.forks = r.forks[:0]
	r.In, r.Out, r.moved, r.Constants = r.In[:0], r.Out[:0], r.moved[:0], r.Constants[:0]
	r.Payload, r.local.Payload, r.Writable = nil, nil, false
	r.Stream.Device = tensor.CPU
}
