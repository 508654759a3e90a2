package nn

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
)

// Replicate places each dense tensor on mesh, in place, and leaves the others as they are.
func Replicate(s *autograd.Scope, op string, tensors []*autograd.Tensor, mesh *dist.Mesh) {
	defer fault.Name(op)
	requireMesh(mesh)
	for _, t := range tensors {
		if spec := t.Spec(); !spec.IsDist() {
			s.Relocate(op, t, spec.ReplicatedOn(mesh))
		}
	}
}

// ShardBatch cuts axis 0 of x along a mesh dim. A 0-d x is replicated.
func ShardBatch(s *autograd.Scope, x *autograd.Tensor, mesh *dist.Mesh, meshDim string) *autograd.Tensor {
	const op = "shard_dataloader"
	defer fault.Name(op)
	requireMesh(mesh)
	spec := x.Spec()
	placements, dim := placementsOn(spec, mesh), mesh.Dim(meshDim)
	if spec.NDim() > 0 {
		placements = placements.With(dim, dist.Shard(0))
	}
	inner := s.Inner(op)
	defer inner.Close()
	return s.Alias(inner.MoveLike(x, spec.On(mesh, placements)))
}

// Adopt gives each target, in place, the value, dtype and layout of the source at its index.
// A failed call changes nothing.
func Adopt(s *autograd.Scope, targets []Named, sources []*autograd.Tensor) {
	const op = "shard_layer"
	defer fault.Name(op)
	first := map[*autograd.Tensor]int{}
	for i, target := range targets {
		have, spec := target.Tensor.Spec(), sources[i].Spec()
		if !have.Shape.Equal(spec.Shape) || have.DType.IsFloat() != spec.DType.IsFloat() {
			fault.Raise(fault.Value, "%s is %v %v, so it cannot become %v %v",
				target.Name, have.DType, have.Shape, spec.DType, spec.Shape)
		}
		if earlier, tied := first[target.Tensor]; tied && !sources[earlier].Spec().SameLayout(spec) {
			fault.Raise(fault.Value, "%s and %s are one tied parameter, but it is placed both as %v and as %v",
				targets[earlier].Name, target.Name, sources[earlier].Spec(), spec)
		}
		first[target.Tensor] = i
	}
	for i, target := range targets {
		spec := sources[i].Spec()
		spec = spec.On(spec.Mesh, spec.Placements.Reduced())
		s.Relocate(op, target.Tensor, spec)
		target.Tensor.Replace(s.Converted(op, sources[i], spec))
	}
}

func requireMesh(mesh *dist.Mesh) {
	if mesh == nil {
		fault.Raise(fault.Type, "the mesh is nil")
	}
}

// placementsOn returns spec's placements if it is on mesh, and otherwise replicates it.
func placementsOn(spec *dist.Spec, mesh *dist.Mesh) dist.Placements {
	if spec.Mesh.Equal(mesh) {
		return spec.Placements
	}
	return make(dist.Placements, mesh.NDim())
}
