// Devices

package api

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/internal/xla"
	"github.com/meshcast/meshcast/nn"
	"github.com/meshcast/meshcast/tensor"
)

// Device is where a tensor's elements are, and where the ops on it run.
type Device int32

// The devices, in tensor's order.
const (
	DeviceCPU Device = iota
	DeviceMeta
	DeviceXlaCPU
	DeviceCUDA
)

func (d Device) open() tensor.Device {
	tensor.Device(d).Require()
	return tensor.Device(d)
}

// SetPackageFolders says where Python's packages are, among which are XLA's plugins.
// No other thread may be using meshcast yet.
func SetPackageFolders(folders []Path) { xla.Packages = func() []string { return folders } }

// Devices lists those that work here. It loads their plugins to find out.
func Devices() (devices []Device) {
	return each(tensor.Devices(), func(d tensor.Device) Device { return Device(d) })
}

// DeviceCheck fails, and says why, unless the device works here.
func DeviceCheck(device Device) { device.open() }

// DeviceDescribe says which GPUs, or stand-ins for them, this process has for one of XLA's devices.
func DeviceDescribe(device Device) (text string) {
	if device <= DeviceMeta {
		return ""
	}
	return tensor.Internal(friend.Key{}).Queue(device.open()).Description
}

// DeviceOrdinals gives the number by which other libraries know each unit of one of XLA's devices.
func DeviceOrdinals(device Device) (ordinals []int) {
	if device <= DeviceMeta {
		fault.Raise(fault.Value, "device %q has no units", device.open())
	}
	queue := tensor.Internal(friend.Key{}).Queue(device.open())
	for unit := range queue.Count {
		ordinals = append(ordinals, queue.Ordinal(unit))
	}
	return ordinals
}

// TensorDevice gives a tensor's device. The op "to_device" makes a copy on another.
func TensorDevice(tensor Tensor) (device Device) { return Device(tensor.Device()) }

// TensorUnit gives the unit of its device from which a tensor is shared with other libraries.
func TensorUnit(scope Scope, x Tensor) (unit int) {
	v := x.Value()
	defer v.Release()
	if v.Spec.IsDist() {
		return 0
	}
	if array := tensor.Internal(friend.Key{}).Array(v.Shard(0)); array != nil {
		scope.Block()
		unit = array.Unit()
	}
	return unit
}

// TensorTemplate gives zeros that take no memory, like a tensor but on a device, for the ops that end in "_like".
func TensorTemplate(scope Scope, like Tensor, device Device) (zeros Tensor) {
	return autograd.Internal(friend.Key{}).Template(scope, like, device.open())
}

// TensorsMove takes leaves to a device, in place.
func TensorsMove(scope Scope, tensors []Tensor, device Device) {
	nn.Move(scope, tensors, device.open())
}

// TensorsMaterialize builds meta tensors in place, on a device or, given meta, on the scope's.
func TensorsMaterialize(scope Scope, tensors []NamedTensor, device Device) {
	nn.Materialize(scope, forLayers(tensors), device.open())
}

// ProgramCounts counts XLA's programs: those that this process compiled, and those that it read from the disk.
type ProgramCounts struct{ Compiled, Read int }

// CountPrograms gives those counts.
func CountPrograms() (counts ProgramCounts) {
	return ProgramCounts{int(xla.Counts.Compiled.Load()), int(xla.Counts.Read.Load())}
}

// GPUOptions are the opt-ins for speed on a GPU.
type GPUOptions struct{ TF32, FlashAttention bool }

// GetGPUOptions gives those in force.
func GetGPUOptions() (options GPUOptions) {
	return GPUOptions{prim.TF32.Load(), prim.FlashAttention.Load()}
}

// SetTF32 says whether a GPU's float32 products may use TF32.
func SetTF32(on bool) { prim.TF32.Store(on) }

// SetFlashAttention says whether a GPU's attention may use cuDNN.
func SetFlashAttention(on bool) { prim.FlashAttention.Store(on) }
