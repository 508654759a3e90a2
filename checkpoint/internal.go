package checkpoint

import (
	"maps"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
)

// Internal serves meshcast's own packages.
func Internal(friend.Key) machinery { return machinery{} }

type machinery struct{}

// LoadModel is Load for a caller that knows which tensors it needs. As in transformers, an index
// may list a tensor that its file lacks, as it does a tied one, and may leave one out.
func (machinery) LoadModel(s *autograd.Scope, path string) []Named {
	return load(s, path, &fileSet{looseIndex: true})
}

// ModelFiles returns the files that a model's index names, each once.
func (machinery) ModelFiles(indexPath string) []string {
	defer fault.Name("load")
	return slices.Compact(slices.Sorted(maps.Values(weightMap(indexPath))))
}
