//go:build cgo

// Libmeshcast is the C ABI without Python. Build it with `make lib`.
package main

import (
	"github.com/meshcast/meshcast/pyapi/internal/capi"
	_ "github.com/meshcast/meshcast/pyapi/internal/guest" // The host keeps its own limits and modes.
)

func init() { capi.HostPrograms() }

func main() {}
