package pjrt

import "strconv"

// CompileFor compiles for GPUs that need not be there, and drops the result.
// The target is a GpuTargetConfigProto as text.
func (p *Plugin) CompileFor(target string, count int, module string, options []byte) error {
	var l lender
	defer l.Unpin()
	list, length := l.named(map[string]any{"topology": "1x1x" + strconv.Itoa(count), "target_config": target})
	created, err := p.call(topologyCreate, 0, 0, list, length)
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
