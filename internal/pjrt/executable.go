package pjrt

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/meshcast/meshcast/internal/clib"
)

// Executable is a compiled program, ready to run.
type Executable uintptr

// Compile takes StableHLO text, and the result of CompileOptions.
func (c *Client) Compile(module string, options []byte) (Executable, error) {
	var l lender
	defer l.Unpin()
	fields, err := c.call(clientCompile, c.handle, l.program(module), lend(&l, options), uintptr(len(options)))
	return Executable(fields[4]), err
}

// inspect calls a function that takes the program apart from its devices.
func (c *Client) inspect(e Executable, f function) ([]uintptr, error) {
	unloaded, err := c.call(loadedGetExecutable, uintptr(e))
	if err != nil {
		return nil, err
	}
	defer c.invoke(executableDestroy, unloaded[1])
	return c.call(f, unloaded[1])
}

// Serialize returns bytes from which the same plugin, on the same kind of device, loads the program again.
func (c *Client) Serialize(e Executable) ([]byte, error) {
	fields, err := c.inspect(e, executableSerialize)
	if err != nil {
		return nil, err
	}
	defer clib.Call(fields[4], fields[3])
	return slices.Clone(unsafe.Slice(at[byte](fields[1]), fields[2])), nil
}

// ScratchBytes returns the size of a run's temporaries on each device, or 0 if the plugin does not tell.
func (c *Client) ScratchBytes(e Executable) int {
	fields, err := c.inspect(e, executableMemoryStats)
	if err != nil {
		return 0
	}
	return int(fields[5])
}

// Deserialize loads what Serialize returned. The plugin trusts those bytes.
func (c *Client) Deserialize(data []byte) (Executable, error) {
	var l lender
	defer l.Unpin()
	fields, err := c.call(executableDeserialize, c.handle, lend(&l, data), uintptr(len(data)))
	return Executable(fields[3]), err
}

// Unload frees a program, once its runs have ended.
func (c *Client) Unload(e Executable) { _, _ = c.call(loadedDestroy, uintptr(e)) }

// Execute starts a program that has the given number of results. It runs on one device, or if that is nil, on this
// process's replicas, in their order. The caller must call wait once.
func (c *Client) Execute(
	e Executable, on *Device, inputs [][]Buffer, results int,
) (outputs [][]Buffer, wait func() error, err error) {
	var l lender
	defer l.Unpin()
	var inputLists, outputLists []uintptr
	for _, in := range inputs {
		// The spare elements keep an empty list from having no address.
		out := make([]Buffer, results+1)
		inputLists = append(inputLists, lend(&l, append(slices.Clone(in), 0)))
		outputLists = append(outputLists, lend(&l, out))
		outputs = append(outputs, out[:results])
	}
	done := make([]uintptr, len(inputs))
	_, err = c.call(loadedExecute, uintptr(e), l.arguments(), lend(&l, inputLists), uintptr(len(inputs)),
		uintptr(len(inputs[0])), lend(&l, outputLists), lend(&l, done), cmp.Or(on, &Device{}).handle)
	return outputs, func() (first error) {
		for _, event := range done {
			first = cmp.Or(first, c.await(event))
		}
		return first
	}, err
}
