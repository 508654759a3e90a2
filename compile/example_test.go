package compile_test

import (
	"fmt"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/compile"
	"github.com/meshcast/meshcast/tensor"

	_ "github.com/meshcast/meshcast/ops"
)

// The second call replays the program on its own input, and the body does not run.
func ExampleCompiled_Call() {
	square := compile.Function{Body: autograd.Func(func(in []*autograd.Tensor) []*autograd.Tensor {
		fmt.Println("capturing")
		return []*autograd.Tensor{in[0].Scope().Op("multiply", in[0], in[0])}
	})}
	var compiled compile.Compiled
	defer compiled.Release()
	s := autograd.Default
	for _, start := range []int{0, 3} {
		results, _ := compiled.Call(s, square, compile.Inputs{Tensors: []*autograd.Tensor{s.Op("arange", start, start+3)}})
		fmt.Println(tensor.ToSlice[int](s.Read("example", results[0])))
	}
	// Output:
	// capturing
	// [0 1 4]
	// [9 16 25]
}
