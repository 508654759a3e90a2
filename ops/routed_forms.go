package ops

import (
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// A program's shapes are fixed, so rows are sorted into equal blocks of one expert each, and those are multiplied as a
// stack. Each expert's last block is padded, which at most doubles the work.

// blocking says what is in the blocks.
type blocking struct {
	// experts has each block's, and rows is (blocks, size). Where there is padding, it has the number of rows.
	experts, rows *node
	count         int
}

// blockingOf checks the indices, and returns nil if the rank has no product to take.
func blockingOf(l form.Local, all int) *blocking {
	ids, given, held := flattened(l.As(2, tensor.Int64)), l.In[2].DType(), l.InBox(1)
	l.Check(ids, ids.Lt(0).Or(ids.Ge(all)), func(id int64) *fault.Error { return badID("indices", all, given, id) })
	n, experts := ids.Size(), held.Shape()[0]
	if n == 0 || held.Size() == 0 {
		return nil
	}
	ids = ids.Sub(held.Corner[0])
	isHeld := ids.Ge(0).And(ids.Lt(experts))
	ids = prim.Where(isHeld, ids, experts)
	if n <= experts {
		return &blocking{ids, prim.Where(isHeld, prim.Positions(ids.Shape, 0), n).Column(), n}
	}
	size, order, each := parallel.CeilDiv(n, experts), ids.ArgSort(0), prim.Positions([]int{experts}, 0)
	shape, sorted := []int{parallel.CeilDiv(n, size) + experts - 1, size}, ids.Take(order)
	starts, ends := countBefore(sorted, each, false), countBefore(sorted, each, true)
	// This leaves each expert room for its rows, and for the padding of all before it.
	firstBlocks, blocks := starts.Div(size).Add(each), prim.Positions(shape[:1], 0)
	owners := countBefore(firstBlocks, blocks, true).Sub(1)
	places := blocks.Sub(firstBlocks.Take(owners)).Mul(size).Add(starts.Take(owners)).
		Column().Add(prim.Positions(shape, 1))
	rows := order.Take(flattened(places)).Reshape(shape...)
	return &blocking{owners, prim.Where(places.Lt(ends.Take(owners).Column()), rows, n), n}
}

// of returns an operand's rows as (blocks, size, width), with zeros for padding.
func (b *blocking) of(l form.Local, operand int) *node {
	x, rows := l.Node(operand), flattened(b.rows)
	width := x.Size() / b.count
	taken := prim.Where(rows.Lt(b.count).Column(), x.Reshape(b.count, width).Take(rows), 0)
	return taken.Reshape(b.rows.Shape[0], b.rows.Shape[1], width)
}

// stackedProduct is not rounded to 16 bits.
func stackedProduct(l form.Local, a, b *node) *node {
	dtype := l.OutBox(0).DType().Compute()
	return tensors.Node(l.Stream, l.MatMul(tensors.FromNode(l.Stream, a), tensors.FromNode(l.Stream, b), dtype))
}

func routedProductForm(l form.Local, experts int) *node {
	b, box := blockingOf(l, experts), l.OutBox(0)
	out := prim.Full(prim.DType(box.DType().Compute()), box.Shape(), minusZero)
	if b == nil {
		return out
	}
	stack, shape := l.Node(1), l.In[1].Shape()
	weights := stack.Reshape(shape[0], shape[1:].Size()).Take(b.experts).Reshape(b.experts.Size(), shape[1], shape[2])
	products := stackedProduct(l, b.of(l, 0), weights.T()).Reshape(b.rows.Size(), shape[1])
	return out.Reshape(b.count, shape[1]).Scatter(prim.Put, flattened(b.rows), products).Reshape(box.Shape()...)
}

func routedContractForm(l form.Local, experts int) *node {
	b, shape := blockingOf(l, experts), l.OutBox(0).Shape()
	sums := prim.Full(prim.DType(l.OutBox(0).DType().Compute()), []int{shape[0], shape[1:].Size()}, 0)
	if b != nil {
		products := stackedProduct(l, b.of(l, 0).T(), b.of(l, 3))
		sums = sums.Scatter(prim.AddAt, b.experts, products.Reshape(b.experts.Size(), shape[1:].Size()))
	}
	return sums.Reshape(shape...)
}
