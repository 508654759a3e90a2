package api

import (
	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// SaveFile writes a safetensors file or a model folder. The path is in hex.
func SaveFile(scope int64, names, tensors, path, metadata string, maxShardBytes int64) (ok bool, err error) {
	defer guard(&err)
	keys, values := decode[[]string](names), decode[[]handles.ID](tensors)
	if len(keys) != len(values) {
		fault.Raise(fault.Value, "got %d names for %d tensors", len(keys), len(values))
	}
	named := make([]checkpoint.Named, len(keys))
	for i, name := range keys {
		named[i] = checkpoint.Named{Name: name, Tensor: handles.Tensor(values[i])}
	}
	options := checkpoint.Options{Metadata: decode[map[string]string](metadata), MaxShardBytes: int(maxShardBytes)}
	checkpoint.Save(handles.Scope(scope), named, decodePath(path), options)
	return true, nil
}

// LoadFile returns the id of each tensor of a file or a folder, by name. The path is in hex.
func LoadFile(scope int64, path string) (tensors string, err error) {
	defer guard(&err)
	ids := map[string]handles.ID{}
	for _, t := range checkpoint.Load(handles.Scope(scope), decodePath(path)) {
		ids[t.Name] = handles.AddTensor(t.Tensor)
	}
	return encode(ids), nil
}
