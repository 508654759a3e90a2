package autograd

// Optimized describes a tensor of an optimizer's state, for checkpoints.
type Optimized struct {
	// Parameter is what the state belongs to. It is not held, so it serves only to be compared.
	Parameter *Tensor
	// Movable lets a checkpoint move the data between ranks to even out their files.
	Movable bool
}

// MarkOptimized records that t is a part of an optimizer's state.
func (t *Tensor) MarkOptimized(o Optimized) { t.change(func() { t.more().optimized = o }) }

// Optimized returns what MarkOptimized recorded, or the zero value.
func (t *Tensor) Optimized() (o Optimized) {
	t.change(func() {
		if t.extras != nil {
			o = t.extras.optimized
		}
	})
	return o
}
