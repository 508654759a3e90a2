package pjrt

import (
	"cmp"
	"errors"
	"slices"
	"unsafe"
)

// Client is a plugin's connection to its devices.
type Client struct {
	*Plugin
	handle uintptr
	// Devices has this process's, and All those of the processes that it has joined too, process by process.
	Devices, All []Device
	// Platform is a name such as "cpu" or "cuda", and Version the platform's.
	Platform, Version string
}

// Device is one GPU, or one of the CPU plugin's stand-ins.
type Device struct {
	handle uintptr
	// ID tells it from all others, and Ordinal is the driver's number for it, if it is this process's.
	ID, Process, Ordinal int
	// Kind is its model.
	Kind string
}

// NewClient connects to the devices. With a store, it joins the other processes that the options count.
func (p *Plugin) NewClient(options map[string]any, store Store) (*Client, error) {
	var l lender
	defer l.Unpin()
	list, count := l.named(options)
	get, put, tryGet := callbacksOf(store)
	created, err := p.call(clientCreate, list, count, get, 0, put, 0, 0, tryGet, 0)
	if err != nil {
		return nil, err
	}
	c := &Client{Plugin: p, handle: created[6]}
	c.Platform, c.Version = p.ask(clientPlatformName, c.handle), p.ask(clientPlatformVersion, c.handle)
	c.Devices, err = c.devices(clientAddressableDevices)
	if err != nil || len(c.Devices) == 0 {
		return nil, errors.Join(errors.New("the plugin found no device"), err)
	}
	for i, d := range c.Devices {
		c.Devices[i].Ordinal = p.askInt(deviceHardwareID, d.handle)
	}
	c.All, err = c.devices(clientDevices)
	return c, err
}

func (c *Client) devices(which function) (devices []Device, err error) {
	list, err := c.call(which, c.handle)
	if err != nil {
		return nil, err
	}
	for _, handle := range unsafe.Slice(at[uintptr](list[1]), list[2]) {
		found, err := c.call(deviceGetDescription, handle)
		if err != nil {
			return nil, err
		}
		devices = append(devices, Device{
			handle: handle, ID: c.askInt(descriptionID, found[1]), Process: c.askInt(descriptionProcess, found[1]),
			Kind: c.ask(descriptionKind, found[1]),
		})
	}
	slices.SortFunc(devices, func(a, b Device) int { return cmp.Or(a.Process-b.Process, a.ID-b.ID) })
	return devices, nil
}

// ask returns the text that a function gives for an object, or none.
func (p *Plugin) ask(f function, object uintptr) string {
	fields, _ := p.call(f, object)
	return text(fields[1], fields[2])
}

func (p *Plugin) askInt(f function, object uintptr) int {
	fields, _ := p.call(f, object)
	return int(int32(fields[1]))
}

// Buffer is an array in a device's memory.
type Buffer uintptr

// Upload copies row-major data, whose element type is a PJRT_Buffer_Type, to a device.
func (c *Client) Upload(to Device, element int, shape []int, data unsafe.Pointer) (Buffer, error) {
	var l lender
	defer l.Unpin()
	const onlyDuringCall = 0
	fields, err := c.call(bufferFromHost, c.handle, l.address(data), uintptr(element),
		lend(&l, shape), uintptr(len(shape)), 0, 0, onlyDuringCall, to.handle)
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

// Copy starts to copy a buffer to another of this process's devices.
func (c *Client) Copy(b Buffer, to Device) (Buffer, error) {
	fields, err := c.call(bufferToDevice, uintptr(b), to.handle)
	return Buffer(fields[2]), err
}

// AwaitBuffer returns once a buffer has its contents, or with the reason why it never will.
func (c *Client) AwaitBuffer(b Buffer) error {
	fields, err := c.call(bufferReadyEvent, uintptr(b))
	if err != nil {
		return err
	}
	return c.await(fields[1])
}

// Destroy frees a buffer, once the work that reads it has ended. One that was donated must be destroyed too.
func (c *Client) Destroy(b Buffer) { _, _ = c.call(bufferDestroy, uintptr(b)) }
