// Safetensors files and model folders

package api

import (
	"slices"
	"strings"

	"github.com/meshcast/meshcast/checkpoint"
)

// Pair is a key with its text.
type Pair struct{ Key, Value string }

// FileSave writes tensors as one safetensors file, which replaces any old one whole. If the path is a folder or ends in a
// slash, or if max_shard_bytes is positive, it writes a model folder. If any tensor is distributed, every process must call it.
func FileSave(scope Scope, tensors []NamedTensor, path Path, metadata []Pair, maxShardBytes int) {
	named := each(tensors, func(n NamedTensor) checkpoint.Named { return checkpoint.Named(n) })
	texts := byKey("metadata", metadata, func(p Pair) (string, string) { return p.Key, p.Value })
	checkpoint.Save(scope, named, path, checkpoint.Options{Metadata: texts, MaxShardBytes: maxShardBytes})
}

// FileLoad gives the tensors of a safetensors file, a model folder or a checkpoint, dense and in the order of their names.
func FileLoad(scope Scope, path Path) (tensors []NamedTensor) {
	tensors = each(checkpoint.Load(scope, path), func(n checkpoint.Named) NamedTensor { return NamedTensor(n) })
	slices.SortFunc(tensors, func(a, b NamedTensor) int { return strings.Compare(a.Name, b.Name) })
	return tensors
}
