package ops

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/tensor"
)

// A head works through each rank's own rows, so that its blocks move nothing.
// On each mesh dim it cuts the rows, the classes or neither.

// arrangedHead moves the operands of a head to such a layout.
func arrangedHead(c *call, in []*handle) []*handle {
	x, weight := in[headInput].SeenSpec(), in[headWeight].SeenSpec()
	if !x.IsDist() {
		return in
	}
	rows, classes := make(dist.Placements, len(x.Placements)), make(dist.Placements, len(x.Placements))
	for dim, p := range x.Placements {
		if weight.Placements[dim] == dist.Shard(0) {
			classes[dim] = dist.Shard(0)
		} else if p.IsShard() && p.Axis() < x.NDim()-1 {
			rows[dim] = p
		}
	}
	arranged := make([]*handle, len(in))
	layouts := []dist.Placements{
		headInput: rows, headWeight: classes, headTarget: rows, headBias: classes, headClassWeight: classes,
	}
	for i, placements := range layouts {
		if in[i] != nil {
			arranged[i] = c.MoveLike(in[i], in[i].Spec().On(x.Mesh, placements))
		}
	}
	return arranged
}

// besideRows moves t, which has a number for each row of x, to where those are.
func besideRows(c *call, t, x *handle) *handle {
	return c.MoveLike(t, t.Spec().On(x.Spec().Mesh, x.Spec().Placements))
}

// asBlockOfLogits returns logits with the cuts of a block's rows and of the weight's classes.
func asBlockOfLogits(c *call, logits, x, weight *handle) *handle {
	placements := slices.Clone(x.Spec().Placements)
	for dim, p := range weight.Spec().Placements {
		if p.IsShard() {
			placements[dim] = dist.Shard(1)
		}
	}
	return c.MoveLike(logits, logits.Spec().On(x.Spec().Mesh, placements))
}

func hasCutRows(matrix *handle) bool { return matrix.Spec().IsSharded(1) }

// inLayout states an op's one result. On a mesh, place does so in its stead, with FixLayouts.
func inLayout(d *def, dtype tensor.DType, shape tensor.Shape, place adaptation) {
	if tape.IsOnMesh(d) {
		onMesh(d, place)
	} else {
		d.Out(dtype, shape)
	}
}

// handOver makes an operand the result, and leaves all of them where they are.
func handOver(d *def, operand int) {
	inLayout(d, d.In(operand).DType, d.In(operand).Shape, func(d *def) { tape.FixLayouts(d, d.In(operand)) })
	onlyCopies(d)
	form.Portable(d, func(l *local) { l.Out[0] = l.In[operand] })
}

// sumOverRows places the result of addProduct, which is pending wherever the rows are cut.
func sumOverRows(d *def, dtype tensor.DType, shape tensor.Shape) {
	placements := mapShards(d.In(1).Placements, func(axis int) dist.Placement {
		return []dist.Placement{dist.Partial(), dist.Shard(0)}[axis]
	})
	tape.FixLayouts(d, dist.DenseSpec(dtype, shape).On(d.Mesh, placements))
}

// dealing cuts each rank's rows of a tensor into equal blocks.
type dealing struct {
	// of is the tensor, whose last axis is never cut.
	of           *dist.Spec
	blocks, size int
}

func dealingOf(x *handle, mostRows func(rows int) int) dealing {
	spec, rows := x.Spec(), 1
	for _, box := range spec.Boxes() {
		rows = max(rows, box.Shape()[:spec.NDim()-1].Size())
	}
	blocks := parallel.CeilDiv(rows, mostRows(rows))
	return dealing{spec, blocks, parallel.CeilDiv(rows, blocks)}
}

// out takes a tensor with the same rows, and returns (blocks, rows of all ranks, width).
// What a rank lacks is filled in.
func (deal dealing) out(c *call, t *handle, fill int) *handle {
	return runFused(c, dealRows, t, deal.blocks, deal.size, fill)[0]
}

