package api

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

type jsonMesh struct {
	Shape, Ranks []int
	Names        []string
}

func describeMesh(m *dist.Mesh) string { return encode(jsonMesh{m.Shape(), m.Ranks(), m.DimNames()}) }

func meshOf(id int64) *dist.Mesh { return handles.Get[*dist.Mesh](id, "a mesh") }

// NewMesh returns the id of a mesh, from its Shape, Ranks and Names.
func NewMesh(description string) (mesh int64, err error) {
	defer guard(&err)
	m := decode[jsonMesh](description)
	return handles.Add(dist.NewMesh(m.Shape, m.Ranks, m.Names)), nil
}

// DescribeMesh returns a mesh as NewMesh takes it.
func DescribeMesh(mesh int64) (description string, err error) {
	defer guard(&err)
	return describeMesh(meshOf(mesh)), nil
}

// MeshDim returns the index of the mesh dim with the given name.
func MeshDim(mesh int64, name string) (dim int, err error) {
	defer guard(&err)
	defer fault.Name("ProcessMesh")
	return meshOf(mesh).Dim(name), nil
}

// SliceMesh describes the ranks at one index of a mesh dim.
func SliceMesh(mesh int64, dim, index int64) (description string, err error) {
	defer guard(&err)
	defer fault.Name("ProcessMesh")
	return describeMesh(meshOf(mesh).Slice(int(dim), int(index))), nil
}

// TensorMesh describes a tensor's mesh, or is empty for a dense tensor.
func TensorMesh(tensor int64) (description string, err error) {
	defer guard(&err)
	if mesh := handles.Tensor(tensor).Spec().Mesh; mesh != nil {
		description = describeMesh(mesh)
	}
	return description, nil
}

// TensorPlacements returns a kind and an axis for each mesh dim, or null for a dense tensor.
func TensorPlacements(tensor int64) (placements string, err error) {
	defer guard(&err)
	var pairs [][2]int
	for _, p := range handles.Tensor(tensor).Spec().Placements {
		pairs = append(pairs, [2]int{int(handles.PackPlacement(p).Kind), p.Axis()})
	}
	return encode(pairs), nil
}

// LocalShards returns this process's Ranks, and the ids of their Shards of a tensor.
func LocalShards(scope, tensor int64) (shards string, err error) {
	defer guard(&err)
	ranks, pieces := handles.Scope(scope).LocalShards(handles.Tensor(tensor))
	for _, piece := range pieces {
		piece.MarkViewOf(handles.Tensor(tensor))
	}
	return encode(map[string]any{"Ranks": ranks, "Shards": handles.AddTensors(pieces)}), nil
}
