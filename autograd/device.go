package autograd

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

var toDevice = Register(&Op{
	Name: "to_device", Doc: "Returns x on another device. With remember set, a meta result keeps x for materialize.",
	Params: []bridge.Param{
		inputParam, {Name: "device", Kind: bridge.KindString},
		bridge.Param{Name: "remember", Kind: bridge.KindBool}.Or(false),
	},
	Samples: [][]any{{Sample{Shape: tensor.Shape{5, 2}}, "cpu"}},
	Define: func(d *Def) {
		device, remember := tensor.ParseDevice(d.Attr("device").Object.(string)), d.Bool("remember")
		d.Exchange(func(r *dist.Runner) {
			device.Require()
			r.Out = append(r.Out, values.Transfer(&r.Context, r.In[0], device))
			if remember && r.Out[0] != r.In[0] {
				values.Remember(r.Out[0], r.In[0])
			}
		})
		d.Grad(0, 0, Identity)
	},
})

// Device returns where the tensor's elements are.
func (t *Tensor) Device() tensor.Device {
	t.touchDry()
	return t.peek().value.Device()
}

// moveTo returns t on the device of a tensor that it is to be written to, or t itself if it is there.
func (s *Scope) moveTo(t *Tensor, device tensor.Device, what string) *Tensor {
	switch t.Device() {
	case device:
		return t
	case tensor.Meta:
		if currentRun() != nil {
			return t
		}
		fault.Raise(fault.Device, "a meta %s cannot be written to a tensor on %v (at %v)",
			what, device, settings.Site(&s.Settings))
	}
	return s.Apply(nil, toDevice, bridge.PackAll([]any{t, device.String(), true}))[0]
}

// working is the device on which the steps of an op make their constants, whatever the default is.
type working struct {
	device tensor.Device
	set    bool
}

func (s *Scope) workOn(device tensor.Device) { s.working = working{device, true} }

func (s *Scope) deviceForNew() tensor.Device {
	if s.working.set {
		return s.working.device
	}
	return s.Device
}
