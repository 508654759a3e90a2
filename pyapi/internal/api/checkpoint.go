// Checkpoints. Every process must call the functions that save, load and confirm

package api

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
)

// StateKind is the type of one value of a state. A refused value is one that cannot be saved, and its text says why.
type StateKind int32

// The kinds of value.
const (
	StateDict StateKind = iota
	StateList
	StateTuple
	StateTensor
	StateGenerator
	StateNone
	StateBool
	StateInt
	StateFloat
	StateStr
	StateBytes
	StateRefused
)

var nodeTypes = []string{
	StateDict: checkpoint.Dict, StateList: checkpoint.List, StateTuple: checkpoint.Tuple,
	StateTensor: checkpoint.Tensor, StateGenerator: checkpoint.Generator,
	StateNone: checkpoint.None, StateBool: checkpoint.Bool, StateInt: checkpoint.Int, StateFloat: checkpoint.Float,
	StateStr: checkpoint.String, StateBytes: checkpoint.Bytes, StateRefused: checkpoint.Refused,
}

// State is a tree of values to save, or to load into.
type State struct {
	Kind StateKind
	// Text spells a plain value, as docs/checkpoint-format.md says. A dict whose text is "whole" loads only if the keys are the same.
	Text string
	// Key is set on the items of a dict, and is a string or an integer.
	Key       *State
	Items     []State
	Tensor    OptionalTensor
	Generator OptionalGenerator
	// ScalarType names the dtype of a number that was a NumPy scalar.
	ScalarType string
}

func forCheckpoint(root State) (state checkpoint.State) {
	var convert func(State) *checkpoint.Node
	convert = func(value State) *checkpoint.Node {
		if (value.Kind == StateTensor) != (value.Tensor != nil) || (value.Kind == StateGenerator) != (value.Generator != nil) {
			fault.Raise(fault.Value, "a value of a state must have a tensor or a generator just if that is its kind")
		}
		node := &checkpoint.Node{Type: nodeTypes[value.Kind], Value: value.Text, DType: value.ScalarType}
		switch value.Kind {
		case StateTensor:
			node.Value, state.Tensors = strconv.Itoa(len(state.Tensors)), append(state.Tensors, value.Tensor)
		case StateGenerator:
			node.Value, state.Generators = strconv.Itoa(len(state.Generators)), append(state.Generators, value.Generator)
		}
		if value.Key != nil {
			node.Key = convert(*value.Key)
		}
		node.Items = each(value.Items, convert)
		return node
	}
	state.Root = convert(root)
	return state
}

func plainValues(node *checkpoint.Node) State {
	value := State{Kind: StateKind(slices.Index(nodeTypes, node.Type)), ScalarType: node.DType, Items: each(node.Items, plainValues)}
	if value.Kind != StateTensor && value.Kind != StateGenerator {
		value.Text = node.Value
	}
	if node.Key != nil {
		value.Key = new(plainValues(node.Key))
	}
	return value
}

// CheckpointSave writes a state, and the default generator's position, into a folder.
// It replaces any old checkpoint there whole or not at all.
func CheckpointSave(scope Scope, state State, path Path) {
	checkpoint.SaveState(scope, forCheckpoint(state), path)
}

// RandomChoice says whether a load also restores the default generator. A load is resuming if the state takes every
// top-level key that holds tensors.
type RandomChoice int32

// The choices, in checkpoint's order.
const (
	RandomIfResuming RandomChoice = iota
	RandomRestored
	RandomKept
)

// CheckpointLoad reads and verifies what a state needs, in the layouts that it has now, and changes nothing.
func CheckpointLoad(scope Scope, state State, path Path, choice RandomChoice) (loaded Loaded) {
	return checkpoint.LoadState(scope, forCheckpoint(state), path, checkpoint.Random(choice))
}

// CheckpointOutline gives the tree that a checkpoint holds, and reads no tensor. In place of one, it has its
// shape as the items and, like "[2,3]", as the text, and its dtype as the scalar type. One process may call it alone.
func CheckpointOutline(path Path) (state State) {
	root, describe := checkpoint.Internal(friend.Key{}).Outline(path)
	var outline func(node *checkpoint.Node) State
	outline = func(node *checkpoint.Node) State {
		value := plainValues(&checkpoint.Node{Key: node.Key, Type: node.Type, Value: node.Value, DType: node.DType})
		if value.Items = each(node.Items, outline); value.Kind == StateTensor {
			dtype, shape := describe(node)
			value.ScalarType, value.Text = dtype, strings.ReplaceAll(fmt.Sprint(shape), " ", ",")
			value.Items = each(shape, func(length int) State { return plainOf(&length) })
		}
		return value
	}
	return outline(root)
}

// LoadedPlace puts the loaded values in the state's tensors and generators or, with false, puts their own back.
func LoadedPlace(loaded Loaded, placed bool) { loaded.Place(placed) }

// LoadedValues gives the state's tree with the checkpoint's plain values, and no handles.
func LoadedValues(loaded Loaded) (state State) { return plainValues(loaded.Root) }

// CheckpointConfirm fails in every process if any gives a problem that it had with those values.
func CheckpointConfirm(scope Scope, path Path, problem string) {
	checkpoint.Confirm(scope, path, problem)
}

// CheckpointInspect describes a checkpoint, a model folder or a safetensors file, and reads no tensor.
func CheckpointInspect(path Path) (text string) { return checkpoint.Inspect(path) }

// CheckpointVerify reads all of one, and says what it checked.
func CheckpointVerify(scope Scope, path Path) (text string) { return checkpoint.Verify(scope, path) }

// CheckpointMerge writes its tensors, or those under a key, as one safetensors file, and says what it wrote.
func CheckpointMerge(scope Scope, path, output Path, key string) (text string) {
	return checkpoint.Merge(scope, path, output, key)
}
