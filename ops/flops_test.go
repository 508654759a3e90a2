package ops_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/sample"
)

func flopsOf(work func()) int {
	total := 0.0
	for _, s := range stepsOf(work) {
		total += s.FLOPs
	}
	return int(total)
}

func leaf(shape ...int) *autograd.Tensor {
	t := op.Ones(autograd.Default, shape)
	t.SetRequiresGrad(true)
	return t
}

func backward(result *autograd.Tensor, leaves ...*autograd.Tensor) {
	s := autograd.Default
	seed := op.OnesLike(s, op.Detach(s, result))
	s.Grad([]*autograd.Tensor{result}, leaves, []*autograd.Tensor{seed}, autograd.GradOptions{})
}

func TestALinearLayerTakesSixFLOPsForEachWeightAndRow(t *testing.T) {
	const rows, in, out = 2 * 5, 7, 3
	s, x, weight, bias := autograd.Default, leaf(2, 5, in), leaf(out, in), leaf(out)
	assert.Equal(t, 2*rows*in*out, flopsOf(func() { op.Linear(s, x, weight, op.WithBias(bias)) }))
	assert.Equal(t, 6*rows*in*out, flopsOf(func() { backward(op.Linear(s, x, weight), x, weight) }))
	for _, placement := range []dist.Placement{dist.Shard(0), dist.Shard(2), dist.Replicate()} {
		placed := op.Reshard(s, op.Detach(s, x), dist.NewMesh([]int{3}, nil, nil), dist.Placements{placement})
		placed.SetRequiresGrad(true)
		got := flopsOf(func() { backward(op.Linear(s, placed, weight), placed, weight) })
		assert.Equal(t, 6*rows*in*out, got, "%v", placement)
	}
}

func TestFLOPsMatchCountsByHand(t *testing.T) {
	s, a, b := autograd.Default, leaf(4, 5, 7), leaf(7, 3)
	ids := op.Arange(s, 2)
	assert.Equal(t, 2*4*5*7*3, flopsOf(func() { op.MatMul(s, a, b) }))
	assert.Equal(t, 2*4*5*7*3, flopsOf(func() { op.Einsum(s, "bij,jk->kbi", []*autograd.Tensor{a, b}) }))
	assert.Equal(t, 4*5*7, flopsOf(func() { op.Multiply(s, a, 2) }))
	assert.Equal(t, 4*5*7, flopsOf(func() { op.Sum(s, a) }))
	assert.Equal(t, 2*3, flopsOf(func() { backward(op.Embedding(s, ids, b), b) }))
	assert.Zero(t, flopsOf(func() { op.Take(s, op.Concat(s, []*autograd.Tensor{a, a}), ids) }))
}

func TestAttentionCountsTheScoresThatQueriesSee(t *testing.T) {
	const heads, width, valueWidth = 2, 4, 3
	for _, c := range []struct {
		queries, keys, seen int
		causal              bool
	}{{3, 5, 15, false}, {3, 3, 1 + 2 + 3, true}, {2, 5, 1 + 2, true}, {4, 2, 1 + 2 + 2 + 2, true}} {
		q, k, v := leaf(heads, c.queries, width), leaf(heads, c.keys, width), leaf(heads, c.keys, valueWidth)
		var result *autograd.Tensor
		forward := flopsOf(func() {
			result = op.ScaledDotProductAttention(autograd.Default, q, k, v, op.WithIsCausal(c.causal))
		})
		assert.Equal(t, 2*heads*c.seen*(width+valueWidth), forward, "%+v", c)
		scoresAgain := 2 * heads * c.seen * width
		assert.Equal(t, 2*forward+scoresAgain, flopsOf(func() { backward(result, q, k, v) }), "%+v", c)
	}
}

func TestViewsTakeNoFLOPs(t *testing.T) {
	for _, record := range autograd.Ops() {
		for _, c := range sample.Cases(record) {
			for _, s := range stepsOf(func() { c.Call(autograd.Default, c.Inputs(autograd.Default)) }) {
				assert.True(t, s.FLOPs == 0 || s.FLOPs > 0 && !s.op.View, "%s in %v takes %v", s.op.Name, c, s.FLOPs)
			}
		}
	}
}
