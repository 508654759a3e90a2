// Package pretrained fills a model's parameters from a Hugging Face checkpoint.
//
// A process reads only its own shards, a few rows at a time, and converts them straight into the memory that it keeps.
package pretrained

import (
	"maps"
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/materialize"
	"github.com/meshcast/meshcast/internal/modelconfig"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/internal/weight"
	"github.com/meshcast/meshcast/tensor"
)

var (
	files = checkpoint.Internal(friend.Key{})
	tape  = autograd.Internal(friend.Key{})
)

const (
	loadOp = "from_pretrained"
	// chunkElements stay in a core's cache between the file and their place.
	chunkElements = 64 << 10
)

// Describe returns what Match needs to know of a tensor.
func Describe(key string, spec *dist.Spec) modelconfig.Stored {
	return modelconfig.Stored{Key: key, DType: spec.DType.String(), IsFloat: spec.DType.IsFloat(), Shape: spec.Shape}
}

// Model is what is to be loaded.
type Model struct {
	Settings *modelconfig.Settings
	// Parameters are on meta, in the dtypes and layouts that they are to have. A quantised one is its blocks.
	Parameters map[string]*autograd.Tensor
	// DType is the one that the weights are rounded to before they are quantised.
	DType tensor.DType
}

// Load gives the parameters their values, on the scope's default device or else the CPU. It calls progress after each.
func Load(s *autograd.Scope, m Model, path string, progress func(parameter *autograd.Tensor)) (warnings []string) {
	defer fault.Name(loadOp)
	stream := tensor.Stream{Interrupt: s.Interrupt}
	defer stream.Close()
	files.OpenModel(&stream, path, func(specs map[string]*dist.Spec, into partReader) {
		read := reader{specs, into}
		var stored []modelconfig.Stored
		for _, key := range slices.Sorted(maps.Keys(specs)) {
			stored = append(stored, Describe(key, specs[key]))
		}
		matched, err := m.Settings.Match(stored)
		second := matched.SecondCopy
		if err == nil && second != "" && differ(&stream, read, matched.Keys[0][0], second, specs[second].Shape) {
			err = m.Settings.UnequalTie()
		}
		if err != nil {
			fault.Raise(fault.Checkpoint, "%v", err)
		}
		for i, w := range m.Settings.Weights() {
			for part, name := range w.Parameters {
				from := &source{
					read, matched.Keys[i], w, part, m.DType, specs[matched.Keys[i][0]].NDim() == len(w.Shape),
				}
				from.fill(s, name, m.Parameters[name])
				progress(m.Parameters[name])
			}
		}
		warnings = matched.Warnings
	})
	return warnings
}

type partReader = func(s *tensor.Stream, key string, corner []int, data tensor.Dense)

// reader reads parts of the files' tensors.
type reader struct {
	specs map[string]*dist.Spec
	into  partReader
}

func (r reader) part(s *tensor.Stream, key string, corner []int, shape tensor.Shape) tensor.Dense {
	data := s.New(r.specs[key].DType, shape)
	r.into(s, key, corner, data)
	return data
}

// inChunks calls body, in parallel, on ranges of rows that have some elements each.
func inChunks(s *tensor.Stream, rows, width int, body func(s *tensor.Stream, first, count int)) {
	step := max(chunkElements/max(width, 1), 64)
	s.For(parallel.CeilDiv(rows, step), func(task int) {
		own := s.Fork()
		defer own.Close()
		body(own, task*step, min(step, rows-task*step))
	})
}

func differ(s *tensor.Stream, read reader, a, b string, shape tensor.Shape) bool {
	differs := make([]bool, shape[0])
	inChunks(s, shape[0], shape[1], func(s *tensor.Stream, first, count int) {
		rows := func(key string) []float64 {
			stored := read.part(s, key, []int{first, 0}, shape.With(0, count))
			return tensor.Data[float64](s.Cast(stored, tensor.Float64))
		}
		differs[first] = !slices.EqualFunc(rows(a), rows(b), func(x, y float64) bool {
			return x == y || math.IsNaN(x) && math.IsNaN(y)
		})
	})
	return slices.Contains(differs, true)
}

// source is where a file has one parameter.
type source struct {
	read reader
	keys []string
	modelconfig.Weight
	part  int
	dtype tensor.DType
	// isWhole says that the file has the weight as one tensor with all its axes.
	isWhole bool
}

