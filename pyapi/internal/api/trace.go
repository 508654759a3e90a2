package api

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

func traceOf(id int64) *bridge.Trace { return handles.Get[*bridge.Trace](id, "a trace") }

// NewTrace returns the id of an empty trace.
func NewTrace() (trace int64, err error) {
	defer guard(&err)
	return handles.Add(&bridge.Trace{}), nil
}

// TraceConversions returns the op, argument, mesh and site of each conversion.
func TraceConversions(trace int64) (rows string, err error) {
	defer guard(&err)
	all := [][]any{}
	for _, c := range traceOf(trace).Conversions() {
		all = append(all, []any{c.Op, c.Argument, describeMesh(c.Mesh), c.Site.String()})
	}
	return encode(all), nil
}

// TraceCollectives returns the kind, mesh dim, bytes, op, site and lack of a rule of each collective.
func TraceCollectives(trace int64) (rows string, err error) {
	defer guard(&err)
	all := [][]any{}
	for _, c := range traceOf(trace).Collectives() {
		all = append(all, []any{c.Kind, c.MeshDim, c.Bytes, c.Op, c.Site.String(), c.NoRule})
	}
	return encode(all), nil
}

// TraceLaunches returns the number of compute kernels run.
func TraceLaunches(trace int64) (launches int64, err error) {
	defer guard(&err)
	return int64(traceOf(trace).Launches()), nil
}

// TraceSummary returns the trace as a table by source line.
func TraceSummary(trace int64) (table string, err error) {
	defer guard(&err)
	return traceOf(trace).Summary(), nil
}
