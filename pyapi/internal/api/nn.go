package api

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/nn"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

type jsonNamed struct {
	Name   string
	Tensor handles.ID
}

func toNamed(entries []jsonNamed) []nn.Named {
	named := make([]nn.Named, len(entries))
	for i, e := range entries {
		named[i] = nn.Named{Name: e.Name, Tensor: handles.Tensor(e.Tensor)}
	}
	return named
}

func decodeNamed(text string) []nn.Named { return toNamed(decode[[]jsonNamed](text)) }

// NewParameter returns the id of a pinned leaf with the value and layout of data.
func NewParameter(scope, data int64, requiresGrad bool) (parameter int64, err error) {
	defer guard(&err)
	return handles.AddTensor(handles.Scope(scope).NewParameter(handles.Tensor(data), requiresGrad)), nil
}

// LinearWeights returns the ids of a new weight and bias. The second may be 0.
func LinearWeights(scope, in, out int64, withBias bool, dtype int64) (weights string, err error) {
	defer guard(&err)
	weight, bias := nn.LinearWeights(handles.Scope(scope), int(in), int(out), withBias, handles.DType(dtype))
	return encode(handles.AddTensors([]*autograd.Tensor{weight, bias})), nil
}

// EmbeddingWeight returns the id of a new table.
func EmbeddingWeight(scope, rows, width, dtype int64) (weight int64, err error) {
	defer guard(&err)
	return handles.AddTensor(nn.EmbeddingWeight(handles.Scope(scope), int(rows), int(width), handles.DType(dtype))), nil
}

// NormWeight returns the id of a new gain or bias.
func NormWeight(scope int64, layer, shape string, value float64, dtype int64) (weight int64, err error) {
	defer guard(&err)
	return handles.AddTensor(nn.NormWeight(handles.Scope(scope), layer, decode[[]int](shape), value, handles.DType(dtype))), nil
}

// CastTensors changes the dtype of floating-point leaves, in place.
func CastTensors(scope int64, tensors string, dtype int64) (ok bool, err error) {
	defer guard(&err)
	nn.Cast(handles.Scope(scope), decodeTensors(tensors), handles.DType(dtype))
	return true, nil
}

// LoadTensors fills named tensors from others, and returns the missing and the unexpected names.
// Those of the unnamed that are on meta are materialized with the rest.
func LoadTensors(scope int64, targets, unnamed, sources string, strict bool) (names string, err error) {
	defer guard(&err)
	missing, unexpected := nn.LoadBeside(handles.Scope(scope), decodeNamed(targets), decodeNamed(unnamed), decodeNamed(sources), strict)
	return encode([][]string{missing, unexpected}), nil
}

// ClipGradNorm scales the parameters' gradients, and returns the id of the norm that they had.
func ClipGradNorm(scope int64, parameters string, maxNorm, order float64, mustBeFinite bool) (norm int64, err error) {
	defer guard(&err)
	return handles.AddTensor(nn.ClipGrads(handles.Scope(scope), decodeTensors(parameters), maxNorm, order, mustBeFinite)), nil
}

// Parallelize applies a plan, and returns each module's duty.
func Parallelize(scope int64, modules string, mesh int64, meshDim, plan string) (duties string, err error) {
	defer guard(&err)
	var described []nn.Module
	for _, m := range decode[[]struct {
		Name, Kind string
		Parameters []jsonNamed
	}](modules) {
		described = append(described, nn.Module{Name: m.Name, Kind: m.Kind, Parameters: toNamed(m.Parameters)})
	}
	return encode(nn.Parallelize(handles.Scope(scope), described, meshOf(mesh), meshDim, decode[map[string]nn.Style](plan))), nil
}

// CutSequence returns the id of x, sharded along its sequence.
func CutSequence(scope, x, mesh int64, meshDim string) (cut int64, err error) {
	defer guard(&err)
	return handles.AddTensor(nn.CutSequence(handles.Scope(scope), handles.Tensor(x), meshOf(mesh), meshDim)), nil
}

// GatherSequence returns the id of x, whole along its sequence.
func GatherSequence(scope, x, mesh int64, meshDim string) (whole int64, err error) {
	defer guard(&err)
	return handles.AddTensor(nn.GatherSequence(handles.Scope(scope), handles.Tensor(x), meshOf(mesh), meshDim)), nil
}

// ShardBatch returns the id of x, sharded along axis 0.
func ShardBatch(scope, x, mesh int64, meshDim string) (cut int64, err error) {
	defer guard(&err)
	return handles.AddTensor(nn.ShardBatch(handles.Scope(scope), handles.Tensor(x), meshOf(mesh), meshDim)), nil
}

// ReplicateTensors places dense leaves on a mesh, in place.
func ReplicateTensors(scope int64, op, tensors string, mesh int64) (ok bool, err error) {
	defer guard(&err)
	nn.Replicate(handles.Scope(scope), op, decodeTensors(tensors), meshOf(mesh))
	return true, nil
}

// AdoptLayouts gives named leaves the values and layouts of other tensors, in place.
func AdoptLayouts(scope int64, targets, sources string) (ok bool, err error) {
	defer guard(&err)
	nn.Adopt(handles.Scope(scope), decodeNamed(targets), decodeTensors(sources))
	return true, nil
}

// FillTensor runs the named function of nn.init, which takes a and perhaps b.
func FillTensor(scope int64, op string, tensor int64, a, b float64) (ok bool, err error) {
	defer guard(&err)
	switch s, t := handles.Scope(scope), handles.Tensor(tensor); op {
	case "normal_":
		nn.FillNormal(s, t, a, b)
	case "uniform_":
		nn.FillUniform(s, t, a, b)
	default:
		nn.Fill(s, op, t, a)
	}
	return true, nil
}
