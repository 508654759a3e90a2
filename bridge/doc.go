// Package bridge is the casting layer that every call passes through.
//
// Callers in Go, C and Python pack their arguments as [Arg] values. A
// [Signature] binds and validates them, and [Convert], the only place that
// does so, turns the dense ones into replicated values on the mesh of the
// distributed ones. [Settings] say whether that is allowed, and a [Trace]
// records it.
package bridge
