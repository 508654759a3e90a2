//go:build !amd64

package kernel

func vectorSets() []Float32Set { return nil }
