package pjrt

import (
	"errors"
	"slices"
	"unsafe"

	"github.com/meshcast/meshcast/internal/clib"
)

// Client is a plugin's connection to the first of its devices.
type Client struct {
	*Plugin
	handle, device uintptr
	// Platform is a name such as "cpu" or "cuda", Version the platform's, and Kind the device's model.
	Platform, Version, Kind string
}

// NewClient connects to the devices, with options that are flags.
func (p *Plugin) NewClient(options map[string]bool) (*Client, error) {
	var l lender
	defer l.Unpin()
	const kindBool = 4
	var named []namedValue
	for name, on := range options {
		option := namedValue{size: unsafe.Sizeof(namedValue{}), kind: kindBool, valueSize: 1}
		option.name, option.nameSize = lend(&l, []byte(name)), uintptr(len(name))
		if on {
			option.value = 1
		}
		named = append(named, option)
	}
	created, err := p.call(clientCreate, lend(&l, named), uintptr(len(named)))
	if err != nil {
		return nil, err
	}
	c := &Client{Plugin: p, handle: created[6]}
	devices, err := p.call(clientAddressableDevices, c.handle)
	if err != nil || devices[2] == 0 {
		return nil, errors.Join(errors.New("the plugin found no device"), err)
	}
	c.device = *at[uintptr](devices[1])
	description, err := p.call(deviceGetDescription, c.device)
	if err != nil {
		return nil, err
	}
	c.Platform, c.Version = p.ask(clientPlatformName, c.handle), p.ask(clientPlatformVersion, c.handle)
	c.Kind = p.ask(descriptionKind, description[1])
	return c, nil
}

// ask returns the text that a function gives for an object, or none.
func (p *Plugin) ask(f function, object uintptr) string {
	fields, _ := p.call(f, object)
	return text(fields[1], fields[2])
}

// Buffer is an array in a device's memory.
type Buffer uintptr

// Upload copies row-major data, whose element type is a PJRT_Buffer_Type, to the device.
func (c *Client) Upload(element int, shape []int, data unsafe.Pointer) (Buffer, error) {
	var l lender
	defer l.Unpin()
	const onlyDuringCall = 0
	fields, err := c.call(bufferFromHost, c.handle, l.address(data), uintptr(element),
		lend(&l, shape), uintptr(len(shape)), 0, 0, onlyDuringCall, c.device)
	if err != nil {
		return 0, err
	}
	buffer := Buffer(fields[12])
	if err := c.await(fields[11]); err != nil {
		c.Destroy(buffer)
		return 0, err
	}
	return buffer, nil
}

// Download copies a buffer to the host. Programs give their results the default layout, which is row-major.
func (c *Client) Download(b Buffer, data unsafe.Pointer, bytes int) error {
	var l lender
	defer l.Unpin()
	fields, err := c.call(bufferToHost, uintptr(b), 0, l.address(data), uintptr(bytes))
	if err != nil {
		return err
	}
	return c.await(fields[4])
}

// Destroy frees a buffer. One that was donated must be destroyed too.
func (c *Client) Destroy(b Buffer) { _, _ = c.call(bufferDestroy, uintptr(b)) }

// Executable is a compiled program, loaded on the device.
type Executable uintptr

// Compile takes StableHLO text, and the result of CompileOptions.
func (c *Client) Compile(module string, options []byte) (Executable, error) {
	var l lender
	defer l.Unpin()
	fields, err := c.call(clientCompile, c.handle, l.program(module), lend(&l, options), uintptr(len(options)))
	return Executable(fields[4]), err
}

// Serialize returns bytes from which the same plugin, on the same kind of device, loads the program again.
func (c *Client) Serialize(e Executable) ([]byte, error) {
	unloaded, err := c.call(loadedGetExecutable, uintptr(e))
	if err != nil {
		return nil, err
	}
	defer c.invoke(executableDestroy, unloaded[1])
	fields, err := c.call(executableSerialize, unloaded[1])
	if err != nil {
		return nil, err
	}
	defer clib.Call(fields[4], fields[3])
	return slices.Clone(unsafe.Slice(at[byte](fields[1]), fields[2])), nil
}

// Deserialize loads what Serialize returned. The plugin trusts those bytes.
func (c *Client) Deserialize(data []byte) (Executable, error) {
	var l lender
	defer l.Unpin()
	fields, err := c.call(executableDeserialize, c.handle, lend(&l, data), uintptr(len(data)))
	return Executable(fields[3]), err
}

// Unload frees a program.
func (c *Client) Unload(e Executable) { _, _ = c.call(loadedDestroy, uintptr(e)) }

// Execute runs a program that has the given number of results, and waits for it.
func (c *Client) Execute(e Executable, inputs []Buffer, results int) ([]Buffer, error) {
	var l lender
	defer l.Unpin()
	// The spare elements keep an empty list from having no address.
	in, out, done := append(slices.Clone(inputs), 0), make([]Buffer, results+1), make([]uintptr, 1)
	inputLists, outputLists := []uintptr{lend(&l, in)}, []uintptr{lend(&l, out)}
	_, err := c.call(loadedExecute, uintptr(e), l.arguments(),
		lend(&l, inputLists), 1, uintptr(len(inputs)), lend(&l, outputLists), lend(&l, done))
	if err != nil {
		return nil, err
	}
	if err := c.await(done[0]); err != nil {
		for _, b := range out[:results] {
			c.Destroy(b)
		}
		return nil, err
	}
	return out[:results], nil
}
