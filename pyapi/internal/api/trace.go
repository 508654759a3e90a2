// Traces. A site is the caller's line, as "file:line"

package api

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// TraceNew makes an empty trace.
func TraceNew() (trace Trace) { return &bridge.Trace{} }

// TraceEveryThread has the default scope record into the trace from now on. No other thread may be using meshcast yet.
func TraceEveryThread(trace Trace) {
	handles.RootScope.Record(trace)
	if handles.MainScope != nil {
		handles.MainScope.Record(trace)
	}
}

// Conversion is a dense argument that was treated as replicated.
type Conversion struct {
	Op, Argument string
	Mesh         Grid
	Site         string
}

// TraceConversions lists the conversions, in order.
func TraceConversions(trace Trace) (conversions []Conversion) {
	return each(trace.Conversions(), func(c bridge.Conversion) Conversion {
		return Conversion{c.Op, c.Argument, MeshGrid(c.Mesh), c.Site.String()}
	})
}

// Collective is one logical exchange between ranks.
type Collective struct {
	Kind, MeshDim string
	Nbytes        int
	Op, Site      string
	NoRule        bool
}

// TraceCollectives lists the collectives, in order.
func TraceCollectives(trace Trace) (collectives []Collective) {
	return each(trace.Collectives(), func(c bridge.Collective) Collective {
		return Collective{string(c.Kind), c.MeshDim, c.Bytes, c.Op, c.Site.String(), c.NoRule}
	})
}

// Layout says where a tensor lay. A dense one has no placements, and its mesh no ranks.
type Layout struct {
	Mesh       Grid
	Placements []Placement
}

// TracedOp is one op, with the layouts of its tensors as they were given, as it ran on them, and as it returned them.
type TracedOp struct {
	Op, Within, Site         string
	Inputs, Planned, Outputs []Layout
}

// TraceOps lists the ops, in the order in which they began.
func TraceOps(trace Trace) (ops []TracedOp) {
	layoutOf := func(l bridge.Layout) Layout {
		if l.Mesh == nil {
			return Layout{}
		}
		return Layout{MeshGrid(l.Mesh), each(l.Placements, placementOf)}
	}
	return each(trace.Ops(), func(o bridge.TracedOp) TracedOp {
		return TracedOp{o.Op, o.Within, o.Site.String(), each(o.Inputs, layoutOf), each(o.Planned, layoutOf), each(o.Outputs, layoutOf)}
	})
}

// Transfer is a copy between devices.
type Transfer struct {
	Op             string
	Nbytes         int
	Site           string
	Source, Target Device
}

// TraceTransfers lists the copies between devices, in order.
func TraceTransfers(trace Trace) (transfers []Transfer) {
	return each(trace.Transfers(), func(c bridge.Transfer) Transfer {
		return Transfer{c.Op, c.Bytes, c.Site.String(), Device(c.From), Device(c.To)}
	})
}

// Fallback is an op whose tensors were gathered, for another library to run it.
type Fallback struct{ Op, Site string }

// TraceFallbacks lists the fallbacks, in order.
func TraceFallbacks(trace Trace) (fallbacks []Fallback) {
	return each(trace.Fallbacks(), func(f bridge.Fallback) Fallback { return Fallback{f.Op, f.Site.String()} })
}

// AdmitFallback is for a caller that is about to gather an op's tensors, and have a library run it.
// It applies the conversion policy, and tells the open traces.
func AdmitFallback(scope Scope, op, library string) { scope.AdmitFallback(friend.Key{}, op, library) }

// FusedGroup is ops that ran as one pass over memory.
type FusedGroup struct {
	Ops []string
	// Stored counts the results that were written to memory, and Forwarded the reads that needed no memory.
	Stored, Forwarded int
	Site              string
}

// TraceFusedGroups lists the passes that ran more than one op, in order.
func TraceFusedGroups(trace Trace) (groups []FusedGroup) {
	for _, g := range trace.FusedGroups() {
		groups = append(groups, FusedGroup{g.Ops, g.Stored, g.Forwarded, g.Site.String()})
	}
	return groups
}

// DroppedStore is an op that never ran, because its result was overwritten or freed unread.
type DroppedStore struct{ Op, Site string }

// TraceDroppedStores lists those.
func TraceDroppedStores(trace Trace) (stores []DroppedStore) {
	for _, d := range trace.DroppedStores() {
		stores = append(stores, DroppedStore{d.Op, d.Site.String()})
	}
	return stores
}

// TraceLaunches counts the compute kernels that ran.
func TraceLaunches(trace Trace) (launches int) { return trace.Launches() }

// TraceSummary gives the trace as a table by source line.
func TraceSummary(trace Trace) (table string) { return trace.Summary() }

// TraceSave writes a timeline that Perfetto opens.
func TraceSave(trace Trace, path Path) {
	if err := trace.Save(path); err != nil {
		panic(err)
	}
}
