package checkpoint

import (
	"github.com/meshcast/meshcast/checkpoint/internal/region"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/tensor"
)

// taskBytes is what one thread reads or writes at a time. It stays in the cache between the checksum and the copy.
const taskBytes = 1 << 20

// span is a task's bytes of one of several items.
type span struct{ item, start, stop int }

// eachSpan cuts items of the given sizes into spans and visits them in parallel, each with a stream of its own.
func eachSpan(s *tensor.Stream, sizes []int, visit func(s *tensor.Stream, at span)) {
	var spans []span
	for item, size := range sizes {
		for start := 0; start < size; start += taskBytes {
			spans = append(spans, span{item, start, min(start+taskBytes, size)})
		}
	}
	// Threads on neighbouring spans would fault in the same huge page, and each would clear it.
	step := min(max(len(spans)/(4*parallel.Threads()), 1), 8)
	s.For((len(spans)+step-1)/step, func(task int) {
		own := s.Fork()
		defer own.Close()
		for _, at := range spans[task*step : min((task+1)*step, len(spans))] {
			visit(own, at)
			own.Close()
		}
	})
}

// outgoing is a box of a tensor, with parts that cover it.
type outgoing struct {
	box   region.Box
	dtype tensor.DType
	parts []region.Part
}

// emit passes on the bytes of each item in spans, in parallel. It copies only what is not in row-major order already.
func emit(s *tensor.Stream, items []outgoing, take func(at span, data []byte)) {
	sizes := make([]int, len(items))
	for i, item := range items {
		sizes[i] = item.box.Size() * item.dtype.Size()
	}
	eachSpan(s, sizes, func(s *tensor.Stream, at span) {
		item := items[at.item]
		start, stop := at.start/item.dtype.Size(), at.stop/item.dtype.Size()
		run := item.box.Run(start, stop)
		data, unbroken := region.Memory(run, item.parts)
		if !unbroken {
			flat := s.New(item.dtype, tensor.Shape{stop - start})
			region.Pair(s, run, flat, item.parts, s.Copy)
			data = region.Bytes(flat)
		}
		take(at, data)
	})
}

func boxOf(box dist.Box) region.Box { return region.Box{Corner: box.Corner, Shape: box.Shape()} }

func localPart(v *dist.Value, position int) region.Part {
	return region.Part{Box: boxOf(v.Spec.Boxes()[position]), Data: v.Shard(position)}
}

// localParts returns the distinct shards that this process holds.
func localParts(v *dist.Value) (parts []region.Part) {
	for _, position := range v.Spec.Distinct() {
		parts = append(parts, localPart(v, position))
	}
	return parts
}

func allOf(v *dist.Value) outgoing {
	return outgoing{region.Whole(v.Spec.Shape), v.Spec.DType, localParts(v)}
}

func withoutSums(spec *dist.Spec) *dist.Spec { return spec.On(spec.Mesh, spec.Placements.Reduced()) }

func releaseValues(values *[]*dist.Value) {
	for _, v := range *values {
		v.Release()
	}
}
