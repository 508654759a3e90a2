// Package tensor holds dense values and the kernels that compute on them.
//
// A [Dense] is a small description of strided memory. It owns nothing: a large
// buffer stays alive while the [Stream] that made it is open or while someone
// has retained it, and then returns to a pool. Kernels are methods of a Stream,
// so their temporaries need no cleanup. No kernel changes its inputs, and no
// result depends on the number of threads.
//
// Kernels trust their arguments; the op records validate them first.
package tensor
