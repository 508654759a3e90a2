package ops

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/tensor"
)

var generatorParam = param("generator", bridge.KindGenerator).Or(nil).Keyword()

// The draw travels as operands, which unlike attributes do not make each call a new plan.
// They are scalars, or under a capture, 0-d tensors that each replay makes anew.
var drawParams = params{xParam, param("seed", bridge.KindOperand), param("number", bridge.KindOperand)}

// nextDraw returns the seed and number of the call's generator's next draw, for some elements.
// If those are later rows of a batch, the number is a vector, with the count of the elements before them second.
func nextDraw(c *call, elements int) (seed, number any) {
	generator, ok := c.Payload.(*random.Generator)
	if !ok {
		generator = random.Default
	}
	seed, number, first := tape.DrawFor(c.Scope, generator, elements)
	if first == 0 {
		return seed, number
	}
	onHost := func(word any) *handle {
		if t, isMade := word.(*handle); isMade {
			return t
		}
		return c.Constant(tensor.IntScalar(word.(int64)).Dense(tensor.Int64))
	}
	return onHost(seed), op.Stack(c, []*handle{onHost(number), onHost(int64(first))})
}

// drawOf reads a draw, and how many of its elements to leave out, from its two operands.
func drawOf(seed, number tensor.Dense) (draw random.Draw, first int) {
	if number.NDim() > 0 {
		number, first = number.Slice(0, 0, 1, 1), number.Slice(0, 1, 1, 1).Item().Int()
	}
	return random.Draw{Seed: seed.Item().Bits(), Number: number.Item().Bits()}, first
}

// defineDraw describes an op that fills a template with a function of random words.
func defineDraw[T int64 | float64](d *def, from func(word uint64) T) {
	x := d.In(0)
	for operand := 1; operand <= 2; operand++ {
		in := d.In(operand)
		if in.NDim() > 0 && (operand == 1 || !in.Shape.Equal(tensor.Shape{2})) || in.DType != tensor.Int64 {
			fault.Raise(fault.Type, "%s must be an integer", d.Label(operand))
		}
	}
	defineFill(d, x.DType, func(l *local, out tensor.Dense) {
		draw, first := drawOf(l.In[1], l.In[2])
		fillByIndex(l, out, x.Shape, func(run []T, globalIndex int) {
			var words [256]uint64
			for i := range run {
				if i%len(words) == 0 {
					draw.Words(words[:min(len(words), len(run)-i)], first+globalIndex+i)
				}
				run[i] = from(words[i%len(words)])
			}
		})
	})
}

var precisionBits = map[tensor.DType]int{tensor.Float16: 11, tensor.BFloat16: 8, tensor.Float32: 24, tensor.Float64: 53}

func init() {
	randomFloats("rand", "uniform on [0, 1)", op.RandFill, uniformForm, func(dtype tensor.DType) func(uint64) float64 {
		precision := precisionBits[dtype]
		return func(word uint64) float64 { return random.Uniform(word, precision) }
	})
	randomFloats("randn", "from the standard normal distribution", op.RandnFill, normalForm,
		func(tensor.DType) func(uint64) float64 { return random.Normal })

	bounds := params{param("low", bridge.KindInt), param("high", bridge.KindInt)}
	register(&record{
		Name: "randint", Go: "RandInt", Python: inMain, Creates: true,
		Doc:     "Returns random integers, uniform on [low, high).",
		Effects: draws,
		Params:  append(bounds[:2:2], shapeParam, dtypeParam, generatorParam), Samples: samples{{-2, 5, []int{5, 2}}},
		Define: func(d *def) {
			shape := d.Shape("shape")
			defineRandomIntegers(d, d.DType("dtype", tensor.Int64), func(c *call, dtype tensor.DType) *handle {
				return template(c, dtype, shape)
			})
		},
	})
	register(&record{
		Name: "randint_like", Go: "RandIntLike", Python: inMain, Creates: true, Effects: draws,
		Doc:     "Returns random integers, uniform on [low, high), or on [0, low) if there is no high, with the shape and layout of x.",
		Params:  params{xParam, bounds[0], bounds[1].Or(nil), dtypeParam, generatorParam},
		Samples: samples{{indices(2, 5, 2), -2, 5}, {reals(7), 3}},
		Define: func(d *def) {
			dtype := d.DType("dtype", d.In(0).DType)
			defineRandomIntegers(d, dtype, func(c *call, dtype tensor.DType) *handle {
				return blankFor(c, c.Tensor(0), dtype)
			})
		},
	})
	register(&record{
		Name: "randint_fill", Doc: "Returns one draw of integers with the shape, dtype and layout of x.",
		Params: append(drawParams[:3:3], bounds...), Samples: samples{{indices(2, 5, 2), 1, 2, -2, 5}},
		Define: func(d *def) {
			low, span := int64(d.Int("low")), uint64(d.Int("high")-d.Int("low"))
			defineDraw(d, func(word uint64) int64 { return low + int64(random.Below(word, span)) })
			global := d.In(0).Shape
			form.SetOne(d, func(l form.Local) *node {
				return belowForm(drawnAt(l, 1).wideWords(patchOfResult(l, global)), span).As(prim.Int64).Add(low)
			})
		},
	})
}

