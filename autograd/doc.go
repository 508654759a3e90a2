// Package autograd holds the Tensor handle, the op record and backward.
//
// [Scope.Apply] is the one way to run an op. It has the bridge validate and convert
// the arguments, looks up or makes the plan, runs the kernel on each rank and
// records a node for backward. Gradient formulas are themselves global ops, so
// they need no sharding rules and can be differentiated again.
//
// Tensors, values and nodes count their holders so that large buffers return
// to the pool promptly. Whatever a function returns, the caller holds, unless
// a [Scope] that owns its tensors does. Anything never released is collected.
package autograd
