package ops

import (
	"math"
	"math/big"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// Every creator fills a template: a tensor that takes no memory and gives the
// result's shape and layout. A rank then makes its own shard and nothing else.
func template(c *call, dtype tensor.DType, shape tensor.Shape) *handle {
	return c.Uniform(c.Creation.Place(dist.DenseSpec(dtype, shape)), 0)
}

// defineFill describes an op whose first operand gives only the result's shape and layout.
func defineFill(d *def, dtype tensor.DType, fill func(l *local, out tensor.Dense)) {
	x := d.In(0)
	labels := make([][]int, d.Operands())
	labels[0] = sequence(x.NDim())
	d.Out(dtype, x.Shape)
	d.Labels(labels, labels[0])
	onMesh(d, leaveUnreduced)
	d.Kernel(func(l *local) { fill(l, l.ReuseOut()) })
	d.Constant(0)
	onlyCopies(d)
}

// forEachRun calls visit, in parallel, for runs of a shard whose global row-major indices are consecutive.
func forEachRun(l *local, global tensor.Shape, visit func(localIndex, globalIndex, n int)) {
	box := l.OutBox(0)
	shape, run := box.Shape(), 1
	for axis := len(shape) - 1; axis >= 0; axis-- {
		run *= shape[axis]
		if shape[axis] != global[axis] {
			break
		}
	}
	l.ForRange(box.Size(), 4, func(start, stop int) {
		for start < stop {
			index, rest, step := 0, start, 1
			for axis := len(shape) - 1; axis >= 0; axis-- {
				index += (rest%shape[axis] + box.Corner[axis]) * step
				rest, step = rest/shape[axis], step*global[axis]
			}
			n := min(stop-start, run-start%run)
			visit(start, index, n)
			start += n
		}
	})
}

// fillByIndex writes out from values of type T that depend on each element's global index.
func fillByIndex[T int64 | uint64 | float64](
	l *local, out tensor.Dense, global tensor.Shape, values func(run []T, globalIndex int),
) {
	flat := l.Reshape(out, tensor.Shape{out.Size()})
	forEachRun(l, global, func(localIndex, globalIndex, n int) {
		s := l.Fork()
		defer s.Close()
		run := s.New(tensor.DTypeOf[T](), tensor.Shape{n})
		values(tensor.Data[T](run), globalIndex)
		s.Copy(flat.Slice(0, localIndex, n, 1), run)
	})
}

func init() {
	register(&record{
		Name: "full_like", Go: "FullLike", Python: inMain, Creates: true,
		Doc:     "Returns a tensor with the shape and layout of x, filled with one value.",
		Params:  params{xParam, param("fill_value", bridge.KindOperand), dtypeParam},
		Samples: samples{{reals(5, 2), 1.5}, {reals(5, 2), reals()}},
		Define: func(d *def) {
			dtype := d.DType("dtype", d.In(0).DType)
			if d.In(1).NDim() > 0 {
				fault.Raise(fault.Value, "fill_value must be a number or a 0-d tensor, got shape %v", d.In(1).Shape)
			}
			d.ComputeIn(dtype, 1)
			defineFill(d, dtype, nil)
			form.Deferrable(d, func(l *local) { l.Out[0] = l.Convert(l.OutBox(0).Geometry, l.In[1]) })
			d.Grad(1, 0, func(c *call) *handle { return c.Grad })
		},
	})
	register(&record{
		Name: "full", Go: "Full", Python: inMain, Creates: true, Doc: "Returns a tensor filled with one value.",
		Params:  params{shapeParam, param("fill_value", bridge.KindOperand), dtypeParam},
		Samples: samples{{[]int{5, 2}, 1.5}},
		Define: func(d *def) {
			shape, dtype := d.Shape("shape"), d.DType("dtype", d.In(0).DType)
			d.Expand(func(c *call) *handle { return op.FullLike(c, template(c, dtype, shape), c.In(0)) })
		},
	})
	filledWith("zeros", "zeros", 0)
	filledWith("ones", "ones", 1)
	filledWith("empty", "unspecified values", 0)
	register(&record{
		Name: "arange", Go: "Arange", Python: inMain, Creates: true,
		Doc: "Returns evenly spaced values from start up to stop, or from 0 up to start if there is no stop.",
		Params: params{
			param("start", bridge.KindFloat), param("stop", bridge.KindFloat).Or(nil),
			param("step", bridge.KindFloat).Or(1), dtypeParam,
		},
		Samples: samples{{7}, {1, 2.2, 0.25}}, Define: defineArange,
	})
	register(&record{
		Name: "progression", Doc: "Returns start + step * i for each row-major index i of x.",
		Params:  params{xParam, param("start", bridge.KindFloat), param("step", bridge.KindFloat)},
		Samples: samples{{reals(5, 2), 1, 2}}, Define: defineProgression,
	})
}

func filledWith(name, what string, value int) {
	register(&record{
		Name: name, Go: goName(name), Python: inMain, Creates: true, Doc: "Returns a tensor of " + what + ".",
		Params: params{shapeParam, dtypeParam}, Samples: samples{{[]int{5, 2}}},
		Define: func(d *def) {
			shape, dtype := d.Shape("shape"), d.DType("dtype", tensor.Float32)
			d.Expand(func(c *call) *handle { return op.FullLike(c, template(c, dtype, shape), value) })
		},
	})
	register(&record{
		Name: name + "_like", Go: goName(name + "_like"), Python: inMain, Creates: true,
		Doc:    "Returns " + what + " with the shape and layout of x.",
		Params: params{xParam, dtypeParam}, Samples: samples{{reals(5, 2)}},
		Define: func(d *def) {
			dtype := d.DType("dtype", d.In(0).DType)
			d.Expand(func(c *call) *handle { return op.FullLike(c, c.Tensor(0), value, op.WithDType(dtype)) })
		},
	})
}

func defineArange(d *def) {
	start, stop, step := d.Attr("start"), d.Attr("stop"), d.Attr("step")
	if stop.IsNone() {
		start, stop = bridge.Pack(0), start
	}
	dtype, count := tensor.Float32, math.Ceil((stop.Scalar.Float()-start.Scalar.Float())/step.Scalar.Float())
	if step.Scalar.Float() == 0 || math.IsNaN(count) || count > tensor.MaxElements {
		fault.Raise(fault.Value, "start %v, stop %v and step %v must give a finite length, at most 2**56",
			start, stop, step)
	}
	length, integers := int(max(count, 0)), start.Scalar.DType().IsInteger() && step.Scalar.DType().IsInteger()
	if integers && stop.Scalar.DType().IsInteger() {
		dtype, length = tensor.Int64, integerCount(start.Scalar, stop.Scalar, step.Scalar)
	}
	dtype = d.DType("dtype", dtype)
	if length > 0 && !integers && dtype.IsInteger() {
		start, step = wholeSteps(start.Scalar, step.Scalar, length)
		integers = true
	}
	if length > 0 && integers {
		autograd.CheckFits("start", start.Scalar, dtype)
		last := big.NewInt(int64(length - 1))
		last.Add(last.Mul(last, exactly(step.Scalar)), exactly(start.Scalar))
		fits := last.IsInt64() && tensor.IntScalar(last.Int64()).Fits(dtype) ||
			last.IsUint64() && dtype == tensor.Uint64
		if !fits && dtype.IsInteger() {
			fault.Raise(fault.Overflow, "the last value before stop must fit in %v, got %v", dtype, last)
		}
		if !last.IsInt64() && dtype.IsFloat() {
			step = bridge.Pack(step.Scalar.Float())
		}
	}
	d.Expand(func(c *call) *handle {
		return op.Progression(c, template(c, dtype, tensor.Shape{length}), start.Scalar, step.Scalar)
	})
}

// wholeSteps is NumPy's rule for an integer dtype: the first two values are truncated, and the rest keep their spacing.
func wholeSteps(start, step tensor.Scalar, length int) (first, stride bridge.Arg) {
	whole := func(name string, x float64) bridge.Arg {
		if x < math.MinInt64 || x >= math.MaxUint64 {
			fault.Raise(fault.Overflow, "%s must fit in 64 bits, got %v", name, x)
		}
		if x >= math.MaxInt64 {
			return bridge.Pack(uint64(x))
		}
		return bridge.Pack(int64(x))
	}
	first, stride = bridge.Pack(start), bridge.Pack(1)
	if !start.DType().IsInteger() {
		first = whole("start", start.Float())
	}
	if length > 1 {
		stride = whole("step", math.Trunc(start.Float()+step.Float())-math.Trunc(start.Float()))
	}
	return first, stride
}

func exactly(integer tensor.Scalar) *big.Int {
	if integer.DType() == tensor.Uint64 {
		return new(big.Int).SetUint64(integer.Bits())
	}
	return big.NewInt(int64(integer.Int()))
}

// integerCount is exact where floats would round.
func integerCount(start, stop, step tensor.Scalar) int {
	span, stride := new(big.Int).Sub(exactly(stop), exactly(start)), exactly(step)
	if span.Sign() != stride.Sign() {
		return 0
	}
	span.Sub(span, big.NewInt(int64(stride.Sign())))
	return int(span.Quo(span, stride).Int64()) + 1
}

func defineProgression(d *def) {
	x, start, step := d.In(0), d.Attr("start").Scalar, d.Attr("step").Scalar
	switch integers := start.DType().IsInteger() && step.DType().IsInteger(); {
	case integers && x.DType == tensor.Uint64:
		defineSteps(d, start.Bits(), step.Bits())
	case integers && (start.DType() == tensor.Int64 || x.DType.IsInteger()):
		defineSteps(d, int64(start.Int()), int64(step.Int()))
	default:
		defineSteps(d, start.Float(), step.Float())
	}
}

// defineSteps describes a progression that is computed in T.
func defineSteps[T int64 | uint64 | float64](d *def, start, step T) {
	x := d.In(0)
	defineFill(d, x.DType, func(l *local, out tensor.Dense) { fillByIndex(l, out, x.Shape, progression(start, step)) })
	form.SetOne(d, func(l form.Local) *node {
		first, stride := form.Number(l, start), form.Number(l, step)
		return rounded(patchOfResult(l, x.Shape).indices().As(first.DType).Mul(stride)).Add(first)
	})
}

func progression[T int64 | uint64 | float64](start, step T) func([]T, int) {
	return func(run []T, globalIndex int) {
		for i := range run {
			//nolint:unconvert // It forbids a fused multiply-add, which only some CPUs have.
			run[i] = start + T(step*T(globalIndex+i))
		}
	}
}
