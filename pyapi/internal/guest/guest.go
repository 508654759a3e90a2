// Package guest keeps the Go runtime and the process that loads it from changing each other's settings.
// A shared library imports it for that effect alone.
package guest

// #cgo linux,amd64 LDFLAGS: -Wl,--wrap=crosscall2 -Wl,--wrap=pthread_create
// void mc_restore_file_limit(void);
import "C"

// Its init raises the limit. With no other import, this package's init comes soon after.
import _ "syscall"

func init() { C.mc_restore_file_limit() }
