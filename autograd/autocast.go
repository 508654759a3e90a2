package autograd

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/tensor"
)

// autocastRule returns the call that stands for one under autocast. It may edit the arguments, which are not yet
// validated. cast gives a float tensor another dtype, and returns float64 and all else as it is.
type autocastRule = func(
	s *Scope, args []bridge.Arg, cast func(bridge.Arg, tensor.DType) bridge.Arg,
) (*Op, []bridge.Arg)

// autocasts is written only while packages initialise.
var autocasts = map[*Op]autocastRule{}

// OnAutocast says what becomes of the user's calls of an op under autocast.
func (machinery) OnAutocast(op *Op, rule autocastRule) { autocasts[op] = rule }

func (s *Scope) applyAutocast(dst []*Tensor, op *Op, args []bridge.Arg) []*Tensor {
	casts := s.Nest()
	casts.Owning = true
	defer casts.Close()
	made := map[*Tensor]*Tensor{}
	cast := func(a bridge.Arg, dtype tensor.DType) bridge.Arg {
		t, ok := a.Object.(*Tensor)
		if !ok || t == nil || t.Spec().DType == dtype || t.Spec().DType.Compute() != tensor.Float32 {
			return a
		}
		if made[t] == nil {
			made[t] = casts.run(asTypeOp, t, dtype)
			made[t].pinned = min(t.peek().pinned, inPlace)
		}
		return bridge.Arg{Object: made[t]}
	}
	args = slices.Clone(args)
	for _, p := range op.Params[min(len(args), len(op.Params)):] {
		if !p.Optional {
			return s.applyAsGiven(dst, op, args)
		}
		args = append(args, p.Default)
	}
	op, args = autocasts[op](s, args, cast)
	return s.applyAsGiven(dst, op, args)
}