// back undoes that for a list of blocks. A pending sum stays so.
func (deal dealing) back(c *call, blocks []*handle) *handle {
	stacked := op.Stack(c, blocks)
	if spec := stacked.Spec(); spec.IsDist() {
		placements := mapShards(deal.of.Placements, func(int) dist.Placement { return dist.Shard(1) })
		for dim, p := range spec.Placements {
			if p.IsPartial() && placements[dim].IsReplicate() {
				placements[dim] = p
			}
		}
		stacked = c.MoveLike(stacked, spec.On(spec.Mesh, placements))
	}
	for _, block := range blocks {
		block.Release()
	}
	return runFused(c, collectRows, stacked, c.Uniform(deal.of, 0))[0]
}

var (
	dealRows = step("deal_rows", xParam, param("blocks", bridge.KindInt),
		param("size", bridge.KindInt), param("fill", bridge.KindInt))
	collectRows = step("collect_rows", xParam, tensorParam("like"))
	// firstFactor reads the factor from each rank's first row.
	firstFactor = step("first_factor", tensorParam("grad"))
)

func init() {
	dealRows.Define, collectRows.Define = defineDealRows, defineCollectRows
	firstFactor.Define = func(d *def) {
		dtype := d.In(0).DType
		inLayout(d, dtype, tensor.Shape{},
			func(d *def) { tape.FixLayouts(d, dist.DenseSpec(dtype, tensor.Shape{}).ReplicatedOn(d.Mesh)) })
		form.Portable(d, func(l *local) {
			rows := l.In[0].Slice(0, sumOfQZ, 1, 1)
			l.Out[0] = l.Zeros(dtype, tensor.Shape{})
			if rows.Size() > 0 {
				l.Out[0] = l.Clone(l.Reshape(l.Reshape(rows, tensor.Shape{rows.Size()}).Slice(0, 0, 1, 1),
					tensor.Shape{}))
			}
		})
	}
}

func defineDealRows(d *def) {
	x, blocks, size, fill := d.In(0), d.Int("blocks"), d.Int("size"), d.Attr("fill").Scalar
	shape := tensor.Shape{blocks, size, x.Shape[x.NDim()-1]}
	inLayout(d, x.DType, shape, func(d *def) {
		all := slices.Clone(shape)
		for dim, p := range d.In(0).Placements {
			if p.IsShard() {
				all[1] *= d.Mesh.Shape()[dim]
			}
		}
		placements := mapShards(d.In(0).Placements, func(int) dist.Placement { return dist.Shard(1) })
		tape.FixLayouts(d, dist.DenseSpec(x.DType, all).On(d.Mesh, placements))
	})
	onlyCopies(d)
	form.Portable(d, func(l *local) {
		rows := asRows(l, l.In[0])
		if own := rows; own.Shape()[0] < blocks*size {
			rows = l.Full(x.DType, tensor.Shape{blocks * size, shape[2]}, fill)
			l.Copy(rows.Slice(0, 0, own.Shape()[0], 1), own)
		}
		l.Out[0] = l.Reshape(rows, shape)
	})
}

func defineCollectRows(d *def) {
	x, like := d.In(0), d.In(1)
	shape := like.Shape.With(like.NDim()-1, x.Shape[2])
	inLayout(d, x.DType, shape, func(d *def) {
		placements := slices.Clone(d.In(1).Placements)
		for dim, p := range d.In(0).Placements {
			if p.IsPartial() {
				placements[dim] = p
			}
		}
		tape.FixLayouts(d, dist.DenseSpec(x.DType, shape).On(d.Mesh, placements))
	})
	onlyCopies(d)
	form.Portable(d, func(l *local) {
		own := l.OutBox(0).Shape()
		l.Out[0] = l.Reshape(asRows(l, l.In[0]).Slice(0, 0, own[:len(own)-1].Size(), 1), own)
	})
}

// factorOfRows returns the gradient that every row's loss got, given that of the class sums.
// It moves nothing if each rank has a row.
func factorOfRows(c *call, grad *handle) *handle {
	grad = settled(c, grad)
	lacksRows := func(box dist.Box) bool { return box.Size() == 0 }
	if spec := grad.Spec(); spec.IsSharded(0) || slices.ContainsFunc(spec.Boxes(), lacksRows) {
		firstRow := append([]any{span{0, spec.Shape[0], 1}.slice()},
			slices.Repeat([]any{span{0, 1, 1}.slice()}, spec.NDim()-1)...)
		grad = replicated(c, op.GetItem(c, grad, firstRow))
	}
	return op.Negative(c, runFused(c, firstFactor, grad)[0])
}
