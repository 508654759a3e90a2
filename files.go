package meshcast

import (
	"maps"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/internal/fault"
)

// The kinds of Error that files cause.
const (
	// ErrCheckpoint is a file that is missing or damaged, or does not fit what it is loaded into.
	ErrCheckpoint = fault.Checkpoint
	// ErrOS is a read or a write that the operating system refused.
	ErrOS = fault.OS
)

// SaveOption is a choice of Save.
type SaveOption struct{ set func(*checkpoint.Options) }

// Metadata has Save put the strings in each file's header.
func Metadata(metadata map[string]string) SaveOption {
	return SaveOption{func(o *checkpoint.Options) { o.Metadata = metadata }}
}

// MaxShardBytes has Save write a model folder whose files each hold at most n bytes of data, or one tensor.
func MaxShardBytes(n int) SaveOption {
	return SaveOption{func(o *checkpoint.Options) {
		if o.MaxShardBytes = n; n < 1 {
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
			named, all = append(named, checkpoint.Named{Name: name, Tensor: tensors[name].inner()}), append(all, tensors[name])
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
