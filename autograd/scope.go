package autograd

import (
	"cmp"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/clib"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/interrupt"
	"github.com/meshcast/meshcast/internal/launch"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// Scope holds the settings of a call: there is no process-wide switch. Python
// passes a scope with each call, and in Go tensors carry the one that made
// them. Set its fields before first use.
type Scope struct {
	bridge.Settings
	NoGrad bool
	// Owning scopes release the tensors made in them when they close.
	Owning bool

	// Recorder, if set, hears of each op that is called in the scope.
	Recorder Recorder

	// within names the op that the user called, inside its formulas.
	within  string
	working working
	parent  *Scope
	order   uint64
	closed  atomic.Bool
	lock    sync.Mutex
	owned   []*Tensor
	// sweeper is set if the scope lets go of results that nothing can reach.
	sweeper *sweeper
	// watch is set if the scope, or one around it, has a context.
	watch *interrupt.Watch
}

// Default is the scope of a call that is given none.
var Default = &Scope{
	Settings: bridge.Settings{NoFusion: clib.Setting("MESHCAST_FUSION") == "0", Device: deviceFromEnvironment()},
}

// deviceFromEnvironment returns, for a bad name, a device that raises an error when it is first used.
func deviceFromEnvironment() tensor.Device {
	device := tensor.Device(math.MaxUint8)
	_ = fault.Try(func() { device = tensor.ParseDevice(cmp.Or(clib.Setting("MESHCAST_DEVICE"), "cpu")) })
	return device
}

var scopeCount atomic.Uint64

// Nest returns a scope that starts with s's settings and owns nothing.
func (s *Scope) Nest() *Scope {
	if s.sweeper != nil {
		// A call that is more than one op starts here.
		s.sweepIfDue()
	}
	return &Scope{
		Settings: s.Settings, NoGrad: s.NoGrad, Recorder: s.Recorder,
		within: s.within, working: s.working, watch: s.watch, parent: s, order: scopeCount.Add(1),
	}
}

// Inner returns the scope for the steps of a built-in op. It owns their
// results, reports them under the op's name, and converts their constants quietly.
func (s *Scope) Inner(op string) *Scope {
	inner := s.Nest()
	inner.Owning, inner.Quiet, inner.within = true, true, s.nameOf(op)
	return inner
}

// ForUser returns the scope for a user's callback, whose calls are the user's own again.
func (s *Scope) ForUser() *Scope {
	user := s.Nest()
	user.Quiet, user.within, user.working = false, "", working{}
	return user
}

func (s *Scope) nameOf(op string) string {
	if s.within != "" {
		return s.within
	}
	return op
}

func (s *Scope) adopt(t *Tensor) {
	if s.Host == nil && s != Default {
		t.scope = s
	}
	if s.Owning {
		s.lock.Lock()
		s.owned = append(s.owned, t)
		s.lock.Unlock()
	}
}

// Own has the scope, which must be Owning, take over the caller's holds.
func (s *Scope) Own(tensors []*Tensor) []*Tensor {
	s.lock.Lock()
	defer s.lock.Unlock()
	s.owned = append(s.owned, tensors...)
	return tensors
}

// Close releases the scope's tensors. Those that outlive it follow the scope around it.
func (s *Scope) Close() { ReleaseAll(s.disown()) }

// disown closes the scope, and hands its holds to the caller.
func (s *Scope) disown() []*Tensor {
	s.closed.Store(true)
	if s.sweeper == nil {
		return s.takeOwned()
	}
	s.sweeper.sweeping.Lock()
	defer s.sweeper.sweeping.Unlock()
	return append(s.takeOwned(), s.sweeper.take()...)
}

func (s *Scope) takeOwned() []*Tensor {
	s.lock.Lock()
	defer s.lock.Unlock()
	owned := s.owned
	s.owned = nil
	return owned
}

// usersOwner returns the innermost open scope that owns its tensors and is not an op's own, or nil.
func (s *Scope) usersOwner() *Scope {
	for s != nil && (!s.Owning || s.Quiet || s.within != "" || s.closed.Load()) {
		s = s.parent
	}
	return s
}

// Scope returns the innermost open scope that t carries.
func (t *Tensor) Scope() *Scope {
	for s := t.scope; s != nil; s = s.parent {
		if !s.closed.Load() {
			return s
		}
	}
	return Default
}

// ScopeOf returns the newest scope that any tensor in args carries.
func ScopeOf(args []bridge.Arg) *Scope {
	newest := Default
	for _, arg := range args {
		s := Default
		switch object := arg.Object.(type) {
		case *Tensor:
			s = object.Scope()
		case bridge.List:
			s = ScopeOf(object)
		}
		if s.order > newest.order {
			newest = s
		}
	}
	return newest
}

// Record adds a trace to those that the scope writes to.
func (s *Scope) Record(t *bridge.Trace) { s.Traces = append(slices.Clip(s.Traces), t) }

// Sync computes every result that is still held, on every device, and raises any fault that one has found.
func (s *Scope) Sync() {
	syncDry()
	launch.Sync(&s.Settings)
}

// Context returns what moving data on behalf of op needs. The caller closes its Stream.
func (s *Scope) Context(op string) *dist.Context {
	tap.Refuse(cmp.Or(s.nameOf(op), "the call") + " uses tensors' data, but not by an op")
	return s.context(op)
}

// context is Context for work that tells the thread's listener what it makes.
func (s *Scope) context(op string) *dist.Context {
	if s.Recorder != nil {
		s.Recorder.Bypassed(s.nameOf(op))
	}
	return launch.NewContext(&s.Settings, s.nameOf(op))
}
