package bridge_test

import (
	"fmt"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

func ExampleConvert() {
	var s tensor.Stream
	defer s.Close()
	mask := dist.FromDense(tensor.FromSlice(&s, []bool{true, false}, tensor.Shape{2}))
	mesh := dist.NewMesh([]int{2}, []int{0, 1}, []string{"dp"})
	operands := []bridge.Operand{
		{Name: "x", Spec: mask.Spec.On(mesh, dist.Placements{dist.Shard(0)})},
		{Name: "mask", Spec: mask.Spec, Value: mask.Retain()},
	}
	defer bridge.Release(operands)
	fmt.Println(bridge.Convert(&bridge.Settings{}, "where", operands), operands[1].Value.Spec.Placements, mask.Spec.IsDist())
	// Output: [0, 1] [Replicate()] false
}

func ExampleCall_Bind() {
	signature := bridge.Signature{Name: "scale", Params: []bridge.Param{
		{Name: "x", Kind: bridge.KindOperand},
		bridge.Param{Name: "gain", Kind: bridge.KindFloat}.Or(0.5),
	}}
	var call bridge.Call
	call.Bind(&signature, bridge.PackAll([]any{3}))
	call.Validate(&signature)
	fmt.Println(call.Args, call.Operands[0].Label())
	// Output: [3 0.5] x
}
