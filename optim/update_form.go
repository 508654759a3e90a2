package optim

import (
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// form is the kernel in primitives. Its coefficients are the kernel's own, which the host works out.
func (u rule) form(l form.Local) []*prim.Node {
	dtype := l.In[0].DType()
	step, options := onHost[int64](l, u.results+1)[0], optionsFrom(onHost[float64](l, u.results+2), u.moments == 3)
	w, state := l.As(0, dtype.Compute()), make([]*prim.Node, u.results-1)
	for i := range state {
		state[i] = l.Node(1 + i)
	}
	if dtype.IsHalf() {
		// A weight that is no longer its master's rounding was written from outside.
		master := state[u.moments]
		w = prim.Where(master.As(prim.DType(dtype)).Eq(l.Node(0)), master, w)
	}
	g := l.As(u.results, dtype.Compute())
	if u.Algorithm == SGD {
		w = descentForm(w, g, state[:u.moments], descentCoefficients[float64](options, int(step)))
	} else {
		w = adamForm(u.ruleFor(options), w, g, state[:u.moments],
			adamCoefficients[float64](u.Algorithm, options, int(step)))
	}
	if dtype.IsHalf() {
		state[u.moments] = w
	}
	return append([]*prim.Node{w}, state...)
}

// onHost reads a count or the options, which are small enough never to leave the host.
func onHost[T int64 | float64](l form.Local, operand int) []T {
	n := l.Node(operand)
	return kernel.Slice[T](unsafe.Pointer(&n.Data[0]), n.Size())
}

// adamForm returns the next weights, and replaces the moments.
func adamForm(a Algorithm, w, g *prim.Node, m []*prim.Node, c *kernel.Adam[float64]) *prim.Node {
	decay := c.L2
	if a == AdamW {
		decay = c.Keep
	}
	k := operands(w.DType, c.Sign, decay, c.MeanRate, c.SquareKeep, c.SquareRate, c.RootScale, c.Eps, c.StepSize)
	sign, decayRate, meanRate, squareKeep, squareRate := k[0], k[1], k[2], k[3], k[4]
	rootScale, eps, stepSize := k[5], k[6], k[7]
	g = g.Mul(sign)
	if a == AdamW {
		w = w.Mul(decayRate)
	} else {
		g = g.Add(term(decayRate, w))
	}
	m[0] = m[0].Add(g.Sub(m[0]).Mul(meanRate))
	m[1] = m[1].Mul(squareKeep).Add(g.Mul(squareRate).Mul(g))
	if len(m) == 3 {
		m[2] = prim.Map(prim.Maximum, m[1], m[2])
	}
	return w.Sub(m[0].Div(m[len(m)-1].Sqrt().Mul(rootScale).Add(eps)).Mul(stepSize))
}

// descentForm returns the next weights, and replaces the velocity if there is one.
func descentForm(w, g *prim.Node, m []*prim.Node, c *kernel.Descent[float64]) *prim.Node {
	k := operands(w.DType, c.Sign, c.L2, c.GradientRate, c.VelocityRate, c.Keep, c.Gain)
	sign, l2, gradientRate, velocityRate, keep, gain := k[0], k[1], k[2], k[3], k[4], k[5]
	g = g.Mul(sign).Add(term(l2, w))
	if len(m) == 0 {
		return w.Sub(g.Mul(gradientRate))
	}
	m[0] = m[0].Mul(keep).Add(g.Mul(gain))
	return w.Sub(term(gradientRate, g).Add(m[0].Mul(velocityRate)))
}

// term is rate * x, for a term that a rate of zero leaves out, even if x is infinite.
func term(rate, x *prim.Node) *prim.Node { return prim.Where(rate.Eq(0), 0, x).Mul(rate) }

// coefficients are numbers, and the operands of a program that carry them.
type coefficients struct {
	numbers []float64
	nodes   []*prim.Node
}

// latest has the coefficients that were asked for last, for each dtype. Parameters that follow each other share them,
// so that those of one shape have equal loops, of which XLA compiles only one.
var latest [prim.DTypeCount]atomic.Pointer[coefficients]

// operands returns the numbers, rounded to a dtype, as operands of the program.
func operands(dtype prim.DType, numbers ...float64) []*prim.Node {
	if last := latest[dtype].Load(); last != nil && slices.Equal(last.numbers, numbers) {
		return last.nodes
	}
	nodes := make([]*prim.Node, len(numbers))
	for i, x := range numbers {
		rounded := tensor.FloatScalar(x).Dense(tensor.DType(dtype))
		nodes[i] = prim.NewHost(prim.Type{DType: dtype}, kernel.Slice[byte](rounded.Pointer(), dtype.Size()))
	}
	latest[dtype].Store(&coefficients{numbers, nodes})
	return nodes
}
