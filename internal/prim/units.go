package prim

import (
	"iter"
	"math/bits"
)

// Units is a set of a device's units, by their index in this process. A unit is one GPU, with a memory of its own.
type Units uint64

// MaxUnits is the most units that one process can use.
const MaxUnits = 64

// Unit returns the set with one unit.
func Unit(index int) Units { return 1 << index }

// Has reports whether a unit is in the set.
func (u Units) Has(index int) bool { return u&Unit(index) != 0 }

// First returns the lowest index, or 0 for the empty set.
func (u Units) First() int { return bits.TrailingZeros64(uint64(u)) % MaxUnits }

// All yields the indices in order.
func (u Units) All() iter.Seq[int] {
	return func(yield func(int) bool) {
		for rest := u; rest != 0 && yield(rest.First()); {
			rest &= rest - 1
		}
	}
}

// On returns n as computed on some units. Any other that needs it gets a copy.
func (n *Node) On(homes Units) *Node {
	placed := newNode(Placed, n.Type, nil, n)
	placed.Homes = homes
	return placed
}
