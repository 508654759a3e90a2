//go:build cgo

// Libmeshcast is the C ABI without Python. Build it with -buildmode=c-shared.
package main

import _ "github.com/meshcast/meshcast/pyapi/internal/capi"

func main() {}
