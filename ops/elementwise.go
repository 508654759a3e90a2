package ops

import (
	"cmp"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

// loops holds an op's inner loop for each type that it computes in. Narrow
// integers pass through 64 bits, and 16-bit floats through float32.
type loops struct {
	f32, f64, signed, unsigned, bools kernel.Loop
}

// forDType returns nil if the op does not support dtype.
func (l loops) forDType(dtype tensor.DType) (kernel.Loop, tensor.DType) {
	switch {
	case dtype == tensor.Float64:
		return l.f64, dtype
	case dtype.IsFloat():
		return l.f32, tensor.Float32
	case dtype.IsUnsigned():
		return l.unsigned, tensor.Uint64
	case dtype.IsInteger():
		return l.signed, tensor.Int64
	default:
		return l.bools, dtype
	}
}

// floatLoops serves a function of one float. Without a vector version, float32 is computed in float64.
func floatLoops(f func(float64) float64, vector func(out, a []float32)) loops {
	if vector == nil {
		vector = kernel.ViaFloat64(f)
	}
	return loops{f32: kernel.Unary(vector), f64: kernel.Each(f)}
}

// formula is the gradient for one operand.
type formula struct {
	uses autograd.Uses
	of   func(c *call) *handle
}

// elementwise is the family of ops that broadcast and promote their operands and work element by element.
type elementwise struct {
	name, goName, doc string
	// python is inMain unless it is set or the op is hidden.
	python []string
	hidden bool
	loops  loops
	// form serves the devices other than the CPU.
	form elementForm
	// integerForm, if set, serves integers in its place, and may check them.
	integerForm func(l form.Local, computed tensor.DType, secondIsScalar bool) *node
	// toFloat makes integers and bools compute in float32.
	toFloat bool
	// predicate makes the result a bool.
	predicate bool
	// signedMayFail says that the signed loop raises an error for some values, so it must not write in place.
	signedMayFail bool
	effects       func(arguments) autograd.Effects
	// linear states when pending sums may pass.
	linear func(d *def)
	// grads has a formula for each operand, or none if the op is a step function.
	grads []formula
	// domain bounds the sample values, if it is set.
	domain [2]float64
}

// elementwiseMethods are common enough to be methods in Python too.
var elementwiseMethods = []string{
	"abs", "ceil", "cos", "erf", "exp", "floor", "isfinite", "isinf", "isnan", "log", "pow",
	"reciprocal", "round", "rsqrt", "sign", "sin", "sqrt", "square", "tanh",
}

func (e elementwise) register(operands params, examples samples) *record {
	r := &record{Name: e.name, Doc: e.doc, Params: operands, Samples: examples, Define: e.define, Effects: e.effects}
	if !e.hidden {
		r.Go, r.Python = cmp.Or(e.goName, goName(e.name)), e.python
		if e.python == nil {
			r.Python = inMain
			if slices.Contains(elementwiseMethods, e.name) {
				r.Python = mainAndMethod
			}
		}
	}
	return register(r)
}

func (e elementwise) sample(shape ...int) autograd.Sample {
	switch {
	case e.loops.f64 != nil:
		return within(e.domain[0], e.domain[1], shape...)
	case e.loops.signed != nil:
		return indices(5, shape...)
	default:
		return flags(shape...)
	}
}

func unary(e elementwise) { e.register(params{xParam}, samples{{e.sample(5, 2)}}) }

func binary(e elementwise) {
	var scalar any = true
	if e.loops.signed != nil || e.loops.f64 != nil {
		scalar = 2
	}
	e.register(params{param("x1", bridge.KindOperand), param("x2", bridge.KindOperand)}, samples{
		{e.sample(5, 2), e.sample(5, 2)}, {e.sample(2, 1, 7), e.sample(5, 1)},
		{e.sample(7), scalar}, {scalar, e.sample(7)},
	})
}

func (e elementwise) define(d *def) {
	operands := sequence(d.Operands())
	dtype := d.Promote(operands...)
	if e.toFloat {
		dtype = floatOr(dtype)
	}
	loop, computed := e.loops.forDType(dtype)
	if loop == nil {
		for _, i := range operands {
			if d.In(i).DType == dtype || i == len(operands)-1 {
				fault.Raise(fault.Type, "%s must not have dtype %v; cast it with astype", d.Label(i), d.In(i).DType)
			}
		}
	}
	d.ComputeIn(dtype, operands...)
	for _, i := range operands {
		// Rounded to 16 bits first, a factor such as 1e5 would be infinite.
		if d.IsScalar(i) && !e.predicate {
			d.ComputeIn(dtype.Compute(), i)
		}
	}
	f := &tensor.Elementwise{Loop: loop, In: [3]tensor.DType{computed, computed, computed}, Out: computed, Form: e.form}
	if e.predicate {
		dtype, f.Out = tensor.Bool, tensor.Bool
	}
	defineMap(d, dtype, f)
	if e.signedMayFail && computed == tensor.Int64 {
		d.Kernel(func(l *local) { l.Map(f, l.NewOut(0), l.In...) })
	}
	if e.integerForm != nil && computed.IsInteger() {
		isScalar := d.IsScalar(1)
		form.SetOne(d, func(l form.Local) *node { return e.integerForm(l, computed, isScalar) })
	}
	// A 16-bit sum is rounded before any arithmetic, as a dense one has been.
	if e.linear != nil && (!dtype.IsHalf() || len(operands) == 1) {
		e.linear(d)
	}
	if e.grads == nil {
		d.Constant()
	}
	for i, grad := range e.grads {
		if grad.of == nil {
			d.Constant(i)
		}
		d.Grad(i, grad.uses, grad.of)
	}
}

// defineMap gives an op the result, rule and kernel of a loop over its broadcast operands.
func defineMap(d *def, dtype tensor.DType, f *tensor.Elementwise) {
	shape := broadcastOperands(d)
	labels := make([][]int, d.Operands())
	for i := range labels {
		labels[i] = autograd.BroadcastLabels(d.In(i).Shape, shape)
	}
	d.Out(dtype, shape)
	d.Labels(labels, sequence(len(shape)))
	form.Deferrable(d, func(l *local) { l.MapOut(f, l.In...) })
}

// broadcastOperands returns the shape that all the operands broadcast to.
func broadcastOperands(d *def) tensor.Shape {
	shape := tensor.Shape{}
	for i := range d.Operands() {
		for earlier := range i {
			if _, ok := tensor.BroadcastShapes(d.In(earlier).Shape, d.In(i).Shape); !ok {
				fault.Raise(fault.Value, "%s has shape %v and %s has shape %v, which do not broadcast",
					d.Label(earlier), d.In(earlier).Shape, d.Label(i), d.In(i).Shape)
			}
		}
		shape, _ = tensor.BroadcastShapes(shape, d.In(i).Shape)
	}
	return shape
}

// linearInAll lets pending sums pass when every operand is one.
func linearInAll(d *def) { d.Linear(sequence(d.Operands())...) }
