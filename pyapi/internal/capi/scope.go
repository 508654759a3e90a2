package capi

// #include "meshcast.h"
import "C"

import (
	"fmt"
	"os"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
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

//export mc_scope_with_site
func mc_scope_with_site(scope C.mc_handle, file *C.char, line C.int32_t, changed *C.mc_handle) (status C.mc_status) {
	defer report("mc_scope_with_site", &status)
	required("changed", changed)
	s := handles.Scope(handles.ID(scope)).Nest()
	located := program{bridge.Site{File: C.GoString(required("file", file)), Line: int(line)}, s.Host}
	if caller, ok := s.Host.(program); ok {
		located.outer = caller.outer
	}
	s.Host = located
	*changed = C.mc_handle(handles.Add(s))
	return C.MC_OK
}
