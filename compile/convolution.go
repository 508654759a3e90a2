package compile

import (
	"slices"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/ops"
	"github.com/meshcast/meshcast/tensor"
)

var finishedConvolution = ops.Internal(friend.Key{}).FinishedConvolution()

// normalizedConvolution matches a conv2d and a batch norm with fixed statistics,
// and then perhaps a residual and a ReLU.
func normalizedConvolution(root *value) (pattern, func() []*node) {
	var convolution, norm *node
	var residual *value
	var rectifies bool
	normalized := isNode(&norm, ref.BatchNorm, isNode(&convolution, ref.Conv2D))
	summed := either(commutes(ref.Add, normalized, bind(&residual)), normalized)
	found := provided(either(setting(&rectifies, true, is(ref.ReLU, summed)), summed),
		"the convolution cannot be fused", func() bool {
			operands := slices.Concat(convolution.operands(), norm.operands(), []*value{root})
			operands = slices.DeleteFunc(operands, func(v *value) bool {
				return v == valueOf(norm.attr("num_batches_tracked"))
			})
			if residual != nil {
				operands = append(operands, residual)
			}
			isOther := func(v *value) bool {
				return v.spec == nil || v.device != tensor.CPU || v.spec.DType != tensor.Float32
			}
			made := convolution.results[0].spec
			return norm.attr("training").Scalar.Bits() == 0 &&
				!slices.ContainsFunc(operands, isOther) && made.NDim() == 4 &&
				made.Shape.Equal(root.spec.Shape) && (residual == nil || residual.spec.Shape.Equal(made.Shape)) &&
				!slices.ContainsFunc(made.Placements, dist.Placement.IsPartial)
		})
	return found, func() []*node {
		var b builder
		mean, of := norm.attr("running_mean"), convolution.attr
		scale := b.emit(ref.Rsqrt, b.emit(ref.Add, norm.attr("running_var"), norm.attr("eps")))
		if weight := norm.attr("weight"); !weight.IsNone() {
			scale = b.emit(ref.Multiply, scale, weight)
		}
		offset := valueOf(norm.attr("bias"))
		if offset == nil {
			offset = b.emit(ref.ZerosLike, mean)
		}
		return append(b.nodes,
			apply(root, finishedConvolution, of("input"), of("weight"), of("bias"), mean, scale, offset,
				residual.arg(), of("stride"), of("padding"), of("dilation"), of("groups"), rectifies))
	}
}
