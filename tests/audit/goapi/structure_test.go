package goapi

import (
	"slices"

	mc "github.com/meshcast/meshcast"
)

func init() {
	add(entry{family: operators, covers: "Tensor.At Tensor.Rows Tensor.Split", tensors: matrix,
		call: func(t tensors) tensors {
			parts := append(t[0].Split(7, mc.WithAxis(1))[5:], t[0].At(mc.From(1), []int{6, 0}))
			for _, row := range t[0].Rows() {
				parts = append(parts, row)
			}
			return parts
		}})
	add(entry{family: assignment, covers: "Tensor.Set", tensors: matrixAndVector, writes: true,
		call: func(t tensors) tensors { return tensors{t[0].Set(t[1], mc.Range(1, 4))} }})

	product := func(t []*mc.Tensor) []*mc.Tensor { return []*mc.Tensor{t[0].Mul(t[1])} }
	add(entry{family: operators, covers: "Recompute", tensors: matrixAndVector,
		call: func(t tensors) tensors { return mc.Recompute(product, t...) }})
	add(entry{family: operators, covers: "LocalMap.Apply", tensors: matrixAndVector,
		call: func(t tensors) tensors {
			var whole []mc.Placement
			if i := slices.IndexFunc(t, (*mc.Tensor).IsDist); i >= 0 {
				whole = make([]mc.Placement, t[i].Mesh().NDim())
			}
			return mc.LocalMap{Fn: product, In: [][]mc.Placement{whole, whole}, Out: [][]mc.Placement{whole}}.Apply(t...)
		}})
	add(entry{family: reading, covers: "FromLocal", tensors: matrix,
		call: func(t tensors) tensors {
			dense := t[0].Unshard()
			return tensors{mc.FromLocal(map[int]*mc.Tensor{0: dense.At(mc.To(3)), 1: dense.At(mc.From(3))}, mc.NewMesh([]int{2}), mc.Shard(0))}
		}})
}
