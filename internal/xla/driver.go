package xla

import (
	"errors"
	"fmt"
	"math"
	"unsafe"

	"github.com/meshcast/meshcast/internal/clib"
)

// driver is the little that is needed of NVIDIA's, for what PJRT does not offer: counting GPUs before any is opened,
// and giving memory back.
type driver struct {
	library uintptr
	count   int
	// pools has the memory pool of each GPU in use, if XLA allocates from those.
	pools []uintptr
}

// These are values of CUmemPool_attribute.
const releaseThreshold, reservedBytes, usedBytes = 4, 5, 7

func openDriver() (*driver, error) {
	library, err := clib.Load("libcuda.so.1", false)
	if err != nil {
		return nil, errors.New(
			"no NVIDIA driver was found (libcuda.so.1); install one of version 580 or later, for CUDA 13")
	}
	d, count := &driver{library: library}, new(int32)
	if err = d.call("cuInit", 0); err == nil {
		err = d.call("cuDeviceGetCount", uintptr(unsafe.Pointer(count)))
	}
	d.count = int(*count)
	if d.count == 0 {
		return nil, errors.Join(
			errors.New("the NVIDIA driver shows no GPU; see nvidia-smi and CUDA_VISIBLE_DEVICES"), err)
	}
	return d, nil
}

//go:uintptrescapes
func (d *driver) call(name string, args ...uintptr) error {
	function := clib.Symbol(d.library, name)
	if function == 0 {
		return fmt.Errorf("the driver lacks %s", name)
	}
	if status := int32(clib.Call(function, args...)); status != 0 {
		return fmt.Errorf("%s failed with error %d", name, status)
	}
	return nil
}

// keepFreed has a GPU's pool keep what is freed until trim. XLA leaves it to return that at every wait, which is slow.
func (d *driver) keepFreed(ordinal int) error {
	gpu, pool, everything := new(int32), new(uintptr), new(uint64)
	*everything = math.MaxUint64
	if err := d.call("cuDeviceGet", uintptr(unsafe.Pointer(gpu)), uintptr(ordinal)); err != nil {
		return err
	}
	if err := d.call("cuDeviceGetDefaultMemPool", uintptr(unsafe.Pointer(pool)), uintptr(*gpu)); err != nil {
		return err
	}
	d.pools = append(d.pools, *pool)
	return d.call("cuMemPoolSetAttribute", *pool, releaseThreshold, uintptr(unsafe.Pointer(everything)))
}

func (d *driver) pooled() (bytes int) {
	for _, pool := range d.pools {
		bytes += max(d.attribute(pool, reservedBytes)-d.attribute(pool, usedBytes), 0)
	}
	return bytes
}

func (d *driver) attribute(pool, which uintptr) int {
	value := new(uint64)
	check("read a GPU's statistics", d.call("cuMemPoolGetAttribute", pool, which, uintptr(unsafe.Pointer(value))))
	return int(*value)
}

func (d *driver) trim() {
	for _, pool := range d.pools {
		check("give back a GPU's memory", d.call("cuMemPoolTrimTo", pool, 0))
	}
}
