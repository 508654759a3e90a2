package optim

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/tensor"
)

// Internal serves meshcast's own packages.
func Internal(friend.Key) machinery { return machinery{} }

type machinery struct{}

// Buckets numbers each parameter by the bucket in which its gradient travels.
func (machinery) Buckets(s *autograd.Scope, o *Optimizer) []int {
	_, leave := o.enter(s, "")
	defer leave()
	bucketOf := map[*slot]int{}
	for i, members := range o.buckets(o.slots) {
		for _, slot := range members {
			bucketOf[slot] = i
		}
	}
	all := make([]int, len(o.slots))
	for i, slot := range o.slots {
		all[i] = bucketOf[slot]
	}
	return all
}

var (
	tensors = tensor.Internal(friend.Key{})
	values  = dist.Internal(friend.Key{})
	tape    = autograd.Internal(friend.Key{})
)

// ReshardOps returns the op that starts a reshard and gives a ticket, and the one that redeems that.
func (machinery) ReshardOps() (start, finish *autograd.Op) { return startReshard, finishReshard }
