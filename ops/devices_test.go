package ops_test

import (
	"errors"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/sample"
	"github.com/meshcast/meshcast/tensor"
)

func TestEveryOpOnMeta(t *testing.T) { checkEveryOpOn(t, tensor.Meta) }

// checkEveryOpOn compares each op's samples, dense and in uneven or empty shards, with the CPU: results, gradients and layouts.
func checkEveryOpOn(t *testing.T, device tensor.Device) {
	for _, op := range autograd.Ops() {
		t.Run(op.Name, func(t *testing.T) {
			for _, c := range sample.Cases(op) {
				for _, mesh := range []*dist.Mesh{nil, dist.NewMesh([]int{3}, nil, nil)} {
					want, got := runOn(c, tensor.CPU, mesh), []*autograd.Tensor(nil)
					err := fault.Try(func() { got = runOn(c, device, mesh) })
					if device == tensor.Meta && (op.Effects != nil || op.Name == "to_device") && errors.Is(err, fault.Device) {
						require.Regexp(t, "depends on values|no values to read", err.Error())

						continue
					}
					require.NoError(t, err, c.String())
					require.Len(t, got, len(want), c.String())
					for i := range want {
						requireSame(t, c, want[i], got[i])
					}
				}
			}
		})
	}
}

// runOn returns the results and then the gradients. With a mesh, each input is cut along its last axis.
func runOn(c sample.Case, device tensor.Device, mesh *dist.Mesh) []*autograd.Tensor {
	s, inputs := autograd.Default.Nest(), c.Inputs(autograd.Default)
	s.Device = device
	for i, in := range inputs {
		if last := in.Spec().NDim() - 1; mesh != nil && last >= 0 {
			in = s.Op("shard_tensor", in, mesh, dist.Placements{dist.Shard(last)})
		}
		inputs[i] = s.Op("to_device", in, device.String())
		inputs[i].SetRequiresGrad(in.Spec().DType.IsFloat() && !cutsGradient[c.Op.Name])
	}
	random.Default.Seek(random.Draw{Seed: 1})
	results := s.Apply(nil, c.Op, c.Args(inputs))
	outputs, source := differentiable(results), rand.New(rand.NewPCG(1, 1))
	if len(outputs) == 0 {
		return results
	}
	seeds := make([]*autograd.Tensor, len(outputs))
	for i, out := range outputs {
		seeds[i] = sample.Draw(autograd.Default, autograd.Sample{Shape: out.Spec().Shape, DType: out.Spec().DType}, source)
	}
	return append(results, s.Grad(outputs, differentiable(inputs), seeds, autograd.GradOptions{AllowUnused: true})...)
}

func requireSame(t *testing.T, c sample.Case, want, got *autograd.Tensor) {
	t.Helper()
	if require.Equal(t, want == nil, got == nil, c.String()); want == nil {
		return
	}
	require.Equal(t, want.Spec().String(), got.Spec().String(), c.String())
	if got.Device() == tensor.Meta {
		return
	}
	tolerance := map[tensor.DType]float64{tensor.Float64: 1e-10, tensor.Float32: 1e-5, tensor.Float16: 2e-3, tensor.BFloat16: 1e-2}[want.Spec().DType]
	wanted, found := floats(want), floats(got)
	for i, x := range wanted {
		same := x == found[i] || math.IsNaN(x) && math.IsNaN(found[i]) || math.Abs(x-found[i]) <= tolerance*(1+math.Abs(x))
		require.True(t, same, "%v: want %v, got %v", c, wanted, found)
	}
}

func floats(t *autograd.Tensor) []float64 {
	var host tensor.Stream
	defer host.Close()
	return append([]float64(nil), tensor.Data[float64](host.Contiguous(host.Cast(autograd.Default.Read("test", t), tensor.Float64)))...)
}
