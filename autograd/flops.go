package autograd

// unstated marks FLOPs that an op's Define left to the default.
const unstated = -1

// SetFLOPs states the floating-point operations of one call, on the global tensors. A multiply-add counts as two.
// The default is one for each element of the largest operand or result, and none for a view or without a kernel.
func (machinery) SetFLOPs(d *Def, count float64) { d.flops = count }

func (d *Def) defaultFLOPs(elements int) float64 {
	if d.op.View || d.work.Kernel == nil {
		return 0
	}
	return float64(elements)
}