func defineRandomIntegers(d *def, dtype tensor.DType, blank func(c *call, dtype tensor.DType) *handle) {
	low, high, drawn := d.Int("low"), d.Int("high"), dtype
	if d.Attr("high").IsNone() {
		low, high = 0, low
	}
	if low >= high {
		fault.Raise(fault.Value, "low must be below high, got %d and %d", low, high)
	}
	if bits, isFloat := precisionBits[dtype]; isFloat && d.Operands() > 0 && low >= -1<<bits && high <= 1<<bits {
		drawn = tensor.Int64
	}
	if !drawn.IsInteger() || !tensor.IntScalar(int64(low)).Fits(drawn) || !tensor.IntScalar(int64(high-1)).Fits(drawn) {
		fault.Raise(fault.Type, "dtype must be an integer type that holds [%d, %d), got %v", low, high, dtype)
	}
	d.Expand(func(c *call) *handle {
		x := blank(c, drawn)
		seed, number := nextDraw(c, x.Spec().Shape.Size())
		return asDType(c, op.RandintFill(c, x, seed, number, low, high), dtype)
	})
}

func randomFloats(
	name, distribution string, fill func(c op.Caller, x *handle, seed, number any) *handle,
	ofWord func(tensor.DType, *node) *node, transform func(tensor.DType) func(uint64) float64,
) {
	define := func(d *def, usual tensor.DType, blank func(c *call, dtype tensor.DType) *handle) {
		dtype := d.DType("dtype", usual)
		if !dtype.IsFloat() {
			fault.Raise(fault.Type, "dtype must be a floating-point type, got %v", dtype)
		}
		d.Expand(func(c *call) *handle {
			x := blank(c, dtype)
			seed, number := nextDraw(c, x.Spec().Shape.Size())
			return fill(c, x, seed, number)
		})
	}
	register(&record{
		Name: name, Go: goName(name), Python: inMain, Creates: true,
		Doc:     "Returns random numbers " + distribution + ".",
		Effects: draws,
		Params:  params{shapeParam, dtypeParam, generatorParam}, Samples: samples{{[]int{5, 2}}},
		Define: func(d *def) {
			shape := d.Shape("shape")
			define(d, tensor.Float32, func(c *call, dtype tensor.DType) *handle { return template(c, dtype, shape) })
		},
	})
	register(&record{
		Name: name + "_like", Go: goName(name + "_like"), Python: inMain, Creates: true, Effects: draws,
		Doc:    "Returns random numbers " + distribution + ", with the shape and layout of x.",
		Params: params{xParam, dtypeParam, generatorParam}, Samples: samples{{reals(5, 2)}},
		Define: func(d *def) {
			define(d, d.In(0).DType, func(c *call, dtype tensor.DType) *handle {
				return blankFor(c, c.Tensor(0), dtype)
			})
		},
	})
	register(&record{
		Name:   name + "_fill",
		Doc:    "Returns one draw of numbers " + distribution + ", with the shape, dtype and layout of x.",
		Params: drawParams, Samples: samples{{reals(5, 2), 1, 2}},
		Define: func(d *def) {
			requireFloat(d, 0)
			x := d.In(0)
			defineDraw(d, transform(x.DType))
			form.SetOne(d, func(l form.Local) *node {
				return ofWord(x.DType, drawnAt(l, 1).wideWords(patchOfResult(l, x.Shape)))
			})
		},
	})
}
