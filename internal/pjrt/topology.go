package pjrt

import (
	"unsafe"
)

// CompileFor compiles for one GPU that need not be there, and drops the result. The target is a GpuTargetConfigProto as text.
func (p *Plugin) CompileFor(target, module string, options []byte) error {
	var l lender
	defer l.Unpin()
	var named []namedValue
	for name, text := range map[string]string{"topology": "1x1x1", "target_config": target} {
		named = append(named, namedValue{
			size: unsafe.Sizeof(namedValue{}), name: lend(&l, []byte(name)), nameSize: uintptr(len(name)),
			value: lend(&l, []byte(text)), valueSize: uintptr(len(text)),
		})
	}
	created, err := p.call(topologyCreate, 0, 0, lend(&l, named), uintptr(len(named)))
	if err != nil {
		return err
	}
	defer p.invoke(topologyDestroy, created[4])
	compiled, err := p.call(compileForTopology, created[4], l.program(module), lend(&l, options), uintptr(len(options)))
	if err == nil {
		p.invoke(executableDestroy, compiled[5])
	}
	return err
}
