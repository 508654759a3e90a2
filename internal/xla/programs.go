package xla

import (
	"container/list"
	"crypto/sha256"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/internal/pjrt"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/internal/stablehlo"
)

// loadedBytes bounds the programs that stay loaded. Each counts as its serialized size, and overhead besides.
const loadedBytes, overheadBytes = 512 << 20, 1 << 20

// Counts says how often a program was compiled, and how often it was read from the disk instead.
// Copied has the copies between units that were not part of a collective.
var Counts struct{ Compiled, Read, Copied atomic.Int64 }

// OnLoad, which only tests set, hears of each program that is not in memory yet.
var OnLoad func(p *prim.Program)

// programs has those that are loaded.
type programs struct {
	byKey map[[sha256.Size]byte]*list.Element
	// recent has the most recently used last.
	recent list.List
	bytes  int
}

// executable is a device.Executable.
type executable struct {
	*backend
	key          [sha256.Size]byte
	handle       pjrt.Executable
	results      int
	isCollective bool
	// bytes is what it counts for while it is loaded.
	bytes, scratch int
}

// Load compiles the programs that are new on all cores.
func (b *backend) Load(programs []*prim.Program) []device.Executable {
	for b.loaded.bytes > loadedBytes && b.loaded.recent.Len() > 1 {
		b.unloadOldest()
	}
	all, fresh := make([]device.Executable, len(programs)), map[[sha256.Size]byte]*executable{}
	var work sync.WaitGroup
	cores, failures := make(chan struct{}, job.Threads), make([]error, len(programs))
	for i, p := range programs {
		key := p.Key()
		if known := b.loaded.byKey[key]; known != nil {
			b.loaded.recent.MoveToBack(known)
			all[i] = known.Value.(*executable)
			continue
		}
		if fresh[key] == nil {
			e := &executable{backend: b, key: key, results: len(p.Outputs), isCollective: p.Members() != nil}
			fresh[key] = e
			if OnLoad != nil {
				OnLoad(p)
			}
			cores <- struct{}{}
			work.Go(func() {
				defer func() { <-cores }()
				failures[i] = e.load(p)
			})
		}
		all[i] = fresh[key]
	}
	work.Wait()
	for key, e := range fresh {
		if e.handle != 0 {
			b.loaded.byKey[key], b.loaded.bytes = b.loaded.recent.PushBack(e), b.loaded.bytes+e.bytes
		}
	}
	for _, err := range failures {
		check("compile a program", err)
	}
	return all
}

func (b *backend) unloadOldest() {
	oldest := b.loaded.recent.Remove(b.loaded.recent.Front()).(*executable)
	delete(b.loaded.byKey, oldest.key)
	b.client.Unload(oldest.handle)
	b.loaded.bytes -= oldest.bytes
}

// load reads a program's executable from the disk, or else compiles it and writes it there.
func (e *executable) load(p *prim.Program) (err error) {
	var replicas []int
	for _, number := range p.Members() {
		replicas = append(replicas, e.client.All[number].ID)
	}
	module, options := stablehlo.Module(p, e.client.Platform != "cpu"), pjrt.CompileOptions(e.flagsFor(p), replicas)
	key := sha256.Sum256([]byte(e.identity + string(options) + module))
	stored := e.disk.read(key)
	if stored != nil {
		e.handle, err = e.client.Deserialize(stored)
	}
	if stored != nil && err == nil {
		Counts.Read.Add(1)
	} else {
		if e.handle, err = e.client.Compile(module, options); err != nil {
			return err
		}
		Counts.Compiled.Add(1)
		if stored, err = e.client.Serialize(e.handle); err == nil {
			e.disk.write(key, stored)
		}
	}
	e.bytes, e.scratch = max(len(stored), len(module))+overheadBytes, e.client.ScratchBytes(e.handle)
	return nil
}

// flagsFor picks what compiles a program soonest on the CPU.
func (b *backend) flagsFor(p *prim.Program) map[string]any {
	const tinyElements, longSteps = 1 << 18, 1 << 9
	elements, largest := 0, 0
	for _, n := range p.Steps {
		elements, largest = elements+min(n.Size(), tinyElements), max(largest, n.Size())
	}
	flags := maps.Clone(b.flags)
	switch {
	case b.gpus != nil:
	case elements < tinyElements:
		// It could never repay the optimisation of its machine code.
		flags["xla_backend_optimization_level"] = 0
	case largest >= tinyElements && len(p.Steps) >= longSteps:
		// These emitters take longer over a loop, but compile equal loops once, and a model's layers repeat theirs.
		flags["xla_cpu_use_fusion_emitters"] = true
		delete(flags, "xla_cpu_parallel_codegen_split_count")
	default:
		// At the next level, LLVM may spend seconds on unrolling one join.
		flags["xla_backend_optimization_level"] = 1
	}
	return flags
}

func (e *executable) ScratchBytes() int { return e.scratch }

func (e *executable) Start(units []int, arguments [][]device.Buffer) (results [][]device.Buffer, wait func() error) {
	on, inputs := &e.client.Devices[units[0]], make([][]pjrt.Buffer, len(units))
	for i := range inputs {
		inputs[i] = converted[pjrt.Buffer](arguments[i])
	}
	if e.isCollective {
		on = nil
		// The CPU plugin aborts the process if a member is very late, or never comes because its operand failed.
		for i := 0; e.gpus == nil && i < len(inputs); i++ {
			check("run a program", e.client.AwaitBuffer(inputs[i][0]))
		}
	}
	outputs, done, err := e.client.Execute(e.handle, on, inputs, e.results)
	check("run a program", err)
	for _, out := range outputs {
		results = append(results, converted[device.Buffer](out))
	}
	return results, func() error { return failure("run a program", done()) }
}

func converted[To, From ~uintptr](handles []From) []To {
	all := make([]To, len(handles))
	for i, handle := range handles {
		all[i] = To(handle)
	}
	return all
}
