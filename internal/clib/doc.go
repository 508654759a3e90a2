// Package clib loads and calls C libraries at run time, without cgo.
package clib

import (
	"cmp"
	"os"
)

// Setting returns an environment variable, whether the host program or Go code set it.
func Setting(name string) string { return cmp.Or(Getenv(name), os.Getenv(name)) }
