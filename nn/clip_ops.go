package nn

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// power is the order of a norm. Its methods total that power of the magnitudes, or for infinity, find the largest.
type power float64

func (p power) isMax() bool { return math.IsInf(float64(p), 1) }

func (p power) combine(a, b float64) float64 {
	if p.isMax() {
		return max(a, b)
	}
	return a + b
}

// powerSums returns a float64 vector with the total of each group of ranks that hold different shards.
var powerSums = &autograd.Op{
	Name:   "power_sums",
	Params: []bridge.Param{{Name: "grads", Kind: bridge.KindTensorList}, {Name: "order", Kind: bridge.KindFloat}},
	Define: func(d *autograd.Def) {
		p := power(d.Float("order"))
		spec, counted := groupsOfRanks(d)
		tape.FixLayouts(d, spec)
		elements := 0.0
		for i := range d.Operands() {
			elements += float64(d.In(i).Shape.Size())
		}
		tape.SetFLOPs(d, 2*elements)
		d.Kernel(func(l *dist.Local) {
			total := 0.0
			for _, i := range counted(l.OutBox(0).Corner[0]) {
				total = p.combine(total, p.overShard(l.Fork(), l.In[i]))
			}
			l.Out[0] = l.Full(tensor.Float64, l.OutBox(0).Shape(), tensor.FloatScalar(total))
		})
		form.SetOne(d, func(l form.Local) *prim.Node {
			total := prim.Number(prim.Float64, 0)
			for _, i := range counted(l.OutBox(0).Corner[0]) {
				total = p.inPrimitives(total, l.As(i, tensor.Float64))
			}
			return total
		})
	},
}

// groupsOfRanks returns the spec of powerSums' result, and the operands that count for each of its elements:
// of replicas along a mesh dim that cuts another operand, only the first does.
func groupsOfRanks(d *autograd.Def) (spec *dist.Spec, counted func(group int) []int) {
	var layouts []dist.Placements
	for i := range d.Operands() {
		layouts = append(layouts, d.In(i).Placements)
	}
	var placements dist.Placements
	var lengths tensor.Shape
	for dim := range layouts[0] {
		placements = append(placements, dist.Replicate())
		lengths = append(lengths, 1)
		if slices.ContainsFunc(layouts, func(layout dist.Placements) bool { return layout[dim].IsShard() }) {
			placements[dim], lengths[dim] = dist.Shard(0), d.Mesh.Shape()[dim]
		}
	}
	return dist.DenseSpec(tensor.Float64, tensor.Shape{lengths.Size()}).On(d.Mesh, placements), func(group int) []int {
		return slices.DeleteFunc(autograd.Sequence(len(layouts)), func(i int) bool {
			for dim, p := range layouts[i] {
				if p.IsReplicate() && group/lengths[dim+1:].Size()%lengths[dim] > 0 {
					return true
				}
			}
			return false
		})
	}
}

func (p power) inPrimitives(total, x *prim.Node) *prim.Node {
	axes := autograd.Sequence(len(x.Shape))
	switch {
	case p.isMax():
		return prim.Map(prim.Maximum, total, prim.Map(prim.Abs, x).Fold(prim.Maximum, 0, axes...).Reshape())
	case p == 2:
		return total.Add(x.Mul(x).Sum(axes...).Reshape())
	default:
		return total.Add(prim.Map(prim.Power, prim.Map(prim.Abs, x), float64(p)).Sum(axes...).Reshape())
	}
}

// overShard closes the stream.
func (p power) overShard(s *tensor.Stream, d tensor.Dense) float64 {
	defer s.Close()
	// The order of the elements does not matter, and a weight's gradient is often transposed.
	if d.NDim() == 2 && d.SwapAxes(0, 1).IsContiguous() {
		d = d.SwapAxes(0, 1)
	}
	d = s.Contiguous(s.Cast(d, d.DType().Compute()))
	if d.DType() == tensor.Float64 {
		return overElements(s, p, tensor.Data[float64](d), kernel.Float64Updates.SumSquares)
	}
	return overElements(s, p, tensor.Data[float32](d), kernel.Float32Updates.SumSquares)
}

func overElements[T float32 | float64](
	s *tensor.Stream, p power, elements []T, sumSquares func([]T) float64,
) (total float64) {
	const block = 1 << 15
	totals := make([]float64, (len(elements)+block-1)/block)
	s.For(len(totals), func(i int) {
		part := elements[i*block : min((i+1)*block, len(elements))]
		if p == 2 {
			totals[i] = sumSquares(part)
			return
		}
		for _, x := range part {
			size := math.Abs(float64(x))
			if !p.isMax() {
				size = math.Pow(size, float64(p))
			}
			totals[i] = p.combine(totals[i], size)
		}
	})
	for _, part := range totals {
		total = p.combine(total, part)
	}
	return total
}

func notFinite(norm float64) *fault.Error {
	return fault.New(fault.Autograd, "the norm of the gradients is %v, so they cannot be clipped", norm)
}

var requireFinite = &autograd.Op{
	Name: "require_finite", Params: []bridge.Param{{Name: "norm"}}, Effects: autograd.MayRaise.Always,
	Define: func(d *autograd.Def) {
		d.Out(tensor.Float64, tensor.Shape{})
		d.Kernel(func(l *dist.Local) {
			if norm := l.In[0].Item().Float(); math.IsNaN(norm) || math.IsInf(norm, 0) {
				panic(notFinite(norm))
			}
			l.Out[0] = l.In[0]
		})
		form.SetOne(d, func(l form.Local) *prim.Node {
			norm := l.Node(0)
			l.Check(norm.Eq(norm), prim.Map(prim.Not, norm.Lt(math.Inf(1))), func(isNumber int64) *fault.Error {
				return notFinite([]float64{math.NaN(), math.Inf(1)}[isNumber])
			})
			return norm
		})
	},
}

// scaleDown multiplies a gradient by a 0-d scale, unless that is 1 or more.
var scaleDown = &autograd.Op{
	Name: "scale_down", Params: []bridge.Param{{Name: "grad"}, {Name: "scale"}},
	Define: func(d *autograd.Def) {
		g, axes := d.In(0), autograd.Sequence(d.In(0).NDim())
		d.Out(g.DType, g.Shape)
		d.Labels([][]int{axes, nil}, axes)
		multiply := tensor.Product.Pairwise(g.DType)
		d.Kernel(func(l *dist.Local) {
			l.Out[0] = l.In[0]
			if !(l.In[1].Item().Float() >= 1) {
				l.Map(multiply, l.ReuseOut(), l.In[0], l.Cast(l.In[1], g.DType.Compute()))
			}
		})
		form.SetOne(d, func(l form.Local) *prim.Node {
			scale := prim.Map(prim.Minimum, l.Node(1), 1)
			return l.As(0, g.DType.Compute()).Mul(scale.As(prim.DType(g.DType.Compute())))
		})
	},
}
