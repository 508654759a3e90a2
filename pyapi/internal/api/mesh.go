// Meshes and layouts

package api

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/dist/draw"
)

// MeshNew makes a mesh. Without ranks they count up from 0, and without names those are d0, d1 and so on.
func MeshNew(shape []int, ranks OptionalList[int], names OptionalList[string]) (mesh Mesh) {
	return dist.NewMesh(shape, ranks, names)
}

// Grid is all that there is to a mesh. Its ranks are in row-major order.
type Grid struct {
	Shape, Ranks []int
	Names        []string
}

// MeshGrid describes a mesh.
func MeshGrid(mesh Mesh) (grid Grid) { return Grid{mesh.Shape(), mesh.Ranks(), mesh.DimNames()} }

// MeshDim gives the index of the mesh dim with a name.
func MeshDim(mesh Mesh, name string) (dim int) { return mesh.Dim(name) }

// MeshSlice gives the ranks at one index of a mesh dim, as a mesh without that dim.
func MeshSlice(mesh Mesh, dim, index int) (part Mesh) { return mesh.Slice(dim, index) }

// MeshRanksHere lists the ranks of a mesh that this process holds.
func MeshRanksHere(mesh Mesh) (ranks []int) {
	for _, rank := range mesh.Ranks() {
		if dist.ProcessOf(rank) == dist.ProcessIndex() {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// TensorMesh gives the tensor's mesh, or none if it is dense.
func TensorMesh(tensor Tensor) (mesh OptionalMesh) { return tensor.Spec().Mesh }

// PlacementKind says how a tensor lies along one mesh dim.
type PlacementKind int32

// The kinds of placement.
const (
	PlacementReplicate PlacementKind = iota
	PlacementShard
	PlacementPartial
)

// Placement is a kind, and for a shard, the axis that is cut.
type Placement struct {
	Kind PlacementKind
	Axis int
}

func placementOf(p dist.Placement) Placement {
	switch {
	case p.IsShard():
		return Placement{PlacementShard, p.Axis()}
	case p.IsPartial():
		return Placement{Kind: PlacementPartial}
	default:
		return Placement{Kind: PlacementReplicate}
	}
}

// TensorPlacements gives a placement for each mesh dim, and none for a dense tensor.
func TensorPlacements(tensor Tensor) (placements []Placement) {
	return each(tensor.Spec().Placements, placementOf)
}

// RankShard is the dense piece of a tensor that one rank holds.
type RankShard struct {
	Rank  int
	Piece Tensor
}

// TensorShards gives the piece on each of this process's ranks, detached.
func TensorShards(scope Scope, tensor Tensor) (shards []RankShard) {
	ranks, pieces := scope.LocalShards(tensor)
	for i, piece := range pieces {
		piece.MarkViewOf(tensor)
		shards = append(shards, RankShard{ranks[i], piece})
	}
	return shards
}

// TensorVisualize draws which rank holds what.
func TensorVisualize(tensor Tensor) (text string) { return draw.New(tensor.Spec()).String() }

// TensorVisualizeHTML draws the same in HTML.
func TensorVisualizeHTML(tensor Tensor) (html string) { return draw.New(tensor.Spec()).HTML() }
