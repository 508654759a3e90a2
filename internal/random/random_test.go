package random

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
)

// The known answers are those that the generator's authors publish.
func TestBlockIsPhilox(t *testing.T) {
	require.Equal(t, [4]uint32{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}, Draw{}.Block(0))
	require.Equal(t, [4]uint32{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}, Draw{math.MaxUint64, math.MaxUint64}.Block(math.MaxUint64))
}

func TestWordsDependOnTheGlobalIndexAlone(t *testing.T) {
	draw, all := Draw{Seed: 3, Number: 4}, make([]uint64, 9)
	draw.Words(all, 0)
	for start := range all {
		rest := make([]uint64, len(all)-start)
		draw.Words(rest, start)
		require.Equal(t, all[start:], rest)
	}
}

func TestDistributions(t *testing.T) {
	words := make([]uint64, 100_000)
	New(1).Next().Words(words, 0)
	var uniform, normal, squared float64
	for _, word := range words {
		uniform, normal, squared = uniform+Uniform(word, 24), normal+Normal(word), squared+Normal(word)*Normal(word)
	}
	require.InDeltaSlice(t, []float64{0.5, 0, 1}, []float64{uniform / 1e5, normal / 1e5, squared / 1e5}, 0.015)
	require.Less(t, float32(Uniform(math.MaxUint64, 24)), float32(1))
	require.Equal(t, uint64(6), Below(math.MaxUint64, 7))
}
