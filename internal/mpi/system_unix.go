//go:build linux || darwin

package mpi

import "github.com/ebitengine/purego"

// Open MPI's plug-ins look up the library's symbols, so they must be global.
func load(path string) (uintptr, error) {
	return purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_GLOBAL)
}

func symbol(handle uintptr, name string) uintptr {
	address, _ := purego.Dlsym(handle, name)
	return address
}

func libc(name string) uintptr { return symbol(purego.RTLD_DEFAULT, name) }

//go:uintptrescapes
func invoke(function uintptr, args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(function, args...)
	return result
}

// Getenv reads C's environment. Go's is a copy, which misses what a host program set before it loaded meshcast.
func Getenv(name string) string {
	var getenv func(string) string
	purego.RegisterFunc(&getenv, libc("getenv"))
	return getenv(name)
}

// OnExit has C's exit call fn first. Where the C library cannot tell the status, it is 0.
func OnExit(fn func(status int)) {
	if onExit := libc("on_exit"); onExit != 0 {
		invoke(onExit, purego.NewCallback(func(status int32, _ uintptr) { fn(int(status & 0xff)) }), 0)
	} else {
		invoke(libc("__cxa_atexit"), purego.NewCallback(func(uintptr) { fn(0) }), 0, 0)
	}
}
