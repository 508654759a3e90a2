// Package xla runs local programs on a PJRT plugin: it finds the plugin, compiles, and caches what it compiled.
package xla

import (
	"errors"
	"unsafe"

	"github.com/meshcast/meshcast/internal/clib"
	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/pjrt"
	"github.com/meshcast/meshcast/internal/prim"
)

// backend is a device.Backend.
type backend struct {
	client *pjrt.Client
	roster device.Roster
	// gpus is nil on the CPU plugin.
	gpus  *driver
	flags map[string]any
	// identity tells apart whatever makes a compiled program useless elsewhere.
	identity string
	disk     *diskCache
	loaded   programs
}

func failure(what string, err error) error {
	var reported *pjrt.Error
	switch {
	case err == nil:
		return nil
	case errors.As(err, &reported) && reported.OutOfMemory:
		return fault.New(fault.Memory, "the device has no room to %s: %v", what, err)
	default:
		return fault.New(fault.Device, "XLA failed to %s: %v", what, err)
	}
}

func check(what string, err error) {
	if err != nil {
		panic(failure(what, err))
	}
}

var bufferTypes = [prim.DTypeCount]int{
	prim.Bool: 1, prim.Int8: 2, prim.Int16: 3, prim.Int32: 4, prim.Int64: 5,
	prim.Uint8: 6, prim.Uint16: 7, prim.Uint32: 8, prim.Uint64: 9,
	prim.Float16: 10, prim.Float32: 11, prim.Float64: 12, prim.BFloat16: 13,
}

func (b *backend) Roster() device.Roster { return b.roster }

func (b *backend) Upload(unit int, t prim.Type, data unsafe.Pointer) device.Buffer {
	buffer, err := b.client.Upload(b.client.Devices[unit], bufferTypes[t.DType], t.Shape, data)
	check("take a tensor", err)
	return device.Buffer(buffer)
}

func (b *backend) Download(buffer device.Buffer, data unsafe.Pointer, bytes int) {
	check("return a tensor", b.client.Download(pjrt.Buffer(buffer), data, bytes))
}

func (b *backend) Copy(buffer device.Buffer, unit int) device.Buffer {
	copied, err := b.client.Copy(pjrt.Buffer(buffer), b.client.Devices[unit])
	check("copy a tensor", err)
	Counts.Copied.Add(1)
	return device.Buffer(copied)
}

func (b *backend) Free(buffer device.Buffer) { b.client.Destroy(pjrt.Buffer(buffer)) }

func (b *backend) Pooled() int {
	if b.gpus == nil {
		return 0
	}
	return b.gpus.pooled()
}

func (b *backend) Cached() int { return b.loaded.bytes }

func (b *backend) Trim() {
	for b.loaded.recent.Len() > 0 {
		b.unloadOldest()
	}
	if b.gpus != nil {
		b.gpus.trim()
	} else if trim := clib.Global("malloc_trim"); trim != 0 {
		clib.Call(trim, 0)
	}
}
