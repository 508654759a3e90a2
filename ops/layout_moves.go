package ops

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// Expansions and gradient formulas use these to say where their values go. They change nothing on dense tensors.

// settled reduces a pending sum, so that its parts are not reduced one by one later.
func settled(c *call, t *handle) *handle {
	if spec := t.Spec(); spec.IsPartial() {
		return op.Reshard(c, t, spec.Mesh, spec.Placements.Reduced())
	}
	return t
}

func placedLike(c *call, t, like *handle) *handle { return c.MoveLike(t, like.Spec()) }

// placedLikeButWhole is placedLike with no cut of one axis.
func placedLikeButWhole(c *call, t, like *handle, whole int) *handle {
	placements := mapShards(like.Spec().Placements, func(axis int) dist.Placement {
		if axis == whole {
			return dist.Replicate()
		}
		return dist.Shard(axis)
	})
	return c.MoveLike(t, t.Spec().On(like.Spec().Mesh, placements))
}

// blankLike returns zeros that take no memory, on the mesh and with the placements of like.
func blankLike(c *call, like *dist.Spec, dtype tensor.DType, shape tensor.Shape) *handle {
	return c.Uniform(dist.DenseSpec(dtype, shape).On(like.Mesh, like.Placements), 0)
}

// blankFor is blankLike with the shape of t, as ops see that.
func blankFor(c *call, t *handle, dtype tensor.DType) *handle {
	return blankLike(c, t.SeenSpec(), dtype, t.Spec().Shape)
}

// replicated gathers t, so that several steps can share one move.
func replicated(c *call, t *handle) *handle {
	if spec := t.Spec(); spec.IsDist() {
		return c.MoveLike(t, spec.ReplicatedOn(spec.Mesh))
	}
	return t
}

// needsPositions reports whether a slice in an advanced index must become an array. Ranks can look up the positions
// of an array that they hold, but cannot cut a slice between them.
func needsPositions(x *dist.Spec, slice term) bool {
	return x.IsSharded(slice.axis) && slice.span != wholeSpan(x.Shape[slice.axis])
}
