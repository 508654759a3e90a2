package fused

import (
	"slices"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/tensor"
)

// A fused layer keeps each weight as (groups, rows, width): a group is a head or
// a hidden unit, and is never cut. So ranks get whole heads, however the user's shards fell.

// GroupRows takes some rows of a matrix, or of its transpose, or with none listed all of them, in groups.
var GroupRows = &autograd.Op{
	Name: "group_rows",
	Params: []bridge.Param{
		{Name: "matrix"}, {Name: "transpose", Kind: bridge.KindBool},
		{Name: "rows", Kind: bridge.KindInts}, {Name: "groups", Kind: bridge.KindInts},
		{Name: "mesh", Kind: bridge.KindMesh, Nullable: true}, {Name: "placements", Kind: bridge.KindPlacements},
	},
	Define: func(d *autograd.Def) {
		transpose, rows, groups := d.Bool("transpose"), d.Attr("rows").Ints(), d.Attr("groups").Ints()
		mesh, _ := d.Attr("mesh").Object.(*dist.Mesh)
		placements := d.Attr("placements")
		d.Expand(func(c *autograd.Call) *autograd.Tensor {
			t := op.AsType(c, c.Tensor(0), tensor.Float32)
			if transpose {
				t = op.MatrixTranspose(c, t)
			}
			if len(rows) > 0 && !slices.Equal(rows, autograd.Sequence(t.Spec().Shape[0])) {
				var s tensor.Stream
				defer s.Close()
				t = op.Take(c, t, c.FromDense(tensor.FromSlice(&s, rows, tensor.Shape{len(rows)})), op.WithAxis(0))
			}
			if t = op.Reshape(c, t, append(slices.Clip(groups), t.Spec().Shape[1])); mesh == nil {
				return t
			}
			return op.Reshard(c, t, mesh, placements.Placements(mesh, t.Spec().Shape))
		})
	},
}

// ZeroBias stands for the bias that a weight lacks. It is on the weight's device, whatever the default is.
var ZeroBias = &autograd.Op{
	Name: "zero_bias", Params: []bridge.Param{required("weight"), attribute("length", bridge.KindInt)},
	Define: func(d *autograd.Def) {
		shape := []int{d.Int("length")}
		d.Expand(func(c *autograd.Call) *autograd.Tensor { return op.Zeros(c, shape) })
	},
}

// prepacked describes one rank's packed weight. If summed, its groups lie along the axis that the product sums over.
func prepacked(shape tensor.Shape, summed bool) kernel.Prepacked[float32] {
	p := kernel.Prepacked[float32]{Set: kernel.Float32.Matrices, K: shape[2], N: shape[0] * shape[1]}
	if summed {
		p.K, p.N = p.N, p.K
	}
	return p
}

// PackWeight lays out each rank's groups as the tile loop reads them. The result
// keeps its shape in name only, and is meaningless in any other layout or on another device, so it is never moved.
var PackWeight = &autograd.Op{
	Name: "pack_weight", Params: []bridge.Param{{Name: "weight"}, {Name: "summed", Kind: bridge.KindBool}},
	Define: func(d *autograd.Def) {
		summed, labels := d.Bool("summed"), []int{0, dist.Whole, dist.Whole}
		d.Out(tensor.Float32, d.In(0).Shape)
		d.Labels([][]int{labels}, labels)
		d.Kernel(func(l *dist.Local) {
			shape := l.In[0].Shape()
			p := prepacked(shape, summed)
			buffer, rows := l.Zeros(tensor.Float32, tensor.Shape{p.Len()}), l.Contiguous(l.In[0])
			b := kernel.MatrixOf(tensor.Data[float32](rows), shape[2], 1)
			if p.First = (*float32)(buffer.Pointer()); !summed {
				b = b.Transposed()
			}
			if rows.Size() > 0 {
				l.For((p.N+kernel.ColumnStep-1)/kernel.ColumnStep, func(strip int) {
					p.Fill(b, strip*kernel.ColumnStep, min(kernel.ColumnStep, p.N-strip*kernel.ColumnStep))
				})
			}
			l.Out[0] = l.Reshape(buffer.Slice(0, 0, shape.Size(), 1), shape)
		})
		tape.SetForm(d, func(l *dist.Local) { l.Out[0] = l.In[0] })
	},
}

// multiply returns the rows of x times a packed weight, plus the bias if there is one.
// activate, if set, is applied to each part of the result while that is still in the cache.
func multiply(
	s *tensor.Stream, x, weight tensor.Dense, summed bool, bias []float32, activate func(out, a []float32),
) tensor.Dense {
	p, lead := prepacked(weight.Shape(), summed), x.Shape()[:x.NDim()-1]
	rows, shape := lead.Size(), append(slices.Clip(lead), p.N)
	if rows == 0 || weight.Size() == 0 {
		return s.Zeros(tensor.Float32, shape)
	}
	out := s.New(tensor.Float32, shape)
	p.First = (*float32)(weight.Pointer())
	results := tensor.Data[float32](out)
	a, c := kernel.MatrixOf(tensor.Data[float32](s.Contiguous(x)), p.K, 1), kernel.MatrixOf(results, p.N, 1)
	// A task's block of the result and of the weight fit the second-level cache together.
	const mostRows, blockColumns = 24 * kernel.RowStep, 3 * kernel.ColumnStep
	down, across := parallel.CeilDiv(rows, mostRows), parallel.CeilDiv(p.N, blockColumns)
	blockRows := parallel.CeilDiv(rows, down*kernel.RowStep) * kernel.RowStep
	s.For(down*across, func(task int) {
		row, column := task/across*blockRows, task%across*blockColumns
		count, columns := min(blockRows, rows-row), min(blockColumns, p.N-column)
		if count <= 0 {
			return
		}
		p.Multiply(c.From(row, 0), a.From(row, 0), unsafe.SliceData(bias), count, column, columns)
		for i := row; activate != nil && i < row+count; i++ {
			part := results[i*p.N+column:][:columns]
			activate(part, part)
		}
	})
	return out
}
