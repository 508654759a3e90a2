package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

// The lists are those that PyTorch has for GPUs, on every device.

type caster = func(bridge.Arg, tensor.DType) bridge.Arg

func init() {
	for _, r := range []*record{
		ref.MatMul, ref.RoutedLinear, ref.Einsum, ref.TensorDot, ref.VecDot, ref.ScaledDotProductAttention,
		ref.Conv1D, ref.Conv2D, ref.ConvTranspose1D, ref.ConvTranspose2D,
	} {
		tape.OnAutocast(r, func(s *autograd.Scope, args []bridge.Arg, cast caster) (*record, []bridge.Arg) {
			return r, castAll(args, cast, s.Autocast)
		})
	}
	for _, r := range []*record{
		ref.Acos, ref.Asin, ref.Cosh, ref.Sinh, ref.Tan, ref.Erfinv, ref.Exp,
		ref.Expm1, ref.Log, ref.Log10, ref.Log1p, ref.Log2,
		ref.Pow, ref.Square, ref.Reciprocal, ref.Rsqrt, ref.Softplus, ref.Softmax, ref.LogSoftmax, ref.LogSumExp,
		ref.Sum, ref.Prod, ref.CumulativeSum, ref.CumulativeProd, ref.VectorNorm, ref.Normalize, ref.CosineSimilarity,
		ref.LayerNorm, ref.RMSNorm, ref.GroupNorm, ref.Interpolate,
		ref.MSELoss, ref.L1Loss, ref.SmoothL1Loss, ref.KLDiv, ref.NLLLoss, ref.BinaryCrossEntropyWithLogits,
	} {
		tape.OnAutocast(r, func(_ *autograd.Scope, args []bridge.Arg, cast caster) (*record, []bridge.Arg) {
			return r, castAll(args, cast, tensor.Float32)
		})
	}
	tape.OnAutocast(ref.Linear, autocastLinear)
	tape.OnAutocast(ref.RoutedFeedForward,
		func(s *autograd.Scope, args []bridge.Arg, cast caster) (*record, []bridge.Arg) {
			for _, i := range []int{expertsInput, expertsGateUp, expertsDown} {
				args[i] = cast(args[i], s.Autocast)
			}
			return ref.RoutedFeedForward, args
		})
	tape.OnAutocast(ref.CrossEntropy, func(_ *autograd.Scope, args []bridge.Arg, _ caster) (*record, []bridge.Arg) {
		return wideCrossEntropy, args
	})
	tape.OnAutocast(ref.LinearCrossEntropy,
		func(s *autograd.Scope, args []bridge.Arg, cast caster) (*record, []bridge.Arg) {
			args[0], args[1] = cast(args[0], s.Autocast), cast(args[1], s.Autocast)
			return wideHeadLoss, args
		})
}

func castAll(args []bridge.Arg, cast caster, dtype tensor.DType) []bridge.Arg {
	for i, a := range args {
		if list, ok := a.Object.(bridge.List); ok {
			args[i].Object = bridge.List(castAll(slices.Clone(list), cast, dtype))
		} else {
			args[i] = cast(a, dtype)
		}
	}
	return args
}

// autocastLinear leaves the weight and the bias to be rounded at each use, so backward keeps no copy of them,
// their gradients stay in float32, and a weight that is sharded to save memory stays so.
func autocastLinear(s *autograd.Scope, args []bridge.Arg, cast caster) (*record, []bridge.Arg) {
	isWide := func(a bridge.Arg) bool {
		return mayHold(a, func(dtype tensor.DType) bool { return dtype == tensor.Float64 })
	}
	if s.Recorder != nil || slices.ContainsFunc(args, isWide) || len(args) != len(ref.Linear.Params) {
		// A program for inference casts its weights once.
		return ref.Linear, castAll(args, cast, s.Autocast)
	}
	args[0] = cast(args[0], s.Autocast)
	return linearIn, append(args, bridge.Pack(s.Autocast), bridge.Pack(false))
}
