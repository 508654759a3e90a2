package dist_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/dist"
	kit "github.com/meshcast/meshcast/internal/testkit"
	"github.com/meshcast/meshcast/tensor"
)

func TestCacheTellsKeysApart(t *testing.T) {
	keys := func() []dist.Key {
		vector := dist.DenseSpec(tensor.Float32, tensor.Shape{4})
		all := []dist.Key{{}, {Owner: 1}, {Extra: []byte{0}}, {Specs: []*dist.Spec{nil, vector}}, {Specs: []*dist.Spec{vector, nil}}}
		for _, spec := range []*dist.Spec{
			vector, dist.DenseSpec(tensor.Float64, tensor.Shape{4}), dist.DenseSpec(tensor.Float32, tensor.Shape{4, 1}),
			vector.ReplicatedOn(kit.Mesh(2)), vector.ReplicatedOn(mc.NewMesh([]int{2}, "tp")), vector.On(kit.Mesh(2), dist.Placements{kit.S0}),
		} {
			all = append(all, dist.Key{Specs: []*dist.Spec{spec}})
		}
		return all
	}
	cache := new(dist.Cache[int])
	for i, key := range keys() {
		require.Nil(t, cache.Get(&key))
		cache.Put(&key, &i)
		clear(key.Specs)
	}
	for i, key := range keys() {
		require.Equal(t, &i, cache.Get(&key))
	}
}

func TestCacheIsBoundedAndNeverWrong(t *testing.T) {
	const entries = 30_000
	cache, kept := new(dist.Cache[uint64]), 0
	for owner := range uint64(entries) {
		cache.Put(&dist.Key{Owner: owner}, &owner)
	}
	for owner := range uint64(entries) {
		if found := cache.Get(&dist.Key{Owner: owner}); found != nil {
			require.Equal(t, owner, *found)
			kept++
		}
	}
	require.Greater(t, kept, entries/10)
	require.Less(t, kept, entries/2)
}
