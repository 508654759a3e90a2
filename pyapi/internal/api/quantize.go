// Quantised weights. Such a weight is uint8 blocks, (rows, blocks, bytes), that stand for a matrix of some width and dtype

package api

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/weight"
)

// Quantize gives the blocks of a matrix, sharded as it is. The kind is "int8" or "int4".
func Quantize(scope Scope, matrix Value, kind string) (blocks Tensor) {
	return scope.Apply(nil, weight.Quantize, bridge.PackAll([]any{matrix, kind}))[0]
}

// QuantizedKindOfTiedTable gives the kind for a table that is also a head, in a model of the given kind.
func QuantizedKindOfTiedTable(kind string) (own string) { return weight.KindOfTiedTable(kind) }

// Dequantize gives the matrix that blocks stand for. It refuses writes, which would not reach them.
func Dequantize(scope Scope, blocks Tensor, width int, dtype DType) (matrix Tensor) {
	matrix = scope.Apply(nil, weight.Dequantize, bridge.PackAll([]any{blocks, width, dtype}))[0]
	autograd.Internal(friend.Key{}).MarkDequantized(matrix, blocks)
	return matrix
}

// QuantizedLinear is the op linear for a quantised weight. The bias may be none.
func QuantizedLinear(scope Scope, input, blocks, bias Value, width int, dtype DType) (result Tensor) {
	return scope.Apply(nil, weight.Linear, bridge.PackAll([]any{input, blocks, bias, width, dtype}))[0]
}

// QuantizedEmbedding is the op embedding for a quantised table.
func QuantizedEmbedding(scope Scope, input, blocks Value, width int, dtype DType) (rows Tensor) {
	return scope.Apply(nil, weight.Embedding, bridge.PackAll([]any{input, blocks, width, dtype}))[0]
}
