package fused

import (
	"github.com/meshcast/meshcast/internal/attend"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

// headsJob is one rank's attention. Its tensors are (batch, heads, tokens, width), and its masks broadcast to the scores.
type headsJob[T kernel.Float] struct {
	query, key, value, out tensor.Dense
	bias, allowed          tensor.Dense
	scale, fill, blind     float64
	causal                 bool
	// position counts the cached keys before the first query's own.
	position int
}

// appendTo writes the job's keys and values into a cache, and has it attend to all that are there.
func (j *headsJob[T]) appendTo(s *tensor.Stream, keys, values tensor.Dense, position int) {
	tokens := j.key.Shape()[2]
	s.Copy(keys.Slice(2, position, tokens, 1), j.key)
	s.Copy(values.Slice(2, position, tokens, 1), j.value)
	j.key, j.value, j.position = keys.Slice(2, 0, position+tokens, 1), values.Slice(2, 0, position+tokens, 1), position
}

func (j *headsJob[T]) run(s *tensor.Stream) {
	shape, keys := j.query.Shape(), j.key.Shape()[2]
	if shape.Size() == 0 {
		return
	}
	fill, scores := T(j.fill), shape.With(3, keys)
	common := attend.Head[T]{
		Queries: shape[2], Keys: keys, Width: shape[3], ValueWidth: shape[3],
		Scale: T(j.scale), Causal: j.causal, Position: j.position, Fill: &fill, Blind: T(j.blind), Poll: s.CheckInterrupt,
	}
	s.ForRange(shape[0]*shape[1], (shape[2]+8)*keys*shape[3]/4, func(first, stop int) {
		own := s.Fork()
		defer own.Close()
		scratch := tensor.Data[T](own.New(tensor.DTypeOf[T](), tensor.Shape{common.ForwardScratch()}))
		for i := first; i < stop; i++ {
			h, batch, head := common, i/shape[1], i%shape[1]
			h.Query = matrixAt[T](j.query, batch, head)
			h.Key, h.Value = matrixAt[T](j.key, batch, head), matrixAt[T](j.value, batch, head)
			if j.bias.Valid() {
				h.Bias = matrixAt[T](j.bias.Broadcast(scores), batch, head)
			}
			if j.allowed.Valid() {
				h.Allowed = matrixAt[uint8](j.allowed.Broadcast(scores), batch, head)
			}
			h.Forward(matrixAt[T](j.out, batch, head), 0, h.Queries, scratch)
		}
	})
}

// matrixAt returns the last two axes of d, which has four, at an index of the first two.
func matrixAt[T kernel.Number](d tensor.Dense, batch, head int) kernel.Matrix[T] {
	strides := d.Strides()
	first := kernel.Matrix[T]{First: (*T)(d.Pointer()), Row: strides[2], Column: strides[3]}
	return first.Shifted(batch*strides[0] + head*strides[1])
}
