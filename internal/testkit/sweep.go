package testkit

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// Sweep returns all the items, or under go test -short a seeded choice of about one in so many.
func Sweep[T any](items []T, oneIn int) []T {
	if !testing.Short() {
		return items
	}
	chosen := slices.Clone(items)
	rand.New(rand.NewPCG(1, 1)).Shuffle(len(chosen), func(i, j int) { chosen[i], chosen[j] = chosen[j], chosen[i] })
	return chosen[:(len(chosen)+oneIn-1)/oneIn]
}
