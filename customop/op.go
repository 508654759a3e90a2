package customop

import (
	"errors"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/tensor"
)

// Declaration is what stays the same in every call of a custom op.
type Declaration struct {
	Name string
	// Inputs names the tensor inputs. With nil, only the labels are checked.
	Inputs []string
	// Signature labels the axes, as in "bh,h->bh". Split lists the labels that may
	// be sharded and Summed those that, when sharded, leave a pending sum.
	Signature, Split, Summed string
}

var tape = autograd.Internal(friend.Key{})

// Op is a declared custom op.
type Op struct {
	record    *autograd.Op
	labelling *labelling
	inputs    int
}

// Output is the global shape and the dtype of a result.
type Output struct {
	Shape tensor.Shape
	DType tensor.DType
}

// Implementation is the code of one call, with its attributes already bound.
type Implementation struct {
	// Kernel gets one rank's dense pieces, which may be empty, and returns that rank's results.
	Kernel autograd.Callback
	// Fill, if set, replaces Kernel. It gets contiguous pieces and outputs of zeros,
	// so it needs a signature or Outputs.
	Fill func(in, out []tensor.Dense)
	// Backward, if set, gets the results' gradients and then the inputs, all
	// global. It returns a gradient, or nil, for each input.
	Backward autograd.Callback
	// Outputs, if set, replaces the shapes from the labels and the dtype from the first input.
	Outputs []Output
}

// Declare checks a declaration and returns its op.
func Declare(declaration Declaration) *Op {
	if declaration.Name == "" {
		fault.Raise(fault.Value, "a custom op's name must not be empty")
	}
	defer fault.Name(declaration.Name)
	op := &Op{
		inputs:    len(declaration.Inputs),
		labelling: parseLabelling(declaration.Signature, declaration.Split, declaration.Summed),
	}
	if op.labelling != nil && declaration.Inputs != nil && len(op.labelling.in) != op.inputs {
		fault.Raise(fault.Type, "signature %q has %d inputs, but the tensor arguments are %q",
			declaration.Signature, len(op.labelling.in), declaration.Inputs)
	}
	op.record = &autograd.Op{Name: declaration.Name, Results: autograd.ListResult, Define: op.define}
	op.record.Effects = (autograd.RunsUserCode | autograd.MayRaise).Always
	for _, name := range declaration.Inputs {
		op.record.Params = append(op.record.Params, bridge.Param{Name: name})
	}
	// The names cannot clash with an input's.
	op.record.Params = append(op.record.Params,
		bridge.Param{Name: "<code>", Kind: bridge.KindPayload}, bridge.Param{Name: "<outputs>", Kind: bridge.KindInts})
	return op
}

// Apply runs the op.
func (op *Op) Apply(s *autograd.Scope, code Implementation, inputs []bridge.Arg) []*autograd.Tensor {
	defer fault.Name(op.record.Name)
	if len(inputs) != op.inputs || op.inputs == 0 {
		fault.Raise(fault.Type, "takes %d tensors, and at least one, got %d", op.inputs, len(inputs))
	}
	var outputs []int
	for _, out := range code.Outputs {
		if !out.DType.Valid() {
			fault.Raise(fault.Type, "infer must give a dtype for each output")
		}
		out.Shape.Check("the shape from infer")
		outputs = append(append(outputs, int(out.DType), len(out.Shape)), out.Shape...)
	}
	return s.Apply(nil, op.record,
		append(slices.Clip(inputs), bridge.Arg{Object: &binding{code, s}}, bridge.Pack(outputs)))
}

// binding carries one call's code and scope to its kernel and its gradient.
type binding struct {
	Implementation
	scope *autograd.Scope
}

// Retain keeps only Backward, since the kernel has run by the time a node is all that holds the binding.
func (b *binding) Retain() {
	if b.Backward != nil {
		b.Backward.Retain()
	}
}

func (b *binding) Release() {
	if b.Backward != nil {
		b.Backward.Release()
	}
}

// In returns the binding for a replay of its call, which needs no gradient.
func (b *binding) In(s *autograd.Scope) bridge.Payload {
	return &binding{Implementation{Kernel: b.Kernel, Fill: b.Fill}, s}
}

// Code returns what a program must hold in order to replay the call. It may be nil.
func (b *binding) Code() autograd.Callback { return b.Kernel }

func (b *binding) Forwarded() autograd.Callback { return b.Backward }

