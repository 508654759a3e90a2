package api

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/xla"
	"github.com/meshcast/meshcast/nn"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
	"github.com/meshcast/meshcast/tensor"
)

func deviceOf(name string) tensor.Device {
	device := tensor.ParseDevice(name)
	device.Require()
	return device
}

// SetPackageFolders says where Python's packages are, among which are XLA's plugins. No other thread may be using meshcast yet.
func SetPackageFolders(folders string) (ok bool, err error) {
	defer guard(&err)
	var decoded []string
	for _, folder := range decode[[]string](folders) {
		decoded = append(decoded, decodePath(folder))
	}
	xla.Packages = func() []string { return decoded }
	return true, nil
}

// Devices returns the names of the devices that work here.
func Devices() (names string, err error) {
	defer guard(&err)
	var all []string
	for _, device := range tensor.Devices() {
		all = append(all, device.String())
	}
	return encode(all), nil
}

// DescribeDevice says which GPUs, or stand-ins for them, this process has for the named device. The others have none.
func DescribeDevice(name string) (description string, err error) {
	defer guard(&err)
	if device := deviceOf(name); device > tensor.Meta {
		description = tensor.Internal(friend.Key{}).Queue(device).Description
	}
	return description, nil
}

// CheckDevice fails, in op's name, unless the device works here.
func CheckDevice(op, name string) (ok bool, err error) {
	defer guard(&err)
	defer fault.Name(op)
	deviceOf(name)
	return true, nil
}

// DefaultDevice returns the name of the device on which a scope makes tensors.
func DefaultDevice(scope int64) (name string, err error) {
	defer guard(&err)
	return handles.Scope(scope).Device.String(), nil
}

// WithDefaultDevice returns a scope that makes tensors on the named device.
func WithDefaultDevice(scope int64, name string) (changed int64, err error) {
	defer guard(&err)
	defer fault.Name("default_device")
	return changeScope(scope, func(s *autograd.Scope) { s.Device = deviceOf(name) }), nil
}

// TensorDevice returns the name of a tensor's device.
func TensorDevice(tensor int64) (name string, err error) {
	defer guard(&err)
	return handles.Tensor(tensor).Device().String(), nil
}

// TensorUnit returns the unit of its device from which a tensor is shared with other libraries.
func TensorUnit(scope, id int64) (unit int64, err error) {
	defer guard(&err)
	v := handles.Tensor(id).Value()
	defer v.Release()
	if v.Spec.IsDist() {
		return 0, nil
	}
	if array := tensor.Internal(friend.Key{}).Array(v.Shard(0)); array != nil {
		handles.Scope(scope).Block()
		unit = int64(array.Unit())
	}
	return unit, nil
}

// UnitOrdinals returns the number by which other libraries know each unit of the named device, which is one of XLA's.
func UnitOrdinals(name string) (ordinals string, err error) {
	defer guard(&err)
	if deviceOf(name) <= tensor.Meta {
		fault.Raise(fault.Value, "device %q has no units", name)
	}
	queue := tensor.Internal(friend.Key{}).Queue(deviceOf(name))
	all := make([]int, queue.Count)
	for unit := range all {
		all[unit] = queue.Ordinal(unit)
	}
	return encode(all), nil
}

// TemplateOn returns the id of zeros that take no memory, like a tensor but on the named device.
func TemplateOn(scope, like int64, name string) (template int64, err error) {
	defer guard(&err)
	return handles.AddTensor(autograd.Internal(friend.Key{}).Template(handles.Scope(scope), handles.Tensor(like), deviceOf(name))), nil
}

// MoveTensors takes leaves to the named device, in place.
func MoveTensors(scope int64, tensors, name string) (ok bool, err error) {
	defer guard(&err)
	nn.Move(handles.Scope(scope), decodeTensors(tensors), deviceOf(name))
	return true, nil
}

// MaterializeTensors builds named meta tensors in place, on the named device or, for "meta", on the default one.
func MaterializeTensors(scope int64, tensors, name string) (ok bool, err error) {
	defer guard(&err)
	nn.Materialize(handles.Scope(scope), decodeNamed(tensors), deviceOf(name))
	return true, nil
}

// ProgramCounts returns how many of XLA's programs were compiled, and how many were read from the disk.
func ProgramCounts() (counts string, err error) {
	return encode([]int64{xla.Counts.Compiled.Load(), xla.Counts.Read.Load()}), nil
}
