package api

import (
	"encoding/hex"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist/draw"
	"github.com/meshcast/meshcast/internal/fault"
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

// TraceTransfers returns the op, bytes, site and the two devices of each copy between devices.
func TraceTransfers(trace int64) (rows string, err error) {
	defer guard(&err)
	all := [][]any{}
	for _, c := range traceOf(trace).Transfers() {
		all = append(all, []any{c.Op, c.Bytes, c.Site.String(), c.From.String(), c.To.String()})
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

// decodePath reads a file's name, which travels in hexadecimal because it need not be valid text.
func decodePath(encoded string) string {
	path, err := hex.DecodeString(encoded)
	if err != nil {
		fault.Raise(fault.Value, "malformed path: %v", err)
	}
	return string(path)
}

// SaveTrace writes the trace as a timeline.
func SaveTrace(trace int64, path string) (ok bool, err error) {
	defer guard(&err)
	if failure := traceOf(trace).Save(decodePath(path)); failure != nil {
		panic(failure)
	}
	return true, nil
}

// TraceEveryThread has all threads record into the trace from now on. No other thread may be using meshcast yet.
func TraceEveryThread(trace int64) (ok bool, err error) {
	defer guard(&err)
	handles.RootScope.Record(traceOf(trace))
	handles.MainScope.Record(traceOf(trace))
	return true, nil
}

// Visualize returns a drawing of a tensor's layout, as text and as HTML.
func Visualize(tensor int64) (forms string, err error) {
	defer guard(&err)
	drawing := draw.New(handles.Tensor(tensor).Spec())
	return encode([]string{drawing.String(), drawing.HTML()}), nil
}
