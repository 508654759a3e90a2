package api

import (
	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

func decodeState(tree, tensors, generators string) checkpoint.State {
	state := checkpoint.State{Root: decode[*checkpoint.Node](tree)}
	for _, id := range decode[[]handles.ID](tensors) {
		state.Tensors = append(state.Tensors, handles.Tensor(id))
	}
	for _, id := range decode[[]handles.ID](generators) {
		state.Generators = append(state.Generators, generatorOf(id))
	}
	return state
}

func loadedOf(id int64) *checkpoint.Loaded {
	return handles.Get[*checkpoint.Loaded](id, "a loaded checkpoint")
}

// SaveState writes a checkpoint. The tree refers to tensors and generators by their positions in the lists.
func SaveState(scope int64, tree, tensors, generators, path string) (ok bool, err error) {
	defer guard(&err)
	checkpoint.SaveState(handles.Scope(scope), decodeState(tree, tensors, generators), decodePath(path))
	return true, nil
}

// LoadState reads and verifies a checkpoint, changes nothing, and returns an id for PlaceLoaded.
func LoadState(scope int64, tree, tensors, generators, path string, random int64) (loaded int64, err error) {
	defer guard(&err)
	state := decodeState(tree, tensors, generators)
	return handles.Add(checkpoint.LoadState(handles.Scope(scope), state, decodePath(path), checkpoint.Random(random))), nil
}

// LoadedTree returns the state's tree with the checkpoint's plain values.
func LoadedTree(loaded int64) (tree string, err error) {
	defer guard(&err)
	return encode(loadedOf(loaded).Root), nil
}

// PlaceLoaded puts the loaded tensors and generators in the state or, with false, puts its own back.
func PlaceLoaded(loaded int64, placed bool) (ok bool, err error) {
	defer guard(&err)
	loadedOf(loaded).Place(placed)
	return true, nil
}

// ConfirmLoad raises the first problem that any process gives. The problem is a JSON string.
func ConfirmLoad(scope int64, path, problem string) (ok bool, err error) {
	defer guard(&err)
	checkpoint.Confirm(handles.Scope(scope), decodePath(path), decode[string](problem))
	return true, nil
}

// InspectCheckpoint describes a checkpoint, a model folder or a safetensors file.
func InspectCheckpoint(path string) (text string, err error) {
	defer guard(&err)
	return checkpoint.Inspect(decodePath(path)), nil
}

// VerifyCheckpoint reads all of one, and says what it checked.
func VerifyCheckpoint(scope int64, path string) (text string, err error) {
	defer guard(&err)
	return checkpoint.Verify(handles.Scope(scope), decodePath(path)), nil
}

// MergeCheckpoint writes its tensors, or those under a key, as one safetensors file.
func MergeCheckpoint(scope int64, path, output, key string) (text string, err error) {
	defer guard(&err)
	return checkpoint.Merge(handles.Scope(scope), decodePath(path), decodePath(output), key), nil
}
