package meshcast

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/dist/draw"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op/ref"
)

// Mesh is an N-dimensional grid of ranks.
//
// Methods:
//
//	Dim(name string) int
//	DimNames() []string
//	Equal(other *Mesh) bool
//	Key() string
//	LocalPositions() []int
//	NDim() int
//	Ranks() []int
//	Shape() []int
//	Size() int
//	Slice(dim, index int) *Mesh
//	String() string
type Mesh = dist.Mesh

// Placement says how a tensor lies along one mesh dim. Placements compare with ==.
//
// Methods:
//
//	Axis() int
//	IsPartial() bool
//	IsReplicate() bool
//	IsShard() bool
//	String() string
type Placement = dist.Placement

// NewMesh returns a mesh whose ranks count up from 0. Without names, its dims are d0, d1 and so on.
func NewMesh(shape []int, dimNames ...string) *Mesh {
	warnOutsideMain()
	return dist.NewMesh(shape, nil, dimNames)
}

// NewMeshOfRanks is NewMesh for the given ranks, in row-major order.
func NewMeshOfRanks(ranks, shape []int, dimNames ...string) *Mesh {
	warnOutsideMain()
	return dist.NewMesh(shape, append([]int{}, ranks...), dimNames)
}

// Replicate gives every rank the whole tensor.
func Replicate() Placement { return dist.Replicate() }

// Shard cuts an axis of length n over k ranks into chunks of ceil(n/k), the last ones short or empty.
func Shard(axis int) Placement { return dist.Shard(axis) }

// Partial gives every rank an addend of the tensor.
func Partial() Placement { return dist.Partial() }

// Distribute returns a copy of t on a mesh, with a placement for each mesh dim.
// The copy is a new leaf, which requires a gradient if t does.
func (t *Tensor) Distribute(mesh *Mesh, placements ...Placement) *Tensor {
	placed := apply(ref.ShardTensor, nil, t, mesh, placements)
	placed.SetRequiresGrad(t.RequiresGrad())
	return placed
}

// Reshard returns t with another layout, on its own mesh or another. Gradients flow through it.
func (t *Tensor) Reshard(mesh *Mesh, placements ...Placement) *Tensor {
	return apply(ref.Reshard, nil, t, mesh, placements)
}

// IsDist reports whether t is on a mesh.
func (t *Tensor) IsDist() bool { return t.inner().Spec().IsDist() }

// Mesh returns t's mesh, or nil if it is dense.
func (t *Tensor) Mesh() *Mesh { return t.inner().Spec().Mesh }

// Placements returns t's placement on each mesh dim, or nil if it is dense.
func (t *Tensor) Placements() []Placement { return slices.Clone(t.inner().Spec().Placements) }

// LocalShards returns the piece of t on each of this process's ranks, dense and detached.
func (t *Tensor) LocalShards() map[int]*Tensor {
	ranks, shards := t.inner().Scope().LocalShards(t.inner())
	byRank := make(map[int]*Tensor, len(ranks))
	for i, rank := range ranks {
		byRank[rank] = (*Tensor)(shards[i])
	}
	return byRank
}

// Drawing shows which rank holds which block of a tensor. Print it, or embed its HTML.
//
// Methods:
//
//	HTML() string
//	String() string
type Drawing = draw.Drawing

// Visualize draws t's layout. It never communicates.
func (t *Tensor) Visualize() Drawing { return draw.New(t.inner().Spec()) }

// FromLocal returns the tensor whose pieces are the given dense ones, by rank. A process uses those of its
// own ranks. Pieces that break the chunk rule, and replicas that differ, are refused. Gradients flow through it.
func FromLocal(shards map[int]*Tensor, mesh *Mesh, placements ...Placement) *Tensor {
	pieces, all := map[int]*autograd.Tensor{}, []*Tensor{}
	for rank, t := range shards {
		pieces[rank] = t.inner()
		all = append(all, t)
	}
	return (*Tensor)(scopeOf(all...).FromLocal(pieces, bridge.Pack(mesh), bridge.Pack(placements), nil))
}

// LocalMap is a function on each rank's dense pieces. Pending sums are reduced first. Fn must not
// close over a tensor that requires a gradient, nor draw from the default generator.
type LocalMap struct {
	Fn func(pieces []*Tensor) []*Tensor
	// In, if set, has for each input the placements that it is given first, or nil.
	In [][]Placement
	// Out has the placements of each result.
	Out [][]Placement
}

// Apply runs Fn once for each of this process's ranks, and returns the tensors that its results are pieces of.
func (m LocalMap) Apply(inputs ...*Tensor) []*Tensor {
	if m.Fn == nil {
		panic(&Error{Kind: fault.Type, Op: "local_map", Message: "Fn must be set"})
	}
	in := make([]bridge.Arg, len(m.In))
	for i, placements := range m.In {
		if placements != nil {
			in[i] = bridge.Pack(placements)
		}
	}
	mapped := autograd.LocalMap{
		Fn: callback(m.Fn), Inputs: numberedInputs(len(inputs)), In: in, Out: bridge.Pack(m.Out).Entries(),
	}
	return fromInner(scopeOf(inputs...).ApplyLocalMap(mapped, toInner(inputs)))
}
