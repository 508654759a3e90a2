// Package xla runs local programs on a PJRT plugin: it finds the plugin, compiles, and caches what it compiled.
package xla

import (
	"container/list"
	"crypto/sha256"
	"errors"
	"sync/atomic"
	"unsafe"

	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/pjrt"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/internal/stablehlo"
)

// loadedBytes bounds the programs that stay loaded. Each counts as its serialized size, and overhead besides.
const loadedBytes, overheadBytes = 512 << 20, 1 << 20

// Counts says how often a program was compiled, and how often it was read from the disk instead.
var Counts struct{ Compiled, Read atomic.Int64 }

// OnLoad, which only tests set, hears of each program that is not in memory yet.
var OnLoad func(module string)

// backend is a device.Backend.
type backend struct {
	client  *pjrt.Client
	options []byte
	// identity tells apart whatever makes a compiled program useless elsewhere.
	identity string
	disk     diskCache

	loaded map[[sha256.Size]byte]*list.Element
	// recent has the loaded programs, the most recently used last.
	recent list.List
	bytes  int
}

type loadedProgram struct {
	key        [sha256.Size]byte
	executable pjrt.Executable
	bytes      int
}

func check(what string, err error) {
	var reported *pjrt.Error
	switch {
	case err == nil:
	case errors.As(err, &reported) && reported.OutOfMemory:
		fault.Raise(fault.Memory, "the device has no room to %s: %v", what, err)
	default:
		fault.Raise(fault.Device, "XLA failed to %s: %v", what, err)
	}
}

var bufferTypes = [prim.DTypeCount]int{
	prim.Bool: 1, prim.Int8: 2, prim.Int16: 3, prim.Int32: 4, prim.Int64: 5,
	prim.Uint8: 6, prim.Uint16: 7, prim.Uint32: 8, prim.Uint64: 9,
	prim.Float16: 10, prim.Float32: 11, prim.Float64: 12, prim.BFloat16: 13,
}

func (b *backend) Upload(t prim.Type, data unsafe.Pointer) device.Buffer {
	buffer, err := b.client.Upload(bufferTypes[t.DType], t.Shape, data)
	check("take a tensor", err)
	return device.Buffer(buffer)
}

func (b *backend) Download(buffer device.Buffer, data unsafe.Pointer, bytes int) {
	check("return a tensor", b.client.Download(pjrt.Buffer(buffer), data, bytes))
}

func (b *backend) Free(buffer device.Buffer) { b.client.Destroy(pjrt.Buffer(buffer)) }

func (b *backend) Prepare(p *prim.Program) func([]device.Buffer) []device.Buffer {
	key := p.Key()
	if b.loaded[key] == nil {
		executable, bytes := b.load(stablehlo.Module(p))
		b.keep(loadedProgram{key, executable, bytes + overheadBytes})
	}
	b.recent.MoveToBack(b.loaded[key])
	executable := b.loaded[key].Value.(loadedProgram).executable
	return func(arguments []device.Buffer) []device.Buffer {
		results, err := b.client.Execute(executable, converted[pjrt.Buffer](arguments), len(p.Outputs))
		check("run a program", err)
		return converted[device.Buffer](results)
	}
}

func converted[To, From ~uintptr](handles []From) []To {
	all := make([]To, len(handles))
	for i, handle := range handles {
		all[i] = To(handle)
	}
	return all
}

func (b *backend) keep(program loadedProgram) {
	for b.bytes += program.bytes; b.bytes > loadedBytes && b.recent.Len() > 0; {
		oldest := b.recent.Remove(b.recent.Front()).(loadedProgram)
		delete(b.loaded, oldest.key)
		b.client.Unload(oldest.executable)
		b.bytes -= oldest.bytes
	}
	b.loaded[program.key] = b.recent.PushBack(program)
}

// load reads a module's executable from the disk, or else compiles it and writes it there.
func (b *backend) load(module string) (executable pjrt.Executable, bytes int) {
	if OnLoad != nil {
		OnLoad(module)
	}
	key := sha256.Sum256([]byte(b.identity + string(b.options) + module))
	if stored := b.disk.read(key); stored != nil {
		if executable, err := b.client.Deserialize(stored); err == nil {
			Counts.Read.Add(1)
			return executable, len(stored)
		}
	}
	executable, err := b.client.Compile(module, b.options)
	check("compile a program", err)
	Counts.Compiled.Add(1)
	serialized, err := b.client.Serialize(executable)
	if err == nil {
		b.disk.write(key, serialized)
	}
	return executable, max(len(serialized), len(module))
}