func inferredOutputs(encoded []int) (outputs []Output) {
	for len(encoded) > 0 {
		end := 2 + encoded[1]
		outputs = append(outputs, Output{encoded[2:end:end], tensor.DType(encoded[0])})
		encoded = encoded[end:]
	}
	return outputs
}

func (op *Op) define(d *autograd.Def) {
	outputs := inferredOutputs(d.Attr("<outputs>").Ints())
	if op.labelling == nil {
		d.NoRule()
	} else {
		outputs = op.defineRule(d, outputs)
	}
	for _, out := range outputs {
		d.Out(out.DType, out.Shape)
	}
	d.Serial()
	d.Kernel(op.runKernel)
	d.UserGrad(autograd.UsesInputs, op.runBackward)
}

func (op *Op) defineRule(d *autograd.Def, inferred []Output) []Output {
	l := op.labelling
	found := l.measure(d)
	if inferred != nil && len(inferred) != len(l.out) {
		fault.Raise(fault.Value, "infer must describe the signature's %d outputs, got %d", len(l.out), len(inferred))
	}
	var in, out [][]int
	for i, t := range l.in {
		in = append(in, l.numbered(t, d.In(i).Shape, found))
	}
	outputs := make([]Output, len(l.out))
	for i, t := range l.out {
		if inferred == nil {
			outputs[i] = Output{found.shapeOf(t), d.In(0).DType}
		} else {
			outputs[i] = inferred[i]
			found.checkInferred(t, outputs[i].Shape)
		}
		out = append(out, l.numbered(t, outputs[i].Shape, found))
	}
	d.Labels(in, out...)
	return outputs
}

func (op *Op) runKernel(l *dist.Local) {
	code := l.Payload.(*binding)
	if code.Fill != nil {
		runFill(l, code.Fill)
		return
	}
	s := code.scope.Inner(op.record.Name)
	s.NoGrad, s.Recorder, s.Device = true, nil, tensor.CPU
	defer s.Close()
	pieces := make([]*autograd.Tensor, len(l.In))
	for i, d := range l.In {
		pieces[i] = s.FromDense(d)
	}
	results, planned := s.CallUser(code.Kernel, pieces...), len(l.Out)
	if len(results) == 0 || (planned > 0 && len(results) != planned) {
		fault.Raise(fault.Value, "the kernel must return %d tensors, got %d", max(planned, 1), len(results))
	}
	l.Out = l.Out[:0]
	for i, result := range results {
		if result != nil {
			result = tape.MoveTo(s, result, tensor.CPU)
		}
		if result == nil || result.Spec().IsDist() {
			fault.Raise(fault.Type, "the kernel must return dense tensors, but result %d is not one", i)
		}
		if planned > 0 {
			checkResult(i, result.Spec(), l.OutBox(i))
		}
		v := result.Value()
		owned := v.Owned(l.Stream)
		l.Out = append(l.Out, l.Hold(owned.Shard(0)))
		owned.Release()
		v.Release()
	}
}

func runFill(l *dist.Local, fill func(in, out []tensor.Dense)) {
	in := make([]tensor.Dense, len(l.In))
	for i, d := range l.In {
		in[i] = l.Contiguous(d)
	}
	for i := range l.Out {
		l.Out[i] = l.Zeros(l.OutBox(i).DType(), l.OutBox(i).Shape())
	}
	fill(in, l.Out)
}

func checkResult(i int, got *dist.Spec, want dist.Box) {
	if !got.Shape.Equal(want.Shape()) {
		fault.Raise(fault.Value, "the kernel's result %d must have shape %v on this rank, got %v",
			i, want.Shape(), got.Shape)
	}
	if got.DType != want.DType() {
		fault.Raise(fault.Type, "the kernel's result %d must have dtype %v, got %v; cast it, or declare it with infer",
			i, want.DType(), got.DType)
	}
}

var errNoBackward = errors.New("no backward")

func (op *Op) runBackward(c *autograd.Call) []*autograd.Tensor {
	backward := c.Payload.(*binding).Backward
	if backward == nil {
		panic(&fault.Error{
			Kind: fault.Autograd, Message: op.record.Name + " has no gradient; give it one with register_backward",
			Cause: errNoBackward,
		})
	}
	return c.CallUser(backward, slices.Concat(c.Grads, c.Inputs())...)
}
