package ops

import (
	"math"

	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// Internal serves meshcast's own packages.
func Internal(friend.Key) machinery { return machinery{} }

type machinery struct{}

// headOps are what a compiled step looks for in a head and its cross entropy, and what it puts in their place.
type headOps struct{ LinearIn, WideContractRows, ClassSums, ClassSumsGrad, HeadSums, Factor, Scale *record }

// HeadOps returns those.
func (machinery) HeadOps() headOps {
	return headOps{linearIn, wideContractRows, classSums, classSumsGrad, headSums, headFactor, scaleHeadGrad}
}

var (
	// addProduct is sum + the transpose of x1 @ x2, not rounded to 16 bits. It writes over sum if it may.
	addProduct = step("add_product", tensorParam("sum").Or(nil), tensorParam("x1"), tensorParam("x2"))
	// headFactor is the gradient that each row's loss got, from that of the sums.
	headFactor = step("head_factor", tensorParam("grad"))
	// scaleHeadGrad is x times a 0-d factor.
	// Zeros stay zeros, since a mean over no targets divides by zero and yet gives no gradient.
	scaleHeadGrad = step("scale_head_grad", xParam, tensorParam("factor"))
)

func init() {
	addProduct.Define, scaleHeadGrad.Define = defineAddProduct, defineScaleHeadGrad
	headFactor.Define = func(d *def) { d.Expand(func(c *call) *handle { return factorOfRows(c, c.Tensor(0)) }) }
}

func defineAddProduct(d *def) {
	a, b := d.In(1), d.In(2)
	dtype, shape := a.DType.Compute(), tensor.Shape{a.Shape[1], b.Shape[1]}
	inLayout(d, dtype, shape, func(d *def) { sumOverRows(d, dtype, shape) })
	costsProduct(d, shape.Size(), a.Shape[0])
	form.Portable(d, func(l *local) {
		sum, a, b := l.In[0], l.In[1].SwapAxes(0, 1), l.In[2]
		switch {
		case !sum.Valid():
			l.Out[0] = l.MatMul(a, b, dtype)
		case l.Device == tensor.CPU && dtype == tensor.Float32 && a.Size() > 0 && b.Size() > 0:
			tensors.MultiplyInto(l.Stream, writableOut(l), a, b, true)
		default:
			l.Combine(tensor.Sum, l.NewOut(0), sum, l.MatMul(a, b, dtype))
		}
	})
}

func defineScaleHeadGrad(d *def) {
	x := d.In(0)
	d.Out(x.DType, x.Shape)
	d.Labels([][]int{sequence(x.NDim()), nil}, sequence(x.NDim()))
	d.Linear(0)
	d.Kernel(func(l *local) {
		x, factor := l.In[0], l.In[1].Item().Float()
		if !math.IsInf(factor, 0) && !math.IsNaN(factor) {
			l.Map(tensor.Product.Pairwise(x.DType()), l.ReuseOut(), x, l.In[1])
			return
		}
		result, out := newFloats[float64](l.Stream, x.Shape())
		for i, unscaled := range floatsOf[float64](l, x) {
			out[i] = 0
			if unscaled != 0 {
				out[i] = unscaled * factor
			}
		}
		l.Out[0] = l.Cast(result, x.DType())
	})
	form.SetOne(d, func(l form.Local) *node { return prim.Where(l.Node(0).Eq(0), 0, l.Node(0).Mul(l.As(1, x.DType))) })
}