// box reads a part of the parameter, in the file's dtype.
func (from *source) box(s *tensor.Stream, corner []int, shape tensor.Shape) tensor.Dense {
	corner, shape, last := slices.Clone(corner), slices.Clone(shape), len(shape)-1
	if from.IsTransposed {
		slices.Reverse(corner)
		slices.Reverse(shape)
	}
	corner[last] += from.part * from.Shape[last] / len(from.Parameters)
	if from.IsTransposed {
		return from.read.part(s, from.keys[0], corner, shape).SwapAxes(0, 1)
	}
	return from.read.part(s, from.keys[0], corner, shape)
}

func (from *source) fill(s *autograd.Scope, name string, target *autograd.Tensor) {
	if target == nil {
		fault.Raise(fault.Value, "the model has no parameter %s", name)
	}
	spec, want := target.Spec(), tensor.Shape(from.ParameterShape())
	fits := spec.DType.IsFloat() && spec.Shape.Equal(want) ||
		len(want) == 2 && weight.AreBlocksOf(spec, want[0], want[1])
	if !fits || spec.IsPartial() || len(want) == 2 && slices.Contains(spec.Placements, dist.Shard(2)) {
		fault.Raise(fault.Value, "%s is %v, so it cannot take a weight of shape %v", name, spec, want)
	}
	stream := tensor.Stream{Interrupt: s.Interrupt}
	defer stream.Close()
	steps := s.Inner(loadOp)
	defer steps.Close()
	v := dist.NewValue(spec, func(_ int, box dist.Box) tensor.Dense { return from.shard(&stream, box) })
	read := steps.Wrap(v)
	if spec.IsDist() {
		v.DerivedFrom("the load of " + from.keys[0])
	}
	target.Replace(tape.MoveTo(steps, read, materialize.DeviceFor(s, target)).Value())
}

func (from *source) shard(s *tensor.Stream, box dist.Box) tensor.Dense {
	out, corner, shape := s.Allocate(box.Geometry), box.Corner, box.Shape()
	if out.Size() == 0 {
		return out
	}
	if len(from.Shape) == 3 {
		from.copyExperts(s, out, corner)
		return out
	}
	isBlocks := out.DType() == tensor.Uint8
	if isBlocks {
		corner = []int{corner[0], corner[1] * kernel.BlockWidth}
		shape = tensor.Shape{shape[0], min(shape[1]*kernel.BlockWidth, from.ParameterShape()[1]-corner[1])}
	}
	stored := from.read.specs[from.keys[0]].DType
	isAsStored := !isBlocks && !from.IsTransposed && from.part == 0 && stored == out.DType()
	inChunks(s, shape[0], shape[1:].Size(), func(s *tensor.Stream, first, count int) {
		at, to := slices.Concat([]int{corner[0] + first}, corner[1:]), out.Slice(0, first, count, 1)
		if isAsStored {
			from.read.into(s, from.keys[0], at, to)
		} else if rows := from.box(s, at, shape.With(0, count)); !isBlocks {
			s.Copy(to, rows)
		} else if from.dtype.IsHalf() {
			weight.Encode(s, to, s.Cast(rows, from.dtype))
		} else {
			weight.Encode(s, to, rows)
		}
	})
	return out
}

// copyExperts fills a box of a stack, which the file has whole or as matrices.
func (from *source) copyExperts(s *tensor.Stream, out tensor.Dense, corner []int) {
	shape, parts := out.Shape(), max(len(from.keys)/from.Shape[0], 1)
	height := from.Shape[1] / parts
	for i := range shape[0] * parts {
		expert, top := corner[0]+i/parts, i%parts*height
		start, stop := max(top, corner[1]), min(top+height, corner[1]+shape[1])
		inChunks(s, max(stop-start, 0), shape[2], func(s *tensor.Stream, first, count int) {
			to := out.Region([]int{i / parts, start + first - corner[1], 0}, tensor.Shape{1, count, shape[2]})
			key, at, size := from.keys[0], []int{expert, start + first - top, corner[2]}, to.Shape()
			if !from.isWhole {
				key, at, size = from.keys[expert*parts+i%parts], at[1:], size[1:]
			}
			s.Copy(to, s.Reshape(from.read.part(s, key, at, size), to.Shape()))
		})
	}
}
