package bridge

import (
	"fmt"
	"slices"
	"time"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// Transfer records a copy between devices.
type Transfer struct {
	Op       string
	From, To tensor.Device
	// Bytes counts this process's shards, and replicas once.
	Bytes int
	Site  Site
}

// Transfers returns the copies between devices so far, in order.
func (t *Trace) Transfers() []Transfer {
	t.lock.Lock()
	defer t.lock.Unlock()
	return slices.Clone(t.transfers)
}

func (s *Settings) recordTransfer(copied Transfer) {
	if s.Traces != nil {
		copied.Site = s.host().Site()
		now := time.Since(clockStart)
		s.record(func(t *Trace) {
			t.transfers = append(t.transfers, copied)
			t.timeline.copied = append(t.timeline.copied, now)
		})
	}
}

// convertDevices brings the operands to the device of the one that is not on the CPU, or to meta if any is there.
func convertDevices(s *Settings, op string, operands []Operand) {
	leader := findDeviceLeader(operands)
	device := leader.Value.Device()
	c := dist.Context{Stream: tensor.Stream{Interrupt: s.Interrupt}}
	defer c.Stream.Close()
	for i := range operands {
		o := &operands[i]
		if o.Value == nil || o.Value.Device() == device {
			continue
		}
		from := o.Value.Device()
		s.admitCopy(op, o.Label(), from, leader.Label(), device)
		if device != tensor.Meta {
			s.recordTransfer(Transfer{Op: op, From: from, To: device, Bytes: values.HeldBytes(o.Spec)})
		}
		moved := values.Transfer(&c, o.Value, device)
		values.Remember(moved, o.Value)
		o.Value.Release()
		o.Value = moved
	}
}

func findDeviceLeader(operands []Operand) (leader *Operand) {
	var rival *Operand
	for i := range operands {
		o := &operands[i]
		if o.Value == nil || o.Value.Device() == tensor.CPU {
			continue
		}
		values.RaiseIfLost(o.Value)
		if leader == nil || o.Value.Device() == tensor.Meta {
			leader = o
		} else if o.Value.Device() != leader.Value.Device() {
			rival = o
		}
	}
	if rival != nil && leader.Value.Device() != tensor.Meta {
		refuseDevices(leader.Label(), leader.Value.Device(), rival.Label(), rival.Value.Device())
	}
	return leader
}

func refuseDevices(a string, onA tensor.Device, b string, onB tensor.Device) {
	fault.Raise(fault.Device, "%s is on %v but %s is on %v; move one of them with to_device", a, onA, b, onB)
}

func (s *Settings) admitCopy(op, name string, from tensor.Device, leader string, to tensor.Device) {
	if !s.Quiet && s.Policy != PolicyAuto {
		facts := fmt.Sprintf("%s is on %v but %s is on %v", name, from, leader, to)
		s.applyPolicy(op, facts, "move it with to_device", "it is copied there")
	}
}

// RecordTransfer adds a copy, with the user's current line, to the open traces.
func (machinery) RecordTransfer(s *Settings, copied Transfer) { s.recordTransfer(copied) }

// AdmitMove applies the policy to a tensor that must go to the device of its owner, as a gradient must.
func (machinery) AdmitMove(s *Settings, op, name string, from tensor.Device, owner string, to tensor.Device) {
	if from == to || from == tensor.Meta || to == tensor.Meta {
		return
	}
	if from != tensor.CPU && to != tensor.CPU {
		refuseDevices(owner, to, name, from)
	}
	s.admitCopy(op, name, from, owner, to)
}
