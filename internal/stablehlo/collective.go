package stablehlo

import (
	"fmt"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/internal/prim"
)

// collective writes one for as many replicas as it has members, in their order.
func (w *writer) collective(n *prim.Node) value {
	size := n.Attributes[0]
	var rows []string
	for group := range slices.Chunk(slices.Clone(n.Attributes[1:]), size) {
		for i := range group {
			group[i] -= n.Members()[0]
		}
		rows = append(rows, "["+list(group)+"]")
	}
	groups := fmt.Sprintf("replica_groups = dense<[%s]> : tensor<%dx%dxi64>", strings.Join(rows, ", "), len(rows), size)
	op, details := "all_reduce", combiner("add", n.DType)+" {"
	switch n.Op {
	case prim.AllGather:
		op, details = "all_gather", "{all_gather_dim = 0 : i64, "
	case prim.ReduceScatter:
		op, details = "reduce_scatter", details+"scatter_dimension = 0 : i64, "
	case prim.AllToAll:
		op = "all_to_all"
		details = fmt.Sprintf("{split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = %d : i64, ", size)
	}
	return w.emit(op, n.Type, details+groups+"}", w.valuesOf(n.Operands)...)
}
