package dist

import (
	"encoding/binary"

	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/tensor"
)

// stencil is a device.Stencil for values.
type stencil struct {
	*device.Stencil
	device  tensor.Device
	results []*outline
}

// outline is a value less the contents of its arrays.
type outline struct {
	spec *Spec
	// shards follows Spec.Distinct. Each that lay in an array has its place among the stencil's results,
	// and any other -1.
	shards         []tensor.Dense
	places         []int
	sum, unrounded *outline
}

// DescribeForStencil adds to a key all that ops can tell of some values, which may be nil, apart from their specs and
// the contents of their arrays. It returns nil if a stencil cannot take them.
func (machinery) DescribeForStencil(key []byte, inputs []*Value) []byte {
	on := tensor.CPU
	for _, v := range inputs {
		if v == nil {
			continue
		}
		if on == tensor.CPU {
			on = v.device
		}
		if v.device != on || on <= tensor.Meta || v.absent != nil || v.Spec.IsPartial() || v.unrounded != nil {
			return nil
		}
		for _, position := range v.Spec.distinct {
			key = tensors.AppendOutline(key, v.shards[position])
			if key == nil {
				return nil
			}
		}
	}
	if on == tensor.CPU || job.Here.Count > 1 || !tensors.Queue(on).RunsWhole() {
		return nil
	}
	return binary.AppendUvarint(key, uint64(on))
}

func arraysOf(all []*Value) (arrays []*device.Array, on tensor.Device) {
	for _, v := range all {
		if v == nil {
			continue
		}
		on = v.device
		for _, position := range v.Spec.distinct {
			if array := tensors.Array(v.shards[position]); array != nil {
				arrays = append(arrays, array)
			}
		}
	}
	return arrays, on
}

// RecordStencil runs work on stand-ins for inputs that DescribeForStencil took, and work takes over the holds on those.
// Unless the work cannot be repeated, it returns what does so for other inputs, and the memory which that takes.
func (machinery) RecordStencil(
	inputs []*Value, work func(standIns []*Value) []*Value,
) (apply func([]*Value) []*Value, bytes int) {
	arrays, on := arraysOf(inputs)
	recording := tensors.Queue(on).Record(arrays)
	s := tensor.Stream{Device: on}
	defer s.Close()
	standIns, given := make([]*Value, len(inputs)), outliner{}
	for i, v := range inputs {
		if v != nil {
			standIns[i] = given.outline(v).fill(&s, recording.StandIns, map[int]tensor.Dense{})
		}
	}
	results := work(standIns)
	made, found := &stencil{device: on}, outliner{places: map[*device.Array]int{}}
	for _, v := range results {
		if v != nil && (v.device != on || v.absent != nil) {
			return nil, 0
		}
		made.results = append(made.results, found.outline(v))
	}
	if found.failed || len(results) == 0 {
		return nil, 0
	}
	made.Stencil = recording.End(found.arrays)
	if made.Stencil == nil {
		return nil, 0
	}
	return made.apply, made.Bytes()
}

// outliner lists the arrays of values. With places, it lists each only once.
type outliner struct {
	arrays []*device.Array
	places map[*device.Array]int
	failed bool
}

func (o *outliner) outline(v *Value) *outline {
	if v == nil {
		return nil
	}
	made := &outline{spec: v.Spec}
	for _, position := range v.Spec.distinct {
		d, place := v.shards[position], -1
		o.failed = o.failed || tensors.AppendOutline([]byte{}, d) == nil
		if array := tensors.Array(d); array != nil {
			var listed bool
			place, listed = o.places[array]
			if !listed {
				place = len(o.arrays)
				o.arrays = append(o.arrays, array)
			}
			if o.places != nil {
				o.places[array] = place
			}
		}
		made.shards = append(made.shards, tensors.Outline(d))
		made.places = append(made.places, place)
	}
	made.sum, made.unrounded = o.outline(v.sum), o.outline(v.unrounded)
	return made
}

// fill returns a value on some arrays. Each is adopted once, and wholes remembers that.
func (o *outline) fill(s *tensor.Stream, arrays []*device.Array, wholes map[int]tensor.Dense) *Value {
	if o == nil {
		return nil
	}
	v := newValue(o.spec)
	for i, position := range o.spec.distinct {
		v.shards[position] = o.shards[i]
		if place := o.places[i]; place >= 0 {
			if !wholes[place].Valid() {
				wholes[place] = tensors.Adopt(s, arrays[place])
			}
			v.shards[position] = tensors.Filled(o.shards[i], wholes[place])
		}
	}
	v.device, v.sum, v.unrounded = s.Device, o.sum.fill(s, arrays, wholes), o.unrounded.fill(s, arrays, wholes)
	return v.seal()
}

// apply returns the results for other inputs with the same description, which the caller holds, or else nil.
func (st *stencil) apply(inputs []*Value) []*Value {
	arrays, _ := arraysOf(inputs)
	outputs, fits := st.Apply(arrays)
	if !fits {
		return nil
	}
	s := tensor.Stream{Device: st.device}
	defer s.Close()
	results, wholes := make([]*Value, len(st.results)), make(map[int]tensor.Dense, len(outputs))
	for i, o := range st.results {
		results[i] = o.fill(&s, outputs, wholes)
	}
	return results
}
