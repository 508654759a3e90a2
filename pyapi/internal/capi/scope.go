package capi

// #include "meshcast.h"
import "C"

import (
	"fmt"
	"os"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/pyapi/internal/api"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// program is a C caller, as the casting layer sees it. It may itself have been called from another host.
type program struct {
	site  bridge.Site
	outer bridge.Host
}

// HostPrograms sets the runtime up for a process that has no other host language.
func HostPrograms() {
	handles.RootScope = autograd.Default.Nest()
	handles.RootScope.Host = program{site: bridge.Site{File: "<C>"}}
}

func (p program) Site() bridge.Site { return p.site }

func (p program) Warn(message string) {
	if p.outer != nil {
		p.outer.Warn(message)
	} else {
		fmt.Fprintf(os.Stderr, "meshcast: %v: %s\n", p.site, message)
	}
}

func (p program) Block() {
	if p.outer != nil {
		p.outer.Block()
	}
}

func deriveScope(scope C.mc_handle, changed *C.mc_handle, change func(*autograd.Scope)) {
	required("changed", changed)
	s := handles.Scope(handles.ID(scope)).Nest()
	change(s)
	*changed = C.mc_handle(handles.Add(s))
}

//export mc_scope_with_grad
func mc_scope_with_grad(scope C.mc_handle, enabled C.int32_t, changed *C.mc_handle) (status C.mc_status) {
	defer report("mc_scope_with_grad", &status)
	deriveScope(scope, changed, func(s *autograd.Scope) { s.NoGrad = enabled == 0 })
	return C.MC_OK
}

//export mc_scope_with_fusion
func mc_scope_with_fusion(scope C.mc_handle, enabled C.int32_t, changed *C.mc_handle) (status C.mc_status) {
	defer report("mc_scope_with_fusion", &status)
	deriveScope(scope, changed, func(s *autograd.Scope) { s.NoFusion = enabled == 0 })
	return C.MC_OK
}

//export mc_sync
func mc_sync(scope C.mc_handle) (status C.mc_status) {
	defer report("mc_sync", &status)
	must(api.Sync(int64(scope)))
	return C.MC_OK
}

//export mc_scope_with_policy
func mc_scope_with_policy(scope C.mc_handle, policy C.mc_policy, changed *C.mc_handle) (status C.mc_status) {
	defer report("mc_scope_with_policy", &status)
	if policy < C.MC_POLICY_AUTO || policy > C.MC_POLICY_ERROR {
		fault.Raise(fault.Value, "policy must be one of the mc_policy values, got %d", policy)
	}
	deriveScope(scope, changed, func(s *autograd.Scope) { s.Policy = bridge.Policy(policy) })
	return C.MC_OK
}

//export mc_scope_with_trace
func mc_scope_with_trace(scope, trace C.mc_handle, changed *C.mc_handle) (status C.mc_status) {
	defer report("mc_scope_with_trace", &status)
	deriveScope(scope, changed, func(s *autograd.Scope) { s.Record(traceOf(trace)) })
	return C.MC_OK
}

//export mc_scope_with_site
func mc_scope_with_site(scope C.mc_handle, file *C.char, line C.int32_t, changed *C.mc_handle) (status C.mc_status) {
	defer report("mc_scope_with_site", &status)
	deriveScope(scope, changed, func(s *autograd.Scope) {
		located := program{bridge.Site{File: C.GoString(required("file", file)), Line: int(line)}, s.Host}
		if caller, ok := s.Host.(program); ok {
			located.outer = caller.outer
		}
		s.Host = located
	})
	return C.MC_OK
}

//export mc_live_handles
func mc_live_handles(count *C.int64_t) (status C.mc_status) {
	defer report("mc_live_handles", &status)
	*required("count", count) = C.int64_t(handles.Count())
	return C.MC_OK
}

//export mc_set_num_threads
func mc_set_num_threads(count C.int32_t) (status C.mc_status) {
	defer report("mc_set_num_threads", &status)
	parallel.SetThreads(int(count))
	return C.MC_OK
}

//export mc_manual_seed
func mc_manual_seed(seed C.uint64_t) C.mc_status {
	random.Default.Seek(random.Draw{Seed: uint64(seed)})
	return C.MC_OK
}
