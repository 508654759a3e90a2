package bridge

import (
	"fmt"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/tensor"
)

// Convert puts all the operands on one mesh and one device, and returns the mesh, or nil if all are
// dense. Dense operands become replicated and 0-d ones adopt the mesh; both share storage and
// communicate nothing. Operands on the CPU are copied to the device of the others. Only the
// operands change, never the tensors that they were read from.
func Convert(s *Settings, op string, operands []Operand) (mesh *dist.Mesh) {
	if leader := findLeader(operands); leader != nil {
		mesh = leader.Spec.Mesh
		convertLayouts(s, op, operands, leader)
	}
	for i := range operands {
		if v := operands[i].Value; v != nil && v.Device() != tensor.CPU {
			convertDevices(s, op, operands)
			break
		}
	}
	return mesh
}

func convertLayouts(s *Settings, op string, operands []Operand, leader *Operand) {
	mesh := leader.Spec.Mesh
	for i := range operands {
		o := &operands[i]
		if o.Spec == nil || o.Spec.Mesh.Equal(mesh) {
			continue
		}
		if !o.Spec.IsDist() && !s.Quiet && (s.Policy != PolicyAuto || s.Traces != nil) {
			s.admit(op, o, leader)
		}
		if o.Value == nil {
			continue
		}
		converted := o.Value.Replicate(mesh)
		wasDense := !o.Spec.IsDist()
		o.Value.Release()
		o.Value, o.Spec = converted, converted.Spec
		if job.Checked && wasDense {
			site := s.SiteForProcesses()
			converted.NameConversion(op, o.Label(), site.File, site.Line)
		}
	}
}

// findLeader returns the operand whose mesh the others take.
func findLeader(operands []Operand) *Operand {
	var leader *Operand
	for i := range operands {
		switch o := &operands[i]; {
		case o.Spec == nil || !o.Spec.IsDist():
		case leader == nil || (leader.Spec.NDim() == 0 && o.Spec.NDim() > 0):
			leader = o
		case o.Spec.NDim() > 0 && !o.Spec.Mesh.Equal(leader.Spec.Mesh):
			fault.Raise(fault.Mesh, "%s is on mesh %v but %s is on mesh %v; move one of them with dist.reshard",
				leader.Label(), leader.Spec.Mesh, o.Label(), o.Spec.Mesh)
		}
	}
	return leader
}

// admit applies the policy to one implicit conversion, and records it.
func (s *Settings) admit(op string, dense, leader *Operand) {
	if s.Policy != PolicyAuto {
		facts := fmt.Sprintf("%s is dense but %s is on mesh %v", dense.Label(), leader.Label(), leader.Spec.Mesh)
		s.applyPolicy(op, facts, "place it with dist.shard_tensor or dist.reshard", "it is treated as replicated")
	}
	s.recordConversion(Conversion{Op: op, Argument: dense.Label(), Mesh: leader.Spec.Mesh})
}

// AdmitFallback applies the policy to an op that a library is about to run on gathered tensors, and records it.
func (s *Settings) AdmitFallback(_ friend.Key, op, library string) {
	defer fault.Name(op)
	if s.Policy != PolicyAuto {
		s.applyPolicy(op, "meshcast has no op for this call", "give "+library+" unsharded tensors",
			"it is gathered and run by "+library)
	}
	if s.Traces != nil {
		f := Fallback{op, s.host().Site()}
		s.record(func(t *Trace) { t.fallbacks = append(t.fallbacks, f) })
	}
}

func (s *Settings) applyPolicy(op, facts, remedy, outcome string) {
	if s.Policy == PolicyError {
		fault.Raise(fault.Conversion, "%s, and the conversion policy is \"error\"; %s", facts, remedy)
	}
	s.host().Warn(fmt.Sprintf("%s: %s, so %s", op, facts, outcome))
}
