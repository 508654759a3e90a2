package ops_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/internal/sample"
	"github.com/meshcast/meshcast/tensor"
)

func exchangeCases() (cases []sample.Case) {
	add := func(record *autograd.Op, values ...any) {
		cases = append(cases, sample.Case{Op: record, Values: values})
	}
	matrix := func(rows, columns int) autograd.Sample { return autograd.Sample{Shape: tensor.Shape{rows, columns}} }
	slice := func(start, stop, step any) bridge.Slice {
		return bridge.Slice(bridge.PackAll([]any{start, stop, step}))
	}
	x, all := matrix(7, 5), bridge.Slice{}
	add(ref.GetItem, x, []any{slice(2, nil, nil)})
	add(ref.GetItem, x, []any{slice(nil, nil, -2), slice(1, 3, nil)})
	add(ref.GetItem, x, []any{slice(3, 3, nil)})
	add(ref.GetItem, x, []any{6})
	add(ref.GetItem, x, []any{4, slice(1, nil, nil)})
	add(ref.GetItem, x, []any{3, -1})
	add(ref.Flip, x)
	add(ref.Narrow, x, 0, 0, 2)
	add(ref.WriteSlice, x, matrix(4, 5), []any{slice(3, nil, nil), all})
	add(ref.WriteSlice, x, matrix(4, 2), []any{slice(nil, nil, -2), slice(2, 4, nil)})
	add(ref.SpreadSlice, x, matrix(3, 4), []any{slice(1, nil, 2), slice(1, nil, nil)})
	add(ref.Concat, []any{x, matrix(0, 5), matrix(2, 5)})
	add(ref.Concat, []any{matrix(2, 1), autograd.Sample{Shape: tensor.Shape{2, 7}, DType: tensor.Float32}}, 1)
	add(ref.Roll, x, 3, 0)
	add(ref.Reshape, x, []int{5, 7})
	add(ref.Reshape, matrix(6, 4), []int{2, 3, 4})
	add(ref.Flatten, x)
	return cases
}

// layoutsOn returns every layout of a matrix.
func layoutsOn(mesh *dist.Mesh) []dist.Placements {
	all := []dist.Placements{nil}
	for range mesh.NDim() {
		var longer []dist.Placements
		for _, start := range all {
			for _, p := range []dist.Placement{dist.Replicate(), dist.Shard(0), dist.Shard(1), dist.Partial()} {
				longer = append(longer, append(start[:len(start):len(start)], p))
			}
		}
		all = longer
	}
	return all
}

// priceAndTrace runs a case with its first operand in one layout, and the rest in another.
func priceAndTrace(c sample.Case, mesh *dist.Mesh, first, rest dist.Placements) (price int, allToAlls []int) {
	s, trace := autograd.Default.Nest(), &bridge.Trace{}
	inputs := c.Inputs(s)
	for i, layout := 0, first; i < len(inputs); i, layout = i+1, rest {
		inputs[i] = op.Reshard(s, inputs[i], mesh, layout)
	}
	s.Record(trace)
	for _, step := range stepsOf(func() { c.Call(s, inputs) }) {
		price += step.ExchangeBytes
	}
	for _, collective := range trace.Collectives() {
		if collective.Kind == dist.AllToAll {
			allToAlls = append(allToAlls, collective.Bytes)
		}
	}
	return price, allToAlls
}

func TestAnExchangesPriceIsItsBytesInTheTrace(t *testing.T) {
	for _, c := range exchangeCases() {
		priced := 0
		for _, shape := range [][]int{{1}, {2}, {3}, {8}, {2, 2}, {2, 3}} {
			mesh := dist.NewMesh(shape, nil, nil)
			for _, first := range layoutsOn(mesh) {
				for _, rest := range layoutsOn(mesh) {
					alike := assert.ObjectsAreEqual(first, rest)
					if !alike && len(c.Samples()) == 1 {
						continue
					}
					price, seen := priceAndTrace(c, mesh, first, rest)
					about := []any{"%v on %v as %v and %v", c, mesh, first, rest}
					// Operands that are not alike may be resharded first.
					if price > 0 {
						priced++
						require.NotEmpty(t, seen, about...)
						require.Equal(t, price, seen[len(seen)-1], about...)
					} else if alike {
						require.Empty(t, seen, about...)
					}
				}
			}
		}
		empty := c.Op == ref.GetItem && c.Call(autograd.Default, c.Inputs(autograd.Default))[0].Spec().Shape.Size() == 0
		assert.Equal(t, !empty, priced > 0, "%v", c)
	}
}

func TestThePlannerWeighsAnExchangeAgainstAReshard(t *testing.T) {
	mesh := dist.NewMesh([]int{4}, nil, nil)
	// All of the value belongs on one rank. Cutting it by rows and exchanging costs no less than gathering it.
	c := sample.Case{Op: ref.WriteSlice, Values: []any{
		autograd.Sample{Shape: tensor.Shape{16, 8}}, autograd.Sample{Shape: tensor.Shape{4, 8}},
		[]any{bridge.Slice{{}, bridge.Pack(4), {}}},
	}}
	price, seen := priceAndTrace(c, mesh, dist.Placements{dist.Shard(0)}, dist.Placements{dist.Shard(1)})
	assert.Zero(t, price)
	assert.Empty(t, seen)
}

func TestAPriceIsCheapOnManyRanks(t *testing.T) {
	const ranks, width = 4096, 8
	spec := dist.DenseSpec(tensor.Float32, tensor.Shape{ranks, width})
	spec = spec.On(dist.NewMesh([]int{ranks}, nil, nil), dist.Placements{dist.Shard(0)})
	reversed := dist.Piece{Source: &dist.Value{Spec: spec}, From: dist.Ranges(spec.Shape), To: dist.Ranges(spec.Shape)}
	reversed.From[0] = dist.Range{Start: ranks - 1, Count: ranks, Step: -1}
	allocations := testing.AllocsPerRun(1, func() {
		assert.Equal(t, 4*width, dist.Internal(friend.Key{}).ExchangeBytes(spec, []dist.Piece{reversed}))
	})
	assert.Less(t, allocations, 100.0*ranks)
}
