package capi

// #include "meshcast.h"
import "C"

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/pyapi/internal/api"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

func traceOf(id C.mc_handle) *bridge.Trace {
	return handles.Get[*bridge.Trace](handles.ID(id), "a trace")
}

//export mc_trace_conversions
func mc_trace_conversions(trace C.mc_handle, conversions *C.mc_conversion, count *C.int64_t) (status C.mc_status) {
	defer report("mc_trace_conversions", &status)
	fill("conversions", conversions, count, traceOf(trace).Conversions(), func(c bridge.Conversion) (out C.mc_conversion) {
		writeText(out.op[:], c.Op)
		writeText(out.argument[:], c.Argument)
		writeText(out.mesh[:], c.Mesh.String())
		writeText(out.file[:], c.Site.File)
		out.line = C.int32_t(c.Site.Line)
		return out
	})
	return C.MC_OK
}

//export mc_trace_collectives
func mc_trace_collectives(trace C.mc_handle, collectives *C.mc_collective, count *C.int64_t) (status C.mc_status) {
	defer report("mc_trace_collectives", &status)
	fill("collectives", collectives, count, traceOf(trace).Collectives(), func(c bridge.Collective) (out C.mc_collective) {
		writeText(out.kind[:], string(c.Kind))
		writeText(out.mesh_dim[:], c.MeshDim)
		writeText(out.op[:], c.Op)
		writeText(out.file[:], c.Site.File)
		out.line, out.no_rule, out.bytes = C.int32_t(c.Site.Line), flag(c.NoRule), C.int64_t(c.Bytes)
		return out
	})
	return C.MC_OK
}

//export mc_trace_summary
func mc_trace_summary(trace C.mc_handle, text *C.char, count *C.int64_t) (status C.mc_status) {
	defer report("mc_trace_summary", &status)
	fillText("text", text, count, api.TraceSummary(traceOf(trace)))
	return C.MC_OK
}
