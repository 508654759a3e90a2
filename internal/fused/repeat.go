package fused

import (
	"encoding/binary"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

// repeatLayer is layer for a device that RunsPrograms, where building a token's primitives would take
// longer than running them.
func (t *transformer) repeatLayer(
	stack *Stack, i int, in hidden, cache cached,
) (out hidden, buffers []*autograd.Tensor) {
	layers, slots := stack.Layers[i:], cache.step.Slots
	inputs := []*autograd.Tensor{
		in.stream, in.normed, cache.keys, cache.values, t.onDevice(slots.First, cache.keys.Device()),
	}
	others, operands := len(inputs), operandsOf(layers)
	for _, v := range operands {
		inputs = append(inputs, t.operand(v))
	}
	key := binary.AppendUvarint(binary.AppendUvarint(nil, uint64(i)), uint64(slots.Window))
	results := t.steps.Own(tape.Repeat(t.steps, stack.Owner, key, inputs,
		func(given []*autograd.Tensor) (made []*autograd.Tensor) {
			t.standIns = map[Operand]*autograd.Tensor{}
			defer func() { t.standIns = nil }()
			for j, v := range operands {
				t.standIns[v] = given[others+j]
			}
			step := *cache.step
			step.first = given[others-1].Value()
			defer step.first.Release()
			next, written := t.layer(layers, hidden{given[0], given[1]}, cached{given[2], given[3], &step})
			for _, result := range append([]*autograd.Tensor{next.stream, next.normed}, written...) {
				made = append(made, autograd.Default.Alias(result))
			}
			return made
		}))
	return hidden{results[0], results[1]}, results[2:]
}

// operandsOf lists what the first of some layers reads. That includes the norm with which the next one starts.
func operandsOf(layers []Layer[Operand]) (operands []Operand) {
	Renamed(&layers[0], func(v Operand) Operand {
		if v != 0 {
			operands = append(operands, v)
		}
		return v
	})
	if len(layers) > 1 {
		operands = append(operands, layers[1].First.Gain, layers[1].First.Bias)
	}
	return operands
}

// onDevice returns a number as an operand of a program.
func (t *transformer) onDevice(n int, device tensor.Device) *autograd.Tensor {
	s := tensor.Stream{Device: device}
	defer s.Close()
	return t.steps.Wrap(values.Build(&s, dist.DenseSpec(tensor.Int64, tensor.Shape{}),
		func(int, dist.Box) tensor.Dense {
			return tensors.Upload(&s, tensor.IntScalar(int64(n)).Dense(tensor.Int64), 0)
		}))
}
