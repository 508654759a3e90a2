package tensor

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/xla"
)

// Device is where a tensor's elements are, and where ops on it run.
type Device uint8

// The devices.
const (
	// CPU runs meshcast's own kernels.
	CPU Device = iota
	// Meta has shapes and layouts, but no elements.
	Meta
	// XLACPU runs on XLA's CPU plugin just what CUDA runs on a GPU.
	XLACPU
	// CUDA is an NVIDIA GPU, through XLA.
	CUDA
	deviceCount
)

var deviceNames = [deviceCount]string{"cpu", "meta", "xla_cpu", "cuda"}

func (d Device) String() string {
	if d >= deviceCount {
		return "invalid device"
	}
	return deviceNames[d]
}

// ParseDevice returns the device with a name, or raises an error. The device need not work here.
func ParseDevice(name string) Device {
	d := slices.Index(deviceNames[:], name)
	if d < 0 {
		fault.Raise(fault.Value, "device must be one of %q, got %.40q", deviceNames, name)
	}
	return Device(d)
}

// Devices lists the devices that work here. It loads their plugins to find out.
func Devices() (working []Device) {
	for d := range deviceCount {
		if fault.Try(d.Require) == nil {
			working = append(working, d)
		}
	}
	return working
}

// Require raises an error, which says what to install, unless the device works here.
func (d Device) Require() {
	if d > Meta {
		d.queue()
	}
}

var (
	queues  [deviceCount]atomic.Pointer[device.Queue]
	opening sync.Mutex
)

func (d Device) queue() *device.Queue {
	if d >= deviceCount {
		fault.Raise(fault.Value, "a device, and MESHCAST_DEVICE if it is set, must be one of %q", deviceNames)
	}
	if q := queues[d].Load(); q != nil {
		return q
	}
	opening.Lock()
	defer opening.Unlock()
	if queues[d].Load() == nil {
		backend, err := xla.Open(d == CUDA)
		if err != nil {
			fault.Raise(fault.Device, "device %q does not work here: %v", d, err)
		}
		queues[d].Store(device.NewQueue(backend))
	}
	return queues[d].Load()
}

func anyDeviceIsOpen() bool { return queues[XLACPU].Load() != nil || queues[CUDA].Load() != nil }

func openQueues() (open []*device.Queue) {
	for d := range queues {
		if q := queues[d].Load(); q != nil {
			open = append(open, q)
		}
	}
	return open
}
