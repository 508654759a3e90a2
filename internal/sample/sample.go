// Package sample turns the Samples of an op's record into arguments, for tests that cover every op.
package sample

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/tensor"
)

// Case is one call of an op. As an autograd.Callback, it runs the op on a tensor for each Sample.
type Case struct {
	Op *autograd.Op
	// Values has an autograd.Sample for each tensor, also inside lists.
	Values []any
}

// Cases returns a Case for each of an op's samples.
func Cases(op *autograd.Op) (cases []Case) {
	for _, values := range op.Samples {
		cases = append(cases, Case{op, values})
	}
	return cases
}

// TakesMesh reports whether the op has a mesh parameter, for which no sample can stand.
func TakesMesh(op *autograd.Op) bool {
	return slices.ContainsFunc(op.Params, func(p bridge.Param) bool { return p.Kind == bridge.KindMesh })
}

// Replace returns the values with what swap gives in place of each Sample, in order.
func (c Case) Replace(swap func(autograd.Sample) any) []any { return replace(c.Values, swap) }

func replace(values []any, swap func(autograd.Sample) any) []any {
	values = slices.Clone(values)
	for i, value := range values {
		switch v := value.(type) {
		case autograd.Sample:
			values[i] = swap(v)
		case []any:
			values[i] = replace(v, swap)
		}
	}
	return values
}

// Samples lists the case's tensors, in order.
func (c Case) Samples() (samples []autograd.Sample) {
	c.Replace(func(s autograd.Sample) any {
		samples = append(samples, s)
		return nil
	})
	return samples
}

// Inputs returns a dense tensor for each Sample. The values are the same in every call.
func (c Case) Inputs(s *autograd.Scope) (inputs []*autograd.Tensor) {
	source := rand.New(rand.NewPCG(0, 0))
	for _, sample := range c.Samples() {
		inputs = append(inputs, Draw(s, sample, source))
	}
	return inputs
}

// Draw returns a dense tensor of random values.
func Draw(s *autograd.Scope, sample autograd.Sample, source *rand.Rand) *autograd.Tensor {
	dtype, low, high := sample.DType, sample.Low, sample.High
	if dtype == 0 {
		dtype = tensor.Float64
	}
	if low == 0 && high == 0 {
		low, high = -2, 2
		if dtype == tensor.Bool || dtype.IsUnsigned() {
			low = 0
		}
	}
	values := make([]float64, sample.Shape.Size())
	for i := range values {
		values[i] = low + (high-low)*source.Float64()
		if !dtype.IsFloat() {
			values[i] = math.Floor(values[i])
		}
	}
	var stream tensor.Stream
	defer stream.Close()
	return s.FromDense(stream.Cast(tensor.FromSlice(&stream, values, sample.Shape), dtype))
}

// Args returns the op's arguments, with the given tensors for the Samples.
func (c Case) Args(tensors []*autograd.Tensor) []bridge.Arg {
	return bridge.PackAll(c.Replace(func(autograd.Sample) any {
		next := tensors[0]
		tensors = tensors[1:]
		return next
	}))
}

// Call runs the op, and takes over the holds on the tensors.
func (c Case) Call(s *autograd.Scope, tensors []*autograd.Tensor) []*autograd.Tensor {
	defer autograd.ReleaseAll(tensors)
	return s.Apply(nil, c.Op, c.Args(tensors))
}

// Retain does nothing.
func (Case) Retain() {}

// Release does nothing.
func (Case) Release() {}

// Resized returns the case with another length for every axis of one length, and
// for indices into those. The op may refuse it, since its attributes stay as they are.
func (c Case) Resized(from, to int) Case {
	return Case{c.Op, c.Replace(func(s autograd.Sample) any {
		s.Shape = slices.Clone(s.Shape)
		for axis, n := range s.Shape {
			if n == from {
				s.Shape[axis] = to
			}
		}
		if s.DType.IsInteger() && s.High == float64(from) && s.Low == 0 && to > 0 {
			s.High = float64(to)
		}
		return s
	})}
}

// As returns the case with a dtype for each Sample that names none.
func (c Case) As(dtype tensor.DType) Case {
	return Case{c.Op, c.Replace(func(s autograd.Sample) any {
		if s.DType == 0 {
			s.DType = dtype
		}
		return s
	})}
}

// String shows the call, with each tensor's shape.
func (c Case) String() string {
	return fmt.Sprint(c.Op.Name, c.Replace(func(s autograd.Sample) any {
		if s.DType == 0 {
			return s.Shape
		}
		return fmt.Sprint(s.DType, s.Shape)
	}))
}

// Labels names the case's tensors as traces and errors do.
func (c Case) Labels() (labels []string) {
	var call bridge.Call
	signature := c.Op.Signature()
	call.Bind(&signature, c.Args(c.Inputs(autograd.Default)))
	for _, o := range call.Operands {
		if o.Tensor != nil {
			labels = append(labels, o.Label())
		}
	}
	return labels
}

// TakesTensors reports whether the op has a parameter for tensors.
func TakesTensors(op *autograd.Op) bool {
	return slices.ContainsFunc(op.Params, func(p bridge.Param) bool { return p.Kind <= bridge.KindTensorList })
}

// Indexes reports whether the op reads or writes by index.
func Indexes(op *autograd.Op) bool {
	return slices.ContainsFunc(op.Params, func(p bridge.Param) bool { return p.Name == "index" || p.Name == "indices" })
}
