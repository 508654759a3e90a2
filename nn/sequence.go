package nn

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
)

// CutSequence shards the last axis but one of x along a mesh dim. A pending sum there is reduce-scattered.
func CutSequence(s *autograd.Scope, x *autograd.Tensor, mesh *dist.Mesh, meshDim string) *autograd.Tensor {
	defer fault.Name(string(Sequence))
	spec := x.Spec()
	if spec.NDim() < 2 {
		return s.Alias(x)
	}
	mesh = stageOr(mesh, spec)
	if spec.IsDist() && !spec.Mesh.Equal(mesh) {
		fault.Raise(fault.Mesh, "the input is on mesh %v but the plan is for mesh %v; move it with dist.reshard",
			spec.Mesh, mesh)
	}
	inner := s.Inner(string(Sequence))
	defer inner.Close()
	return s.Alias(inner.MoveLike(x,
		spec.On(mesh, placementsOn(spec, mesh).With(mesh.Dim(meshDim), dist.Shard(spec.NDim()-2)))))
}

// stageOr returns the mesh of a value that is on a pipeline's stage of the given mesh, or else the given mesh.
func stageOr(mesh *dist.Mesh, spec *dist.Spec) *dist.Mesh {
	if mesh != nil && mesh.Equal(values.WholeOf(spec.Mesh)) {
		return spec.Mesh
	}
	return mesh
}

// GatherSequence undoes CutSequence. Layers that read the same x share one all-gather.
func GatherSequence(s *autograd.Scope, x *autograd.Tensor, mesh *dist.Mesh, meshDim string) *autograd.Tensor {
	spec, dim := x.Spec(), mesh.Dim(meshDim)
	mesh = stageOr(mesh, spec)
	if !spec.Mesh.Equal(mesh) || !spec.Placements[dim].IsShard() {
		return s.Alias(x)
	}
	inner := s.Inner(string(Sequence))
	defer inner.Close()
	return s.Alias(inner.MoveOnce(x, spec.On(mesh, spec.Placements.With(dim, dist.Replicate()))))
}
