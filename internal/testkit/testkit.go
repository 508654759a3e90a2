// Package testkit holds what the Go tests of several packages share.
package testkit

import (
	"cmp"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

// Short names for placements.
var (
	R, P       = mc.Replicate(), mc.Partial()
	S0, S1, S2 = mc.Shard(0), mc.Shard(1), mc.Shard(2)
)

// XLA returns the device that is tested against the CPU. On a GPU, MESHCAST_TEST_DEVICE is "cuda".
func XLA() tensor.Device {
	return tensor.ParseDevice(cmp.Or(os.Getenv("MESHCAST_TEST_DEVICE"), "xla_cpu"))
}

// Mesh returns a mesh of the given shape, with dims d0, d1 and so on.
func Mesh(shape ...int) *mc.Mesh { return mc.NewMesh(shape) }

// Count returns 0, 1, 2 and so on, as float64 in the given shape.
func Count(shape ...int) *mc.Tensor {
	return mc.Arange(tensor.Shape(shape).Size(), mc.WithDType(mc.Float64)).Reshape(shape...)
}

// Vector returns a dense float64 vector.
func Vector(values ...float64) *mc.Tensor { return mc.FromSlice(values) }

// Floats returns t's global value.
func Floats(t *mc.Tensor) []float64 { return mc.Values[float64](t) }

// Pending returns a pending sum on a 1-D mesh with a rank for each dense addend, none of them 0-d.
func Pending(addends ...*mc.Tensor) *mc.Tensor {
	spec := Inner(addends[0]).Spec().On(Mesh(len(addends)), dist.Placements{P})
	return (*mc.Tensor)(autograd.Default.Wrap(dist.NewValue(spec, func(position int, _ dist.Box) tensor.Dense {
		return Inner(addends[position]).Value().Shard(0)
	})))
}

// Inner returns the handle behind t.
func Inner(t *mc.Tensor) *autograd.Tensor { return (*autograd.Tensor)(t) }

// InnerScope returns the scope behind s, which must be open.
func InnerScope(s *mc.Scope) *autograd.Scope { return Inner(Vector(0).In(s)).Scope() }

// Traced returns a scope, which closes with the test, and its trace.
func Traced(t testing.TB, options ...mc.ScopeOption) (*mc.Scope, *mc.Trace) {
	trace := mc.NewTrace()
	scope := mc.NewScope(append(options, mc.Traced(trace))...)
	t.Cleanup(scope.Close)
	return scope, trace
}

// Moves lists the kinds of the trace's collectives, or is nil if it has none.
func Moves(trace *mc.Trace) (kinds []string) {
	for _, c := range trace.Collectives() {
		kinds = append(kinds, string(c.Kind))
	}
	return kinds
}

// Converted lists the trace's conversions as "op argument", or is nil if it has none.
func Converted(trace *mc.Trace) (names []string) {
	for _, c := range trace.Conversions() {
		names = append(names, c.Op+" "+c.Argument)
	}
	return names
}

// Holds requires t's global value and its placements, which are none for a dense tensor.
func Holds(t testing.TB, got *mc.Tensor, values []float64, placements ...mc.Placement) {
	t.Helper()
	require.NotNil(t, got)
	require.Equal(t, dist.Placements(placements).String(), dist.Placements(got.Placements()).String())
	require.Equal(t, values, Floats(got))
}

// Raises requires fn to raise an error of the given kind, whose message has each of the parts.
func Raises(t testing.TB, kind mc.ErrorKind, fn func(), parts ...string) {
	t.Helper()
	err := mc.Try(fn)
	require.ErrorIs(t, err, kind)
	for _, part := range parts {
		require.ErrorContains(t, err, part)
	}
}

// LiveHeap returns the bytes of the Go heap that are reachable. The second collection empties each sync.Pool.
func LiveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}
