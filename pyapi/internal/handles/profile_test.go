package handles

import (
	"testing"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
)

// BenchmarkSmallOps is the load that make profile records for the compiler: what a call from Python does in Go.
func BenchmarkSmallOps(b *testing.B) {
	scope, op := autograd.Default, Add(Op("add"))
	x := scope.Op("ones", []int{8, 8})
	dense := Add(x)
	sharded := Add(scope.Op("shard_tensor", x, dist.NewMesh([]int{2}, []int{0, 1}, nil), dist.Placements{dist.Shard(0)}))
	var vacancy Vacancy
	defer vacancy.Close()
	for b.Loop() {
		for _, pair := range [][2]ID{{dense, dense}, {sharded, sharded}, {sharded, dense}} {
			packed := [2]Packed{{Kind: KindHandle, Word: uint64(pair[0])}, {Kind: KindHandle, Word: uint64(pair[1])}}
			var argsRoom [2]bridge.Arg
			var resultsRoom [1]*autograd.Tensor
			args := Unpack(argsRoom[:0], unsafe.Pointer(&packed), len(packed))
			vacancy.Release(vacancy.Add(scope.Apply(resultsRoom[:0], Get[*autograd.Op](op, "an op"), args)[0]))
		}
	}
}
