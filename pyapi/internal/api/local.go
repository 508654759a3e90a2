package api

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
	"github.com/meshcast/meshcast/tensor"
)

func decodeCount(text string, count int) []bridge.Arg {
	args := decodeArgs(text)
	if len(args) != count {
		fault.Raise(fault.Value, "malformed argument: %d values in place of %d", len(args), count)
	}
	return args
}

// TensorFromLocal returns the id of a tensor made of shards, which maps ranks to ids. The arguments are the mesh, the placements and the shape.
func TensorFromLocal(scope int64, shards, args string) (result int64, err error) {
	defer guard(&err)
	defer fault.Name("dtensor_from_local")
	layout, pieces := decodeCount(args, 3), map[int]*autograd.Tensor{}
	for rank, id := range decode[map[int]handles.ID](shards) {
		pieces[rank] = handles.Tensor(id)
	}
	var shape tensor.Shape
	if (&bridge.Param{Name: "shape", Kind: bridge.KindInts, Nullable: true}).Check(layout[2]); !layout[2].IsNone() {
		shape = layout[2].Ints()
	}
	return handles.AddTensor(handles.Scope(scope).FromLocal(pieces, layout[0], layout[1], shape)), nil
}

// RanksHere lists the ranks of a mesh that this process holds.
func RanksHere(mesh int64) (ranks string, err error) {
	defer guard(&err)
	here := []int{}
	for _, rank := range meshOf(mesh).Ranks() {
		if dist.ProcessOf(rank) == dist.ProcessIndex() {
			here = append(here, rank)
		}
	}
	return encode(here), nil
}

// TensorFromFunction returns the id of a new leaf with the value that a callback returns. The arguments are the mesh and the placements.
func TensorFromFunction(scope, callback int64, direct bool, args string) (result int64, err error) {
	defer guard(&err)
	layout := decodeCount(args, 2)
	return handles.AddTensor(handles.Scope(scope).FromFunction(requiredCallback(callback), direct, layout[0], layout[1])), nil
}

// ApplyLocalMap runs a callback on each rank's pieces, and returns its results' ids.
// The arguments are the lists of the inputs' and of the results' placements.
func ApplyLocalMap(scope, callback int64, inputNames, inputs, args string) (results string, err error) {
	defer guard(&err)
	lists := decodeCount(args, 2)
	m := autograd.LocalMap{Fn: requiredCallback(callback), Inputs: decode[[]string](inputNames), In: lists[0].Entries(), Out: lists[1].Entries()}
	return encode(handles.AddTensors(handles.Scope(scope).ApplyLocalMap(m, decodeTensors(inputs)))), nil
}

// Recompute runs a callback, which backward runs again in place of keeping what it saved.
func Recompute(scope, callback int64, inputs string) (ok bool, err error) {
	defer guard(&err)
	autograd.ReleaseAll(handles.Scope(scope).Recompute(requiredCallback(callback), decodeTensors(inputs)))
	return true, nil
}

// IsReadableHere reports whether this process has the tensor's whole value, so that reading it communicates nothing.
func IsReadableHere(tensor int64) (readable bool, err error) {
	defer guard(&err)
	v := handles.Tensor(tensor).Value()
	defer v.Release()
	return v.IsAtHand(), nil
}

// ReadHere returns the id of a dense tensor with the value of one that IsReadableHere.
func ReadHere(scope, tensor int64) (dense int64, err error) {
	defer guard(&err)
	defer fault.Name("repr")
	v := handles.Tensor(tensor).Value()
	defer v.Release()
	s := handles.Scope(scope)
	c := s.Context("repr")
	defer c.Stream.Close()
	return handles.AddTensor(s.FromDense(c.ReadAtHand(v))), nil
}
