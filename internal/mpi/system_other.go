//go:build !linux && !darwin

package mpi

import (
	"errors"
	"os"
)

func load(string) (uintptr, error) { return 0, errors.New("MPI can be loaded on Linux and macOS only") }

func symbol(uintptr, string) uintptr { return 0 }

func libc(string) uintptr { return 0 }

func invoke(uintptr, ...uintptr) uintptr { return 0 }

// Getenv reads the environment.
func Getenv(name string) string { return os.Getenv(name) }

// OnExit has nothing to do where MPI cannot start.
func OnExit(func(status int)) {}
