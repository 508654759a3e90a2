package main

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
)

func TestShardedTrainingGivesTheDenseLosses(t *testing.T) {
	mesh, text, random := mc.NewMesh([]int{2, 2}), readText(), rand.New(rand.NewPCG(0, 0))
	dense, sharded := newModel(), newModel()
	sharded.up = sharded.up.Distribute(mesh, mc.Replicate(), mc.Shard(1))
	sharded.down = sharded.down.Distribute(mesh, mc.Replicate(), mc.Shard(0))
	var losses []float64
	for range 5 {
		ids, next := sample(text, random)
		want := dense.step(ids, next)
		require.InEpsilon(t, want, sharded.step(ids.Distribute(mesh, mc.Shard(0), mc.Replicate()), next), 1e-5)
		losses = append(losses, want)
	}
	require.Less(t, losses[4], losses[0])
}
