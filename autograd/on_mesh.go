package autograd

import "github.com/meshcast/meshcast/dist"

// HideLayouts has an op's Define see dense operands and no mesh, so that it can state only what the op means.
func (machinery) HideLayouts(op *Op) { op.hidesLayouts = true }

// OnMesh adds to what an op does about its operands' layouts. If they are on a mesh, adapt runs after Define and
// sees them. It may add to the rule, call Planned, or expand the op, which replaces all that was stated before.
func (machinery) OnMesh(d *Def, adapt func(d *Def)) { d.adaptations = append(d.adaptations, adapt) }

// describe runs an op's Define, and then what it asked for on a mesh.
func (d *Def) describe(mesh *dist.Mesh) {
	d.layoutsHidden = d.op.hidesLayouts && mesh != nil
	if !d.layoutsHidden {
		d.Mesh = mesh
	}
	d.op.Define(d)
	d.layoutsHidden, d.Mesh = false, mesh
	if mesh == nil {
		return
	}
	for _, adapt := range d.adaptations {
		adapt(d)
		if d.expand != nil {
			d.Kernel(nil)
			return
		}
	}
}

// IsOnMesh reports whether the functions that are passed to OnMesh will run.
func (machinery) IsOnMesh(d *Def) bool { return d.layoutsHidden || d.Mesh != nil }

// HasParam reports whether the op that is being defined has a parameter.
func (machinery) HasParam(d *Def, name string) bool {
	signature := d.op.Signature()
	return signature.Find(name) >= 0
}
