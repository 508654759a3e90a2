package api

import "github.com/meshcast/meshcast/internal/prim"

// SetTF32 says whether a GPU's float32 products may use TF32.
func SetTF32(on bool) (ok bool, err error) {
	prim.TF32.Store(on)
	return true, nil
}

// SetFlashAttention says whether a GPU's attention may use cuDNN.
func SetFlashAttention(on bool) (ok bool, err error) {
	prim.FlashAttention.Store(on)
	return true, nil
}

// GPUOptions returns those two choices, by their names in Python.
func GPUOptions() (options string, err error) {
	return encode(map[string]bool{"tf32": prim.TF32.Load(), "flash_attention": prim.FlashAttention.Load()}), nil
}
