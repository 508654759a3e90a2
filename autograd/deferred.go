package autograd

import (
	"os"
	"slices"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

// fusionOff is the default that MESHCAST_FUSION=0 sets.
var fusionOff = os.Getenv("MESHCAST_FUSION") == "0"

// deferAll is set by MESHCAST_FUSION=all, so that tests on small tensors reach the queue.
var deferAll = os.Getenv("MESHCAST_FUSION") == "all"

// DeferrableKernel is Kernel for one that cannot raise, and makes its result only
// with MapOut, Compute, Convert, Cast, Reduce and views. On large operands it queues its work.
func (d *Def) DeferrableKernel(kernel dist.Kernel) {
	d.Kernel(kernel)
	d.deferrable = true
}

// Sync computes every deferred result that is still held.
func (s *Scope) Sync() {
	if tensor.AnyDeferred() {
		s.Block()
		(&tensor.Stream{Interrupt: s.Interrupt}).Sync()
	}
}

func (f *frame) defers(p *plan) bool {
	return p.deferrable && (p.work >= tensor.DeferElements || deferAll) && !f.scope.NoFusion && !f.scope.CheckReplicas
}

// runDeferred lets the kernel queue its work. The launch is counted when that runs.
func (f *frame) runDeferred(op *Op, p *plan) {
	r := &f.runner
	launch := f.scope.NewLaunch(op.Name)
	r.Stream.Launch = launch
	defer func() { r.Stream.Launch = nil }()
	r.Run(p.Plan, p.kernel, false)
	if !launch.Deferred {
		f.scope.RecordLaunch()
	}
}

// catchUp computes what an eager op is about to read, on all cores and before any rank starts.
func (f *frame) catchUp(p *plan) {
	if tensor.NoteEagerOp(p.work) {
		f.scope.Sync()
	} else if slices.ContainsFunc(f.runner.In, (*dist.Value).IsDeferred) {
		f.scope.Block()
		f.runner.Force(f.runner.In...)
	}
}
