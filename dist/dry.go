package dist

import (
	"cmp"

	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/pool"
)

// firstLength returns the part of an axis that the first rank has.
func (s *Spec) firstLength(axis int) int {
	n := s.Shape[axis]
	for dim, p := range s.Placements {
		if p.sharded && p.axis == axis {
			n = (n + s.Mesh.shape[dim] - 1) / s.Mesh.shape[dim]
		}
	}
	return n
}

func (s *Spec) firstSize() int {
	size := 1
	for axis := range s.Shape {
		size *= s.firstLength(axis)
	}
	return size
}

// firstBytes is largestShardBytes without making a box.
func (s *Spec) firstBytes() int { return s.firstSize() * s.stored().Size() }

func (s *Spec) spread() (spread dry.Spread) {
	for dim, p := range s.Placements {
		spread.Shape = s.Mesh.shape
		if !p.IsReplicate() {
			spread.Cut |= 1 << dim
		}
	}
	if s.Mesh != nil && s.Mesh.whole != nil {
		spread.Stage = 1 + s.Mesh.ranks[0]
	}
	return spread
}

// dryRoom is roomFor in a dry run, which leaves the ledger alone.
func dryRoom(log *dry.Log, spec *Spec) *room {
	bytes := spec.firstBytes()
	if bytes < pool.MinBytes {
		bytes = 0
	}
	if !spec.IsDist() {
		return &room{buffer: log.Make(bytes, nil)}
	}
	return &room{buffer: log.Make(bytes, spec.Mesh.ranks)}
}

// expect tells a dry run more of the next collective than a trace hears. With no dim, all the mesh takes part.
func expect(from, to *Spec, meshDim string, bytes int) {
	log := dry.Current()
	if log == nil {
		return
	}
	mesh := to.Mesh
	if mesh == nil {
		mesh = from.Mesh
	}
	log.Next = dry.Collective{Ranks: mesh.Size(), Stride: 1, From: from.spread(), To: to.spread()}
	log.Next.Reads, log.Next.Writes = min(bytes, from.firstBytes()), to.firstBytes()
	for dim, name := range mesh.names {
		if name == meshDim {
			// A stage's ranks are as far apart as they are on the whole mesh.
			log.Next.Ranks, log.Next.Stride = mesh.shape[dim], cmp.Or(mesh.whole, mesh).stride(dim)
		}
	}
}

// Absent returns a meta value that takes the memory of a spec.
// It keeps v's pending sum and its unrounded one, if v is given.
func (m machinery) Absent(spec *Spec, v *Value) *Value {
	twin := absentValue(spec, roomFor(spec))
	if v != nil && v.unrounded != nil {
		twin.unrounded = m.Absent(v.unrounded.Spec, nil)
	}
	if v != nil && v.sum != nil {
		twin.sum = m.Absent(v.sum.Spec, nil)
	}
	return twin
}

// Access returns the first rank's part of a value in a dry run.
func (machinery) Access(log *dry.Log, v *Value) dry.Access {
	access := dry.Access{Bytes: v.Spec.firstBytes()}
	if v.absent == nil || v.absent.room == nil || !v.absent.room.buffer.In(log) {
		// What has no buffer is tiny, or one element repeated.
		return dry.Access{Bytes: min(access.Bytes, pool.MinBytes)}
	}
	access.Buffer = v.absent.room.buffer
	if access.Buffer.Bytes > 0 {
		access.Bytes = min(access.Bytes, access.Buffer.Bytes)
	}
	return access
}

// MarkUse says what a value's buffers are for.
func (m machinery) MarkUse(log *dry.Log, v *Value, use dry.Use) {
	for _, each := range []*Value{v, v.unrounded, v.sum} {
		if each == nil {
			continue
		}
		if buffer := m.Access(log, each).Buffer; buffer != nil {
			buffer.Use = use
		}
	}
}

// ShareOf returns the first rank's part of the work on some tensors, and where the ranks' work differs.
func (machinery) ShareOf(specs []*Spec) (share float64, spread dry.Spread) {
	share = 1
	var counted uint32
	for _, spec := range specs {
		if spec == nil || !spec.IsDist() {
			continue
		}
		own := spec.spread()
		spread = dry.Spread{Shape: own.Shape, Cut: spread.Cut | own.Cut, Stage: own.Stage}
		for dim, p := range spec.Placements {
			if !p.sharded || counted&(1<<dim) != 0 || spec.Shape[p.axis] == 0 {
				continue
			}
			n, ranks := spec.Shape[p.axis], spec.Mesh.shape[dim]
			counted |= 1 << dim
			share *= float64((n+ranks-1)/ranks) / float64(n)
		}
	}
	return share, spread
}

// FirstBytes returns the size of the first rank's shard, which is the largest.
func (machinery) FirstBytes(spec *Spec) int { return spec.firstBytes() }

// KnownSum returns the layout to which a pending sum has been reduced, or nil.
func (machinery) KnownSum(v *Value) *Spec {
	sum := v.reducedSoFar()
	defer sum.Release()
	if sum == v {
		return nil
	}
	return sum.Spec
}
