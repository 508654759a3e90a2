package compile_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/compile"
)

func TestTheReleasedKVCacheStillWorks(t *testing.T) {
	s, caches := autograd.Default, []*compile.KVCache{{}} //nolint:staticcheck // The old name is what is tested.
	var held bridge.Payload = caches[0]
	held.Retain()
	held.Release()
	step := compile.Function{Body: autograd.Func(func(in []*autograd.Tensor) []*autograd.Tensor {
		x := bridge.Pack(in[0])
		return []*autograd.Tensor{
			caches[0].Positions(in[0].Scope(), bridge.Pack(1), bridge.Arg{}),
			caches[0].Attend(in[0].Scope(), x, x, x, bridge.Arg{}),
		}
	})}
	var compiled compile.Compiled
	defer compiled.Release()
	token := (*autograd.Tensor)(mc.Ones([]int{1, 1, 1, 2}))
	for range 3 {
		compiled.Call(s, step, compile.Inputs{Tensors: []*autograd.Tensor{token}, Caches: caches})
	}
	assert.Equal(t, []int{1, 3}, []int{compiled.Captures(), caches[0].Len(s)})
	caches[0].Truncate(s, 2)
	assert.Equal(t, 2, (*mc.KVCache)(caches[0]).Len())
}
