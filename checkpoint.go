package meshcast

import (
	"maps"
	"reflect"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/gostate"
)

// State is what a checkpoint holds: tensors, generators, modules, optimizers and plain
// values, in maps with string or integer keys, slices, structs and pointers. A pointer to a
// struct that has tensors is a Module, of which only the tensors count.
type State = map[string]any

var states = gostate.Types{
	Models:    &walker,
	Generator: reflect.TypeFor[*Generator](),
	Optimizer: reflect.TypeFor[*Optimizer](),
	Layer:     reflect.TypeFor[follower](),
}

// SaveState writes a checkpoint into a folder, where it replaces any old one whole or
// not at all. The default generator's position is saved too. Every process must call it.
func SaveState(state State, path string, options ...ScopeOption) error {
	return Try(func() { states.Save(NewScope(options...).inner(), state, path) })
}

// LoadOption is a choice of LoadState.
type LoadOption struct{ random checkpoint.Random }

// RestoreRandom says whether LoadState restores the default generator. Without
// it, that happens if the state takes every top-level key that holds tensors.
func RestoreRandom(restore bool) LoadOption {
	if restore {
		return LoadOption{checkpoint.RandomRestored}
	}
	return LoadOption{checkpoint.RandomKept}
}

// LoadState fills state in place. Tensors keep their layouts, and a plain value keeps its Go
// type, so give a pointer or read the map again. A failed load changes nothing, and if nothing
// was saved at path, the error is an fs.ErrNotExist. Every process must call it.
func LoadState(state State, path string, options ...LoadOption) error {
	random := checkpoint.RandomIfResuming
	for _, option := range options {
		random = option.random
	}
	return Try(func() { states.Load(state, path, random) })
}

// SaveOption is a choice of Save.
type SaveOption struct{ set func(*checkpoint.Options) }

// Metadata has Save put the strings in each file's header.
func Metadata(metadata map[string]string) SaveOption {
	return SaveOption{func(o *checkpoint.Options) { o.Metadata = metadata }}
}

// MaxShardBytes has Save write a model folder whose files each hold at most n bytes of data, or one tensor.
func MaxShardBytes(n int) SaveOption {
	return SaveOption{func(o *checkpoint.Options) {
		o.MaxShardBytes = n
		if n < 1 {
			fault.Raise(fault.Value, "MaxShardBytes must be positive, got %d", n)
		}
	}}
}

// Save writes the tensors as one safetensors file or, if path is a folder or ends in a separator,
// as a Hugging Face model folder. If any is distributed, every process must call it.
func Save(tensors map[string]*Tensor, path string, options ...SaveOption) error {
	return Try(func() {
		defer fault.Name("save")
		var chosen checkpoint.Options
		for _, option := range options {
			option.set(&chosen)
		}
		var named []checkpoint.Named
		var all []*Tensor
		for _, name := range slices.Sorted(maps.Keys(tensors)) {
			if tensors[name] == nil {
				fault.Raise(fault.Type, "the tensor %q is nil", name)
			}
			named = append(named, checkpoint.Named{Name: name, Tensor: tensors[name].inner()})
			all = append(all, tensors[name])
		}
		checkpoint.Save(scopeOf(all...), named, path, chosen)
	})
}

// Load returns the tensors of a safetensors file or a Hugging Face model folder. They are dense,
// and on the default device, or on the CPU if that is Meta.
func Load(path string) (tensors map[string]*Tensor, err error) {
	err = Try(func() {
		loaded := checkpoint.Load(autograd.Default, path)
		tensors = make(map[string]*Tensor, len(loaded))
		for _, t := range loaded {
			tensors[t.Name] = (*Tensor)(t.Tensor)
		}
	})
	return tensors, err
}
