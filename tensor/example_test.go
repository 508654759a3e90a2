package tensor_test

import (
	"fmt"

	"github.com/meshcast/meshcast/tensor"
)

func ExampleStream() {
	var s tensor.Stream
	defer s.Close()
	x := tensor.FromSlice(&s, []float32{1, 2, 3, 4, 5, 6}, tensor.Shape{2, 3})
	gram := s.MatMul(x, x.SwapAxes(0, 1), tensor.Float32)
	fmt.Println(gram.Shape(), tensor.ToSlice[float32](gram))
	// Output: (2, 2) [14 32 32 77]
}

func ExampleDense_Slice() {
	var s tensor.Stream
	defer s.Close()
	x := tensor.FromSlice(&s, []int64{0, 1, 2, 3, 4}, tensor.Shape{5})
	view := x.Slice(0, 4, 3, -2)
	fmt.Println(tensor.ToSlice[int64](view), view.Strides())
	// Output: [4 2 0] [-2]
}

func ExamplePromote() {
	fmt.Println(tensor.Promote(tensor.Uint8, tensor.Int8))
	// Output: int16 true
}
