package capi

// #include "meshcast.h"
import "C"

import (
	"slices"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/api"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

func meshOf(id C.mc_handle) *dist.Mesh { return handles.Get[*dist.Mesh](handles.ID(id), "a mesh") }

func specOf(id C.mc_handle) *dist.Spec { return handles.Tensor(handles.ID(id)).Spec() }

//export mc_mesh_describe
func mc_mesh_describe(mesh C.mc_handle, info *C.mc_mesh_info) (status C.mc_status) {
	defer report("mc_mesh_describe", &status)
	shape := meshOf(mesh).Shape()
	required("info", info).ndim = C.int32_t(len(shape))
	writeShape(info.shape[:], shape)
	return C.MC_OK
}

//export mc_mesh_ranks
func mc_mesh_ranks(mesh C.mc_handle, ranks, count *C.int64_t) (status C.mc_status) {
	defer report("mc_mesh_ranks", &status)
	fill("ranks", ranks, count, meshOf(mesh).Ranks(), func(rank int) C.int64_t { return C.int64_t(rank) })
	return C.MC_OK
}

//export mc_mesh_dim_name
func mc_mesh_dim_name(mesh C.mc_handle, dim C.int32_t, name *C.char, count *C.int64_t) (status C.mc_status) {
	defer report("mc_mesh_dim_name", &status)
	names := meshOf(mesh).DimNames()
	if dim < 0 || int(dim) >= len(names) {
		fault.Raise(fault.Index, "dim %d is out of range for a mesh with %d", dim, len(names))
	}
	fillText("name", name, count, names[dim])
	return C.MC_OK
}

//export mc_tensor_placements
func mc_tensor_placements(tensor C.mc_handle, placements *C.mc_value, count *C.int64_t) (status C.mc_status) {
	defer report("mc_tensor_placements", &status)
	fill("placements", (*handles.Packed)(unsafe.Pointer(placements)), count, specOf(tensor).Placements, handles.PackPlacement)
	return C.MC_OK
}

//export mc_tensor_shard
func mc_tensor_shard(scope, tensor C.mc_handle, rank C.int64_t, shard *C.mc_handle) (status C.mc_status) {
	defer report("mc_tensor_shard", &status)
	required("shard", shard)
	ranks, shards := handles.Scope(handles.ID(scope)).LocalShards(handles.Tensor(handles.ID(tensor)))
	defer autograd.ReleaseAll(shards)
	i := slices.Index(ranks, int(rank))
	if i < 0 {
		fault.Raise(fault.Value, "rank must be one of the tensor's in this process, %v, got %d", ranks, rank)
	}
	*shard = C.mc_handle(handles.Add(shards[i].Retain()))
	return C.MC_OK
}

//export mc_tensor_visualize
func mc_tensor_visualize(tensor C.mc_handle, text *C.char, count *C.int64_t) (status C.mc_status) {
	defer report("mc_tensor_visualize", &status)
	fillText("text", text, count, api.TensorVisualize(handles.Tensor(handles.ID(tensor))))
	return C.MC_OK
}
