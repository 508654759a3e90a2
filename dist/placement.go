package dist

import (
	"slices"
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// Placement says how a value lies along one mesh dim. The zero Placement is Replicate.
type Placement struct {
	sharded, partial bool
	// reduction combines the parts of a partial value. Only inside an op is it anything but a sum.
	reduction tensor.Reduction
	axis      int
}

// Replicate gives every rank the whole value.
func Replicate() Placement { return Placement{} }

// Shard cuts an axis of length n over k ranks into chunks of ceil(n/k), the last ones short or empty.
func Shard(axis int) Placement { return Placement{sharded: true, axis: axis} }

// Partial gives every rank an addend of the value.
func Partial() Placement { return Placement{partial: true} }

// IsReplicate reports whether p is Replicate.
func (p Placement) IsReplicate() bool { return p == Placement{} }

// IsPartial reports whether p is Partial.
func (p Placement) IsPartial() bool { return p.partial }

// IsShard reports whether p is a Shard.
func (p Placement) IsShard() bool { return p.sharded }

// Axis returns the axis that a Shard cuts.
func (p Placement) Axis() int { return p.axis }

func (p Placement) String() string {
	switch {
	case p.sharded:
		return "Shard(" + strconv.Itoa(p.axis) + ")"
	case p.partial:
		return "Partial()"
	default:
		return "Replicate()"
	}
}

// Placements has one entry for each mesh dim. They are shared, so never change them.
type Placements []Placement

func (ps Placements) String() string {
	parts := make([]string, len(ps))
	for i, p := range ps {
		parts[i] = p.String()
	}
	return "[" + strings.Join(parts, ", ") + "]"
}

// With returns a copy in which one mesh dim has placement p.
func (ps Placements) With(dim int, p Placement) Placements {
	changed := slices.Clone(ps)
	changed[dim] = p
	return changed
}

// Reduced returns a copy with Replicate in place of each Partial.
func (ps Placements) Reduced() Placements {
	reduced := slices.Clone(ps)
	for dim := range reduced {
		if reduced[dim].partial {
			reduced[dim] = Replicate()
		}
	}
	return reduced
}

// Resolve checks a user's placements for a mesh and a shape, and returns them without negative axes.
func (ps Placements) Resolve(mesh *Mesh, shape tensor.Shape) Placements {
	if len(ps) != mesh.NDim() {
		fault.Raise(fault.Value, "placements must have one entry for each of the %d dims of mesh %v, got %v",
			mesh.NDim(), mesh, ps)
	}
	resolved := slices.Clone(ps)
	for dim, p := range ps {
		if p.sharded && (p.axis < -len(shape) || p.axis >= len(shape)) {
			fault.Raise(fault.Value, "placements has %v, but the tensor of shape %v has no axis %d", p, shape, p.axis)
		}
		if p.axis < 0 {
			resolved[dim].axis += len(shape)
		}
	}
	return resolved
}
