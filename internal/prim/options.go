package prim

import (
	"os"
	"sync/atomic"
)

// TF32 and FlashAttention are the process's opt-ins for speed on a GPU. A node records them when it is made.
var TF32, FlashAttention atomic.Bool

func init() {
	TF32.Store(os.Getenv("MESHCAST_TF32") == "1")
	FlashAttention.Store(os.Getenv("MESHCAST_FLASH_ATTENTION") == "1")
}
