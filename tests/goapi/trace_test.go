package goapi

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
)

func TestATraceHasEachOpsPlacements(t *testing.T) {
	mesh, trace := mc.NewMesh([]int{2}), mc.NewTrace()
	x := mc.Ones([]int{5, 4}).Distribute(mesh, mc.Shard(1))
	scope := mc.NewScope(mc.Traced(trace))
	defer scope.Close()
	x.In(scope).MatMul(mc.Ones([]int{4, 3})).Exp().UnsqueezeInPlace(0)

	var got []string
	for _, op := range trace.Ops() {
		got = append(got, fmt.Sprint(op.Op, op.Inputs, op.Planned, op.Outputs))
		require.True(t, op.Outputs[0].Mesh.Equal(mesh))
		require.Contains(t, op.Site.File, "trace_test.go")
	}
	require.Equal(t, []string{
		"matmul[[Shard(1)] dense] [[Shard(1)] [Shard(0)]] [[Partial()]]",
		"exp[[Partial()]] [[Replicate()]] [[Replicate()]]",
		"expand_dims[[Replicate()]] [[Replicate()]] [[Replicate()]]",
	}, got)
}
