package fused

import (
	"math"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/internal/weight"
)

// The operands of feedForwardHalf after the stream. A weight's bias follows it.
const gateOperand, upOperand, downOperand = 1, 3, 5

var feedForwardHalf = &autograd.Op{
	Name: "fused_feed_forward",
	Params: []bridge.Param{
		required("x"), required("gate"), nullable("gate_bias"), nullable("up"), nullable("up_bias"), required("down"),
		attribute("activation", bridge.KindInt), attribute("dtype", bridge.KindDType),
	},
	Define: func(d *autograd.Def) {
		activation, dtype, products := Activation(d.Int("activation")), d.DType("dtype", 0), 2
		in := [][]int{streamLabels}
		for operand := gateOperand; operand < downOperand; operand++ {
			in = append(in, groupedAlong(d.In(operand), 0))
		}
		d.Out(d.In(0).DType, d.In(0).Shape)
		labelled(d, append(in, groupedAlong(d.In(downOperand), 1)), streamLabels)
		if d.In(upOperand) != nil {
			products++
		}
		costsProducts(d, products*d.In(gateOperand).Shape[:2].Size())
		setKernel(d, feedForwardKernel(activation.single()), feedForwardKernel(activation.double()))
		form.SetOne(d, func(l form.Local) *prim.Node {
			hidden := activation.form(termForm(l, gateOperand, dtype))
			if l.In[upOperand].Valid() {
				hidden = hidden.Mul(termForm(l, upOperand, dtype))
			}
			return finishForm(l, hidden, downOperand, dtype)
		})
	},
}

func feedForwardKernel[T kernel.Float](activate func(out, a []T)) dist.Kernel {
	return func(l *dist.Local) {
		terms := append(make([]weight.Term, 0, 2), term(l, gateOperand))
		if l.In[upOperand].Valid() {
			terms = append(terms, term(l, upOperand))
		}
		finish(l, weight.Activated(l.Stream, asRows(l), activate, terms...), downOperand)
	}
}

func (a Activation) single() func(out, a []float32) {
	set := &kernel.Float32
	return [...]func(out, a []float32){ReLU: set.ReLU, GELU: set.GELU, GELUTanh: set.GELUTanh, SiLU: set.SiLU}[a]
}

func (a Activation) double() func(out, a []float64) {
	relu := func(x float64) float64 { return max(x, 0) }
	f := [...]func(float64) float64{ReLU: relu, GELU: kernel.GELU, GELUTanh: kernel.GELUTanh, SiLU: kernel.SiLU}[a]
	return func(out, a []float64) {
		for i, x := range a {
			out[i] = f(x)
		}
	}
}

func (a Activation) form(x *prim.Node) *prim.Node {
	var gate *prim.Node
	switch a {
	case ReLU:
		return prim.Map(prim.Maximum, x, 0)
	case GELU:
		gate = prim.Map(prim.Erfc, x.Mul(-1/math.Sqrt2)).Mul(0.5)
	case SiLU:
		gate = x.Mul(-1).Exp().Add(1).Into(1)
	default:
		gate = x.Mul(x).Mul(kernel.GELUTanhCubic).Add(1).Mul(x).Mul(-2 * kernel.GELUTanhScale).Exp().Add(1).Into(1)
	}
	return prim.Where(gate.Eq(0), 0, x.Mul(gate))
}
