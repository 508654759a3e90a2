//go:build cgo

// Libmeshcast is the C ABI without Python. Build it with `make lib`.
package main

import "github.com/meshcast/meshcast/pyapi/internal/capi"

func init() { capi.HostPrograms() }

func main() {}
