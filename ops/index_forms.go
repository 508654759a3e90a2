package ops

import (
	"math"
	"math/bits"
	"slices"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// tableForm is the table of address: the row-major offset into a rank's piece of x that the arrays and
// integers give, or -1 for an element that is elsewhere. It also returns which entries have a bad index.
func (k *lookup) tableForm(l form.Local) (offsets, wrong *node) {
	held, table := l.InBox(0), tensor.Shape{}
	for _, p := range k.picks {
		if p.to < 0 {
			table, _ = tensor.BroadcastShapes(table, l.In[p.operand].Shape())
		}
	}
	offsets, wrong = prim.Full(prim.Int64, table, 0), prim.Full(prim.Bool, table, false)
	inside := prim.Number(prim.Bool, true)
	for axis, p := range k.picks {
		if p.to < 0 {
			index, bad := checkedIndexForm(l, l.Node(p.operand).BroadcastTo(table), axis, k.from[axis])
			index, wrong = index.Sub(held.Corner[axis]), wrong.Or(bad)
			inside = inside.And(index.Ge(0)).And(index.Lt(held.Shape()[axis]))
			offsets = offsets.Add(index.Mul(held.Shape()[axis+1:].Size()))
		}
	}
	return prim.Where(inside, offsets, -1), wrong
}

// offsetsForm adds the slices to a table. It gives an offset, or -1, for each position of a rank's looked-up shape.
func (k *lookup) offsetsForm(l form.Local, table *node, looked tensor.Shape) *node {
	offsets, held := table.BroadcastTo(looked), l.InBox(0).Shape()
	for axis, p := range k.picks {
		if p.to >= 0 {
			offsets = offsets.Add(prim.Positions(looked, p.to).Mul(p.step).Add(p.start).Mul(held[axis+1:].Size()))
		}
	}
	return flattened(prim.Where(table.Ge(0), offsets, -1))
}

func flattened(x *node) *node { return x.Reshape(x.Size()) }

func checkedIndexForm(l form.Local, given *node, axis, n int) (index, wrong *node) {
	index, lowest, isUnsigned := given.As(prim.Int64), -n, given.DType == prim.Uint64
	if isUnsigned {
		lowest = 0
	}
	wrong = index.Lt(lowest).Or(index.Ge(n))
	l.Check(index, wrong, func(culprit int64) *fault.Error {
		if isUnsigned {
			return badIndex(uint64(culprit), axis, n)
		}
		return badIndex(culprit, axis, n)
	})
	return prim.Where(index.Lt(0), index.Add(n), index), wrong
}

func (k *lookup) gatherForm(l form.Local) *node {
	table, _ := k.tableForm(l)
	shape := l.OutBox(0).Shape()
	offsets := k.offsetsForm(l, table, shape)
	return prim.Where(offsets.Ge(0), flattened(l.Node(0)).Take(offsets), minusZero).Reshape(shape...)
}

// scatterForm writes nothing if an index is bad, so that the target outlives the error as it does on the CPU.
func (k *lookup) scatterForm(l form.Local) *node {
	x, shape := l.Node(0), k.localShape(l.Local)
	table, wrong := k.tableForm(l)
	if k.scatter != scatterVarying {
		l.Spare()
	}
	if shape.Size() == 0 {
		return x
	}
	writes := slices.Clone(shape)
	for _, axis := range k.axes {
		writes[axis] = 1
	}
	if k.scatter == scatterVarying {
		offsets := lastOfEqual(k.offsetsForm(l, table, shape))
		return flattened(x).Scatter(prim.Put, offsets, flattened(l.Node(1).As(x.DType).BroadcastTo(shape))).
			Reshape(x.Shape...)
	}
	table = prim.Where(flattened(wrong).Fold(prim.Or, false, 0), -1, lastOfEqual(flattened(table.BroadcastTo(writes))))
	offsets, values := k.offsetsForm(l, table.Reshape(writes...), shape), l.Node(1).As(x.DType).BroadcastTo(shape)
	return flattened(x).Scatter(prim.Put, offsets, flattened(values)).Reshape(x.Shape...)
}

// lastOfEqual replaces by -1 each of a vector of offsets that comes again later, since a device writes in any order.
func lastOfEqual(offsets *node) *node {
	if offsets.Size() == 1 {
		return offsets
	}
	order := offsets.ArgSort(0)
	sorted := offsets.Take(order)
	return offsets.Scatter(prim.Put, order, prim.Where(sorted.Ne(following(sorted, -1)), sorted, -1))
}

// following returns a vector without its first element, and with another after its last.
func following(x *node, last prim.Operand) *node {
	next := prim.Positions(x.Shape, 0).Add(1)
	return prim.Where(next.Lt(x.Size()), x.Take(next), last)
}

func (k *lookup) scatterSumsForm(l form.Local) *node {
	table, _ := k.tableForm(l)
	held, values := l.InBox(0).Shape(), l.As(1, l.In[0].DType().Compute())
	sums := prim.Full(values.DType, []int{held.Size()}, 0)
	return sums.Scatter(prim.AddAt, k.offsetsForm(l, table, values.Shape), flattened(values)).Reshape(held...)
}

func firstMatchForm(l form.Local, global tensor.Shape, axes []int) *node {
	x, box := l.Node(0), l.InBox(0)
	index, step := prim.Number(prim.Int64, 0), 1
	for _, axis := range slices.Backward(axes) {
		index, step = index.Add(prim.Positions(x.Shape, axis).Add(box.Corner[axis]).Mul(step)), step*global[axis]
	}
	matches := prim.Where(x.Eq(l.Node(1)).Or(x.Ne(x)), index, math.MaxInt64)
	return matches.Fold(prim.Minimum, math.MaxInt64, axes...).Reshape(l.OutBox(0).Shape()...)
}

// keysForm is keysOf.
func keysForm(x *node, dtype tensor.DType) *node {
	x = x.As(prim.DType(widest(dtype)))
	switch x.DType {
	case prim.Uint64:
		return x
	case prim.Int64:
		return x.As(prim.Uint64).Xor(uint64(zeroKey))
	default:
		size := magnitude(x).AsBits()
		return prim.Where(x.Ne(x), uint64(nanKey),
			prim.Where(x.Lt(0), size.From(uint64(zeroKey)), size.Add(uint64(zeroKey))))
	}
}

// rankOnDevice is rankAlong.
func rankOnDevice(l *local, t tensor.Dense, axis, k, offset int, descending bool) tensor.Dense {
	keys := keysForm(tensors.Node(l.Stream, t), t.DType())
	if descending {
		keys = prim.Map(prim.Not, keys)
	}
	return tensors.FromNode(l.Stream, keys.ArgSort(axis).Add(offset)).Slice(axis, 0, k, 1)
}

// countBefore returns how many of a sorted vector of keys come before each sought one, or with right set, not after it.
func countBefore(sorted, sought *node, right bool) *node {
	flat, n := sought.Reshape(sought.Size()), sorted.Size()
	count := prim.Full(prim.Int64, flat.Shape, 0)
	for step := 1 << bits.Len(uint(n)) / 2; step > 0; step /= 2 {
		next := count.Add(step)
		key := sorted.Take(next.Sub(1))
		isBefore := key.Lt(flat)
		if right {
			isBefore = key.Le(flat)
		}
		count = prim.Where(next.Le(n).And(isBefore), next, count)
	}
	return count.Reshape(sought.Shape...)
}

func isInForm(l form.Local, dtype tensor.DType) *node {
	sought, set := keysForm(l.Node(0), dtype), keysForm(l.Node(1), dtype)
	set = set.Reshape(set.Size())
	set = set.Take(set.ArgSort(0))
	found := countBefore(set, sought, true).Ne(countBefore(set, sought, false))
	if dtype.IsFloat() {
		return found.And(sought.Ne(uint64(nanKey)))
	}
	return found
}

// advanceOnDevice is advance. It doubles the span that each element sums up, so it takes a logarithm of the steps.
func (s scanner) advanceOnDevice(
	l *local, state tensor.Dense, operands [2]tensor.Dense, shape tensor.Shape,
) tensor.Dense {
	n, dtype := shape[s.axis], prim.DType(s.state)
	if shape.Size() == 0 {
		return l.New(s.state, shape)
	}
	part := func(x *node, start, count int) *node {
		return x.Region(make(tensor.Shape, len(shape)).With(s.axis, start), shape.With(s.axis, count))
	}
	inOrder := func(x *node) *node {
		if s.reverse {
			return x.Flip([]int{s.axis})
		}
		return x
	}
	// The first state leads the factors if they are alone, and otherwise the terms.
	var led [2]*node
	for i, operand := range operands {
		if operand.Valid() {
			led[i] = prim.Join(s.axis, tensors.Node(l.Stream, state),
				inOrder(tensors.Node(l.Stream, operand).As(dtype)))
		}
	}
	factors, terms := led[scanFactors], led[scanTerms]
	for span := 1; span <= n; span *= 2 {
		earlier := func(x *node) *node { return part(x, 0, n+1-span) }
		later := func(x *node) *node { return part(x, span, n+1-span) }
		if terms != nil {
			carried := earlier(terms)
			if factors != nil {
				carried = carried.Mul(later(factors))
			}
			terms = prim.Join(s.axis, part(terms, 0, span), carried.Add(later(terms)))
		}
		if factors != nil {
			factors = prim.Join(s.axis, part(factors, 0, span), earlier(factors).Mul(later(factors)))
		}
	}
	states, first := terms, 0
	if terms == nil {
		states = factors
	}
	if s.inclusive {
		first = 1
	}
	l.Copy(state, tensors.FromNode(l.Stream, part(states, n, 1)))
	return tensors.FromNode(l.Stream, inOrder(part(states, first, n)))
}
