package dist

import (
	"github.com/meshcast/meshcast/internal/ledger"
	"github.com/meshcast/meshcast/internal/pool"
)

// accounts says what a distributed spec's shards count for in the ledger.
type accounts struct {
	// owners has, at each position that holds a buffer, the ranks that share it.
	owners [][]*ledger.Account
	// sizes has each position's bytes, or 0 for a buffer that is too small to count.
	sizes []int
}

func (s *Spec) accounted() *accounts {
	if known := s.accounts.Load(); known != nil {
		return known
	}
	boxes := s.Boxes()
	a := &accounts{owners: make([][]*ledger.Account, len(boxes)), sizes: make([]int, len(boxes))}
	for position, account := range s.Mesh.accounts() {
		if holder := s.holders[position]; holder != elsewhere {
			a.owners[holder] = append(a.owners[holder], account)
		}
		if bytes := boxes[position].Bytes(); bytes >= pool.MinBytes {
			a.sizes[position] = bytes
		}
	}
	s.accounts.Store(a)
	return a
}

// ownersOf returns nil for a dense value, which every rank would hold.
func (s *Spec) ownersOf(position int) []*ledger.Account {
	if !s.IsDist() {
		return nil
	}
	return s.accounted().owners[position]
}

func (s *Spec) heldBytes() (bytes int) {
	for _, position := range s.Distinct() {
		bytes += s.boxes[position].Bytes()
	}
	return bytes
}
