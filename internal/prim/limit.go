package prim

import "github.com/meshcast/meshcast/internal/fault"

// mostBytes is more than any device has. XLA aborts the process when the sizes in a program add up past an int64.
const mostBytes = 1 << 40

// RequireRoom raises an error if no device could hold an array of this type.
func (t Type) RequireRoom() {
	bytes := float64(t.DType.Size())
	for _, n := range t.Shape {
		bytes *= float64(n)
	}
	if bytes >= mostBytes {
		fault.Raise(fault.Memory, "cannot allocate %.0f bytes (%.1f GiB)", bytes, bytes/(1<<30))
	}
}

// requireRoom checks what a primitive may store. A broadcast takes no memory, even to look things up in.
func requireRoom(op Op, result Type, operands []*Node) {
	if op == Broadcast || op == Reshape {
		return
	}
	result.RequireRoom()
	if op != Take {
		for _, operand := range operands {
			operand.RequireRoom()
		}
	}
}
