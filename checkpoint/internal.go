package checkpoint

import (
	"maps"
	"slices"

	"github.com/meshcast/meshcast/checkpoint/internal/region"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/tensor"
)

// Internal serves meshcast's own packages.
func Internal(friend.Key) machinery { return machinery{} }

type machinery struct{}

// partReader fills contiguous data of a stored tensor's dtype with a part of it, on a stream of the CPU.
// Goroutines may share one.
type partReader = func(s *tensor.Stream, name string, corner []int, data tensor.Dense)

// OpenModel keeps the files at a path open while use runs, for a caller that knows which tensors it needs.
// As in transformers, an index may list a tensor that its file lacks, as it does a tied one, and may leave one out.
func (machinery) OpenModel(s *tensor.Stream, path string, use func(specs map[string]*dist.Spec, read partReader)) {
	files := &fileSet{looseIndex: true}
	defer files.close()
	specs, tensors := map[string]*dist.Spec{}, map[string]stored{}
	for _, t := range files.tensorsAt(s, path) {
		specs[t.name], tensors[t.name] = t.spec, t
	}
	use(specs, func(s *tensor.Stream, name string, corner []int, data tensor.Dense) {
		tensors[name].readPart(s, region.Box{Corner: corner, Shape: data.Shape()}, data)
	})
}

// readPart reads no other bytes of a matrix in a plain file, unless the part's rows are very short.
func (t stored) readPart(s *tensor.Stream, box region.Box, data tensor.Dense) {
	const shortestRunBytes = 128
	size := t.spec.DType.Size()
	if data.Size() == 0 {
		return
	}
	run := box.Stretch(t.spec.Shape)
	if len(t.chunks) > 1 || t.chunks[0].sums != nil || run*size < shortestRunBytes {
		fill(s, t.into([]region.Part{{Box: box, Data: data}}))
		return
	}
	for first := 0; first < data.Size(); first += run {
		t.chunks[0].read(region.Bytes(data)[first*size:][:run*size], box.IndexIn(t.spec.Shape, first)*size)
	}
}

// ModelFiles returns the files that a model's index names, each once.
func (machinery) ModelFiles(indexPath string) []string {
	defer fault.Name("load")
	return slices.Compact(slices.Sorted(maps.Values(weightMap(indexPath))))
}

// Outline returns the tree of a checkpoint, and what gives the dtype and the shape, in JSON, of a tensor in it.
func (machinery) Outline(folder string) (root *Node, describe func(*Node) (dtype string, shape []int)) {
	defer fault.Name(loadOp)
	x := readIndex(folder)
	return x.State, func(n *Node) (dtype string, shape []int) {
		stored := x.Tensors[n.Value]
		return stored.ElementType().String(), stored.Shape
	}
}
