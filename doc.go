// Package meshcast is a tensor runtime in which dense and distributed tensors
// mix freely. Write a program for one device, say where a few tensors live with
// [Tensor.Distribute], and get the values and gradients of the dense program.
//
// Tensors are values: an op returns a new tensor, and a write changes only the
// tensor that it is called on. Goroutines may share tensors.
//
// Arithmetic on bad arguments panics with an [*Error], which [Try] turns into
// an error. Functions that touch files or other processes return errors.
//
// The gradient mode, the conversion policy, traces and a context are not process-wide.
// A [Scope] holds them; tensors carry it, and results inherit it.
// Closing a scope frees its tensors at once, and the collector frees the rest.
//
// The build tag meshcast_static leaves out MPI and XLA, so that a program without cgo is linked statically.
//
// # Where to look
//
// Each line names a source file, and what to start from in it.
//
//   - tensor.go: [Tensor], [FromSlice], [Values], [DType] and [ManualSeed]
//   - ops_gen.go: every op, such as [Tensor.MatMul] and [Zeros], generated from its record
//   - ops.go: an op's [Option], placing a new tensor with [On], and writes such as [Tensor.Update]
//   - index.go: [Tensor.At] and [Tensor.Set]
//   - mesh.go: [NewMesh], [Shard], [Tensor.Distribute], [Tensor.Reshard] and [LocalMap]
//   - grad.go: [Tensor.Backward], [Grad], [Function] and [Recompute]
//   - customop.go: ops of your own, with [NewCustomOp] and [CheckOp]
//   - scope.go: [NewScope], [NoGrad], [Autocast] and [WithContext]
//   - trace.go: what was converted, moved and run, in a [Trace]
//   - module.go: a struct as a [Module], its [Parameters] and its [StateDict]
//   - layers.go: [Linear], [Embedding], [Dropout], the norms, [Conv] and [MoE]
//   - optimizer.go: [NewOptimizer], [Optimizer.Shard] and [ClipGradNorm]
//   - parallelize.go: cutting a model by hand, with [Parallelize] and [NewPipeline]
//   - plan.go: having it cut by [AutoPlan], and its cost from [EstimateStep]
//   - compile.go: [Compile], [CompileStep] and [KVCache]
//   - checkpoint.go: [SaveState] and [LoadState], and safetensors with [Save] and [Load]
//   - runtime.go: the [Device], threads, memory, and [Main] for a job of several processes
//   - errors.go: [Error], its kinds, and [Try]
//
// Pretrained models are in [github.com/meshcast/meshcast/models], and their tokenizers in
// [github.com/meshcast/meshcast/tokenizer]. Most programs need no other package of this module.
package meshcast

//go:generate go run ./internal/gen/bootstrap
