package pjrt

import "github.com/meshcast/meshcast/internal/clib"

const (
	bufferHoldOutside    function = 74
	bufferReleaseOutside function = 75
	bufferAddress        function = 76
	clientViewBuffer     function = 93
)

// View returns a row-major buffer on memory of a device that someone else owns. It must never be donated.
func (c *Client) View(on Device, element int, shape []int, address uintptr) (Buffer, error) {
	var l lender
	defer l.Unpin()
	// The header lets the callback for a deleted buffer be null, but the CPU plugin then aborts. This one does nothing.
	onDelete := clib.Global("getpid")
	fields, err := c.call(clientViewBuffer, c.handle, address, lend(&l, shape), uintptr(len(shape)),
		uintptr(element), 0, on.handle, onDelete)
	return Buffer(fields[10]), err
}

// Expose waits for a buffer's contents, and returns their address, which is good until Conceal.
func (c *Client) Expose(b Buffer) (uintptr, error) {
	if err := c.AwaitBuffer(b); err != nil {
		return 0, err
	}
	if _, err := c.call(bufferHoldOutside, uintptr(b)); err != nil {
		return 0, err
	}
	fields, err := c.call(bufferAddress, uintptr(b))
	if err != nil {
		c.Conceal(b)
	}
	return fields[1], err
}

// Conceal undoes one Expose.
func (c *Client) Conceal(b Buffer) { _, _ = c.call(bufferReleaseOutside, uintptr(b)) }
