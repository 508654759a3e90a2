package xla

import (
	"errors"
	"runtime"
	"unsafe"

	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/pjrt"
	"github.com/meshcast/meshcast/internal/prim"
)

func (b *backend) Ordinal(unit int) int {
	if b.gpus == nil {
		return 0
	}
	return b.client.Devices[unit].Ordinal
}

func (b *backend) View(unit int, t prim.Type, address uintptr) device.Buffer {
	buffer, err := b.client.View(b.client.Devices[unit], bufferTypes[t.DType], t.Shape, address)
	check("share another library's memory", err)
	return device.Buffer(buffer)
}

func (b *backend) Expose(buffer device.Buffer) uintptr {
	address, err := b.client.Expose(pjrt.Buffer(buffer))
	check("share a tensor's memory", err)
	return address
}

func (b *backend) Conceal(buffer device.Buffer) { b.client.Conceal(pjrt.Buffer(buffer)) }

func (b *backend) AwaitOthers(unit int) {
	if b.gpus != nil {
		check("wait for other libraries' work", b.gpus.synchronize(b.Ordinal(unit)))
	}
}

// synchronize waits for every stream of a GPU's primary context, which XLA, PyTorch and CuPy all use.
func (d *driver) synchronize(ordinal int) error {
	gpu, context := new(int32), new(uintptr)
	if err := d.call("cuDeviceGet", uintptr(unsafe.Pointer(gpu)), uintptr(ordinal)); err != nil {
		return err
	}
	if err := d.call("cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(context)), uintptr(*gpu)); err != nil {
		return err
	}
	// Each thread has its own current context.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	err := d.call("cuCtxPushCurrent_v2", *context)
	if err == nil {
		err = errors.Join(d.call("cuCtxSynchronize"), d.call("cuCtxPopCurrent_v2", uintptr(unsafe.Pointer(context))))
	}
	return errors.Join(err, d.call("cuDevicePrimaryCtxRelease_v2", uintptr(*gpu)))
}
