package dist

import (
	"fmt"
	"hash/maphash"
	"slices"
	"sync/atomic"
	"unique"

	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/tensor"
)

// anyStages keeps programs without pipelines from looking for their meshes.
var anyStages atomic.Bool

// StageMesh returns the ranks at one index of a mesh dim, which it keeps,
// so that placements mean the same on both meshes.
// It remembers the whole mesh.
func (machinery) StageMesh(whole *Mesh, dim, index int) *Mesh {
	m := NewMesh(whole.shape.With(dim, 1), whole.Slice(dim, index).ranks, whole.names)
	m.whole, m.identity = whole, unique.Make(m.Key()+" of "+whole.Key())
	m.hash = maphash.String(hashSeed, m.Key())
	anyStages.Store(true)
	return m
}

// AnyStages reports whether StageMesh has been called.
func (machinery) AnyStages() bool { return anyStages.Load() }

// WholeOf returns the mesh that one from StageMesh was cut from, and nil for any other.
func (machinery) WholeOf(m *Mesh) *Mesh {
	if m == nil {
		return nil
	}
	return m.whole
}

// Imagine returns a mesh for meta values, whose ranks no process has to hold.
func (machinery) Imagine(shape ...int) *Mesh {
	names := make([]string, len(shape))
	for dim := range names {
		names[dim] = fmt.Sprint("imagined ", dim)
	}
	return newMesh(shape, nil, names, false)
}

// Every process has each 0-d value, which takes a broadcast that would stall a pipeline. So while one runs, a new
// 0-d value on a stage's mesh is confined to that, and the other processes have a placeholder until it is published.
var confining atomic.Bool

// Confine starts or ends that, and returns how it was.
func (machinery) Confine(on bool) (before bool) { return confining.Swap(on && job.Here.Count > 1) }

// IsConfining reports whether new values are confined.
func (machinery) IsConfining() bool { return confining.Load() }

func confines(spec *Spec) bool {
	return len(spec.Shape) == 0 && spec.Mesh != nil && spec.Mesh.whole != nil && confining.Load()
}

// IsConfined reports whether v must be published before it is used off its mesh, or after the pipeline has run.
func (machinery) IsConfined(v *Value) bool { return v.confined }

// Publish returns v, which the caller holds, with its value in every process.
func (machinery) Publish(c *Context, v *Value) *Value { return c.publish(v) }

func (c *Context) publish(v *Value) *Value {
	if !v.confined {
		return v.Retain()
	}
	spec := v.Spec.ReplicatedOn(v.Spec.Mesh)
	published := whole(spec, c.broadcast(spec, v.everywhere(), v.origin.Load()))
	published.device = v.device
	published.inherit(v).confined = false
	return published
}

// placeholder is safe to divide by.
func placeholder(spec *Spec) tensor.Dense { return tensor.IntScalar(1).Dense(spec.DType) }

// AreOfOnePipeline reports whether each of two meshes is a stage of one mesh, or is that mesh,
// and one at least is a stage.
func (machinery) AreOfOnePipeline(a, b *Mesh) bool {
	if a.whole == nil {
		a, b = b, a
	}
	isInside := func(rank int) bool { return slices.Contains(a.whole.ranks, rank) }
	return a.whole != nil && (b.Equal(a.whole) || b.shape.Equal(a.shape) && isInside(b.ranks[0]))
}
