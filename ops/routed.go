package ops

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// In a routed product each row has a matrix of its own, which an index picks from a stack of experts.

// slabs says which sides of a routed product have a leading axis with a slab for each rank's experts.
// A slab has zeros for the other experts' rows. Unlike the addends of a pending sum, slabs can go through any function.
type slabs int

const (
	noSlabs slabs = iota
	slabsIn
	slabsOut
	bothSlabs = slabsIn | slabsOut
)

func (s slabs) reversed() slabs { return []slabs{noSlabs, slabsOut, slabsIn, bothSlabs}[s] }

var (
	indicesParam   = tensorParam("indices")
	productParams  = params{inputParam, tensorParam("weight"), indicesParam}
	contractParams = params{tensorParam("grad"), tensorParam("weight"), indicesParam, inputParam}
	slabsParam     = param("slabs", bridge.KindInt)
	slabProduct    = step("routed_linear", append(productParams[:3:3], slabsParam)...)
	slabContract   = step("routed_contract", append(contractParams[:4:4], slabsParam)...)
)

func init() {
	register(&record{
		Name: "routed_linear", Go: "RoutedLinear", Python: inFunctional, Effects: checksIndices, Params: productParams,
		Doc: "Returns row @ weight[index].T for each row of input and its index, with a weight of shape (experts, out, in). " +
			"An index that names no expert is an IndexError.",
		Samples: samples{
			{reals(5, 2), reals(3, 7, 2), indices(3, 5)}, {reals(2, 7, 2), reals(5, 1, 2), indices(4, 2, 7)},
		},
		Define: func(d *def) { defineRoutedProduct(d, noSlabs) },
	})
	register(&record{
		Name: "routed_contract", Effects: checksIndices, Params: contractParams,
		Doc:     "Returns a stack like weight, in which each expert has grad.T @ input over the rows with its index.",
		Samples: samples{{reals(5, 7), reals(3, 7, 2), indices(3, 5), reals(5, 2)}},
		Define:  func(d *def) { defineRoutedContract(d, noSlabs) },
	})
	slabProduct.Effects, slabContract.Effects = checksIndices, checksIndices
	slabProduct.Define = func(d *def) { defineRoutedProduct(d, slabs(d.Int("slabs"))) }
	slabContract.Define = func(d *def) { defineRoutedContract(d, slabs(d.Int("slabs"))) }
}

func (s slabs) product(c *call, x, weight, ids *handle) *handle {
	if s == noSlabs {
		return op.RoutedLinear(c, x, weight, ids)
	}
	return runFused(c, slabProduct, besideIndices(c, x, weight, ids, s&slabsIn != 0), weight, ids, int(s))[0]
}

func (s slabs) contract(c *call, grad, like, ids, x *handle) *handle {
	if s == noSlabs {
		return op.RoutedContract(c, grad, like, ids, x)
	}
	grad, x = besideIndices(c, grad, like, ids, s&slabsOut != 0), besideIndices(c, x, like, ids, s&slabsIn != 0)
	return runFused(c, slabContract, grad, like, ids, x, int(s))[0]
}

// requireExperts checks an operand that is a stack of matrices, and returns its lengths.
func requireExperts(d *def, operand int) (experts, out, in int) {
	requireFloat(d, operand)
	shape := d.In(operand).Shape
	if len(shape) != 3 {
		fault.Raise(fault.Value, "%s must have shape (experts, out, in), got %v", d.Label(operand), shape)
	}
	return shape[0], shape[1], shape[2]
}

// requireRouted checks an operand that has a row of some width for each of the indices, which are operand 2.
func requireRouted(d *def, operand, width int) {
	requireFloat(d, operand)
	requireInteger(d, 2)
	if want := append(slices.Clone(d.In(2).Shape), width); !d.In(operand).Shape.Equal(want) {
		fault.Raise(fault.Value, "%s must have shape %v for indices of shape %v and a weight of shape %v, got %v",
			d.Label(operand), want, d.In(2).Shape, d.In(1).Shape, d.In(operand).Shape)
	}
}

// routedLabels labels the inputs' rows, the weight, the indices and the results' rows.
func routedLabels(d *def) (in, weight, ids, out []int) {
	n := d.In(2).NDim()
	return append(sequence(n), n), []int{n + 2, n + 1, n}, sequence(n), append(sequence(n), n+1)
}

func defineRoutedProduct(d *def, s slabs) {
	experts, out, in := requireExperts(d, 1)
	dtype, shape := d.Promote(0, 1), append(slices.Clone(d.In(2).Shape), out)
	d.ComputeIn(dtype, 0, 1)
	switch s {
	case noSlabs:
		requireRouted(d, 0, in)
		x, weight, ids, rows := routedLabels(d)
		d.Out(dtype, shape)
		// A rank gives minus zero for the rows whose experts it lacks, so sharded experts make a pending sum.
		d.Labels([][]int{x, weight, ids}, rows)
	case slabsIn:
		inLayout(d, dtype, shape, func(d *def) { sumOverExperts(d, dtype, shape, 2, d.In(1)) })
	default:
		inLayout(d, dtype, slices.Concat(tensor.Shape{1}, shape), func(d *def) { cutIntoSlabs(d, dtype, shape) })
	}
	costsProduct(d, shape.Size(), in)
	d.Kernel(func(l *local) { routedProduct(l, experts) })
	form.SetOne(d, func(l form.Local) *node { return routedProductForm(l, experts) })
	d.Grad(0, usesIn(1)|usesIn(2), func(c *call) *handle {
		return s.reversed().product(c, c.Grad, op.MatrixTranspose(c, c.Tensor(1)), c.Tensor(2))
	})
	d.Grad(1, usesIn(0)|usesIn(2), func(c *call) *handle {
		return s.contract(c, c.Grad, c.Like(1), c.Tensor(2), c.Tensor(0))
	})
}

func defineRoutedContract(d *def, s slabs) {
	experts, out, in := requireExperts(d, 1)
	dtype, shape := d.Promote(0, 3), d.In(1).Shape
	d.ComputeIn(dtype, 0, 3)
	if s == noSlabs {
		requireRouted(d, 0, out)
		requireRouted(d, 3, in)
		x, weight, ids, rows := routedLabels(d)
		d.Out(dtype, shape)
		d.Labels([][]int{rows, weight, ids, x}, weight)
	} else {
		inLayout(d, dtype, shape, sumOverTokens(dtype, shape))
	}
	costsProduct(d, d.In(2).Shape.Size()*out, in)
	d.Kernel(func(l *local) { routedContract(l, experts) })
	form.SetOne(d, func(l form.Local) *node { return routedContractForm(l, experts) })
	d.Constant(1)
	weight := func(c *call) *handle {
		if s == noSlabs {
			return c.Grad
		}
		return placedLike(c, c.Grad, c.Like(1))
	}
	d.Grad(0, usesIn(2)|usesIn(3), func(c *call) *handle { return s.product(c, c.Tensor(3), weight(c), c.Tensor(2)) })
	d.Grad(3, usesIn(0)|usesIn(2), func(c *call) *handle {
		return s.reversed().product(c, c.Tensor(0), op.MatrixTranspose(c, weight(c)), c.Tensor(2))
	})
}
