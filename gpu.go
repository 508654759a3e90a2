package meshcast

import "github.com/meshcast/meshcast/internal/prim"

// GPUOptions are opt-ins for speed on a GPU. Both are off, unless MESHCAST_TF32 or MESHCAST_FLASH_ATTENTION is 1.
type GPUOptions struct {
	// TF32 lets float32 products round their operands to 10 bits of mantissa, and so use the tensor cores.
	TF32 bool
	// FlashAttention has cuDNN compute the attentions that it can: those of 16-bit floats with no dropout,
	// no mask but the causal one, and a width that is a multiple of 8, up to 128.
	FlashAttention bool
}

// SetGPUOptions sets the options of the whole process, for the ops that are called from now on.
func SetGPUOptions(options GPUOptions) {
	prim.TF32.Store(options.TF32)
	prim.FlashAttention.Store(options.FlashAttention)
}

// ReadGPUOptions returns the options that are in force.
func ReadGPUOptions() GPUOptions {
	return GPUOptions{TF32: prim.TF32.Load(), FlashAttention: prim.FlashAttention.Load()}
}
