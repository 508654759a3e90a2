package ops

import (
	"math"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// These state the fused layers of a network in primitives. Like their kernels, they compute 16-bit floats in float32.

func peakOf(x *node, axis int) *node { return x.Fold(prim.Maximum, math.Inf(-1), axis) }

func (s softmax) form(l form.Local) *node {
	x := l.As(0, s.dtype.Compute())
	if len(l.In) > 1 {
		grad := l.As(1, s.dtype.Compute())
		if s.logarithm {
			return grad.Sub(x.Exp().Mul(grad.Sum(s.axis)))
		}
		return x.Mul(grad.Sub(grad.Mul(x).Sum(s.axis)))
	}
	shifted := x.Sub(peakOf(x, s.axis))
	weights := shifted.Exp()
	if s.logarithm {
		return shifted.Sub(logForm(weights.Sum(s.axis)))
	}
	return weights.Div(weights.Sum(s.axis))
}

func (n layerNorm) mean(x *node) *node { return x.Sum(n.axes()...).Div(n.shape.Size()) }

// standardized returns the input before the weight and the bias, and the factor that scaled it.
func (n layerNorm) standardized(l form.Local) (x, scale *node) {
	x = l.As(0, n.dtype.Compute())
	if n.Centered {
		x = x.Sub(n.mean(x))
	}
	scale = n.mean(x.Mul(x)).Add(n.Eps).Sqrt().Into(1)
	return x.Mul(scale), scale
}

func (n layerNorm) form(l form.Local) *node {
	x, _ := n.standardized(l)
	if weight := l.As(1, n.dtype.Compute()); weight != nil {
		x = x.Mul(weight)
	}
	if n.Centered && l.In[2].Valid() {
		x = x.Add(l.As(2, n.dtype.Compute()))
	}
	return x
}

func (n layerNorm) gradForm(l form.Local) []*node {
	x, scale := n.standardized(l)
	grad := l.As(2, n.dtype.Compute())
	weighted := grad
	if weight := l.As(1, n.dtype.Compute()); weight != nil {
		weighted = grad.Mul(weight)
	}
	input := weighted.Sub(x.Mul(n.mean(weighted.Mul(x))))
	if n.Centered {
		input = input.Sub(n.mean(weighted))
	}
	total := func(terms *node) *node { return terms.Sum(sequence(n.lead)...).Reshape(n.shape...) }
	return []*node{input.Mul(scale), total(grad.Mul(x)), total(grad)}
}

// heldRows checks a rank's ids, and returns them as a vector of rows of its own part of the table.
func heldRows(l form.Local, name string, count int) *node {
	ids := l.As(0, tensor.Int64)
	given := l.In[0].DType()
	l.Check(ids, ids.Lt(0).Or(ids.Ge(count)), func(id int64) *fault.Error { return badID(name, count, given, id) })
	return ids.Reshape(ids.Size()).Sub(l.InBox(1).Corner[0])
}

func embeddingForm(l form.Local, count int) *node {
	rows, table := heldRows(l, "input", count), l.Node(1)
	table = table.Reshape(table.Shape[0], l.In[1].Shape()[1:].Size())
	isHeld := rows.Ge(0).And(rows.Lt(table.Shape[0]))
	return prim.Where(isHeld.Column(), table.Take(rows), minusZero).Reshape(l.OutBox(0).Shape()...)
}

func embeddingSumsForm(l form.Local, count int) *node {
	rows, held := heldRows(l, "ids", count), l.OutBox(0)
	x := l.As(2, held.DType().Compute()).Reshape(rows.Size(), held.Shape()[1])
	return prim.Full(x.DType, held.Shape(), 0).Scatter(prim.AddAt, rows, x)
}

// classParts is heldClasses in primitives. What has one value for a row is a column.
type classParts struct {
	logits, weight, ignored, chosen *node
	sharp, even                     float64
}

func (e classLoss) parts(l form.Local) classParts {
	ids, box := l.As(1, tensor.Int64).Column(), l.InBox(0)
	last := box.NDim() - 1
	p := classParts{logits: l.As(0, e.dtype.Compute()), weight: l.As(2, e.dtype.Compute()), ignored: ids.Eq(e.ignored)}
	wrong, given := ids.Lt(0).Or(ids.Ge(e.classes)), l.In[1].DType()
	if e.canIgnore(given) {
		wrong = wrong.And(ids.Ne(e.ignored))
	}
	l.Check(ids, wrong, func(id int64) *fault.Error { return e.badTarget(given, id) })
	if p.weight == nil {
		p.weight = prim.Full(p.logits.DType, box.Shape()[last:], 1)
	}
	p.chosen = prim.Positions(box.Shape()[last:], 0).Add(box.Corner[last]).Eq(ids)
	p.sharp, p.even = 1-e.smoothing, e.smoothing/float64(e.classes)
	return p
}

func (e classLoss) sumsForm(l form.Local) []*node {
	p, rows := e.parts(l), l.In[1].Shape()
	last := len(rows)
	peak := peakOf(p.logits, last)
	if l.In[3].Valid() {
		peak = l.As(3, e.dtype.Compute()).Column()
	}
	z := p.logits.Sub(peak)
	weight := prim.Where(p.chosen, p.weight, 0).Sum(last)
	q, qz := weight.Mul(p.sharp), prim.Where(p.chosen, p.weight.Mul(z), 0).Sum(last).Mul(p.sharp)
	if e.smoothing > 0 {
		q, qz = q.Add(p.weight.Sum(0).Mul(p.even)), qz.Add(p.weight.Mul(z).Sum(last).Mul(p.even))
	}
	unless := func(ifIgnored int, sum *node) *node { return prim.Where(p.ignored, ifIgnored, sum).Reshape(rows...) }
	sums := []*node{
		sumOfExp: unless(1, z.Exp().Sum(last)), sumOfQ: unless(0, q),
		sumOfQZ: unless(0, qz), sumOfWeight: unless(0, weight),
	}
	return []*node{prim.Stack(0, sums...), unless(0, peak)}
}

func (e classLoss) gradForm(l form.Local) *node {
	p, grads := e.parts(l), l.As(4, e.dtype.Compute())
	share := prim.Where(p.chosen, p.weight.Mul(p.sharp), 0)
	if e.smoothing > 0 {
		share = share.Add(p.weight.Mul(p.even))
	}
	exps := p.logits.Sub(l.As(3, e.dtype.Compute()).Column()).Exp()
	return prim.Where(p.ignored, 0, exps.Mul(grads.At(sumOfExp).Column()).Add(share.Mul(grads.At(sumOfQZ).Column())))
}
