package meshcast

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
)

// Trace records what a scope converted, moved and ran.
//
// Methods:
//
//	Collectives() []Collective
//	Conversions() []Conversion
//	DroppedStores() []DroppedStore
//	Fallbacks() []Fallback
//	FusedGroups() []FusedGroup
//	Launches() int
//	Ops() []TracedOp
//	Save(path string) error
//	Schedule() []Action
//	Summary() string
//	Transfers() []Transfer
type Trace = bridge.Trace

// NewTrace returns an empty trace.
func NewTrace() *Trace { return &Trace{} }

// Traced has a scope record into the trace.
func Traced(trace *Trace) ScopeOption {
	if trace == nil {
		fault.Raise(fault.Type, "the trace is nil")
	}
	return ScopeOption{func(s *autograd.Scope) { s.Record(trace) }}
}

// Conversion records that a dense argument was treated as replicated.
//
// Fields:
//
//	Op, Argument string
//	Mesh *dist.Mesh
//	Site Site
type Conversion = bridge.Conversion

// Collective records that ranks exchanged data.
//
// Fields:
//
//	Kind CollectiveKind
//	MeshDim string
//	Bytes int
//	Op string
//	Site Site
//	NoRule bool
type Collective = bridge.Collective

// TracedOp records where the tensors of one op lay.
//
// Fields:
//
//	Op string
//	Within string
//	Site Site
//	Inputs, Planned []Layout
//	Outputs []Layout
type TracedOp = bridge.TracedOp

// Layout says where a tensor lies.
//
// Fields:
//
//	Mesh *dist.Mesh
//	Placements dist.Placements
//
// Methods:
//
//	String() string
type Layout = bridge.Layout

// FusedGroup records that several ops ran as one pass over memory.
//
// Fields:
//
//	Ops []string
//	Stored int
//	Forwarded int
//	Site Site
type FusedGroup = bridge.FusedGroup

// DroppedStore records that an op never ran, because nothing read its result.
//
// Fields:
//
//	Op string
//	Site Site
type DroppedStore = bridge.DroppedStore

// Transfer records a copy between devices.
//
// Fields:
//
//	Op string
//	From, To tensor.Device
//	Bytes int
//	Site Site
type Transfer = bridge.Transfer

// PipelineAction is a stage's work on one micro-batch, as a trace lists it.
//
// Fields:
//
//	Kind string
//	Stage, Microbatch int
//	Position int
//	Tick, Ticks int
//	Start, End time.Duration
type PipelineAction = bridge.Action
