package fused

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/tensor"
)

var (
	tensors = tensor.Internal(friend.Key{})
	tape    = autograd.Internal(friend.Key{})
)

// The labels of the axes that can be cut.
const (
	byBatch = iota
	byGroup
)

var (
	streamLabels = []int{byBatch, dist.Whole, dist.Whole}
	weightLabels = []int{byGroup, dist.Whole, dist.Whole}
	headLabels   = []int{byBatch, byGroup, dist.Whole, dist.Whole}
)

func required(name string) bridge.Param { return bridge.Param{Name: name} }

func nullable(name string) bridge.Param { return bridge.Param{Name: name, Nullable: true} }

func attribute(name string, kind bridge.Kind) bridge.Param {
	return bridge.Param{Name: name, Kind: kind}
}

// labelled gives the op labels for those of its operands that are present.
func labelled(d *autograd.Def, in [][]int, out ...[]int) {
	all := make([][]int, d.Operands())
	for i, labels := range in {
		if d.In(i) != nil {
			all[i] = labels
		}
	}
	d.Labels(all, out...)
}

// floats returns the elements of an operand, or nil for None.
func floats(l *dist.Local, operand int) []float32 {
	if !l.In[operand].Valid() {
		return nil
	}
	return tensor.Data[float32](l.Contiguous(l.Cast(l.In[operand], tensor.Float32)))
}
