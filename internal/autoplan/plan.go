package autoplan

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/nn"
	"github.com/meshcast/meshcast/tensor"
)

// Plan says how a model, its batches and its optimizer lie on a mesh.
type Plan struct {
	Mesh *dist.Mesh
	// Stage is that of the optimizer, along the mesh's first dim, or 0 for none.
	Stage int
	// Inputs has the placements of each tensor of a batch.
	Inputs []dist.Placements
	// Parameters are in the model's order.
	Parameters []Entry
	// Reshards has the modules whose first tensor argument is moved, and Recompute those that run again in backward.
	Reshards  []Entry
	Recompute []string
	Notes     Notes
}

// Entry is a parameter's layout, or that of a module's argument, which has no shape.
type Entry struct {
	Name       string
	Placements dist.Placements
	Shape      tensor.Shape
}

func (f *search) planOf(c *candidate) *Plan {
	p := &Plan{Mesh: c.mesh, Stage: c.stage, Notes: Notes{IsForInference: !f.g.trains}}
	isCut := false
	for _, v := range f.g.inputs {
		p.Inputs, isCut = append(p.Inputs, c.layoutOf(v).placements(c.mesh)), isCut || c.layoutOf(v) != 0
	}
	if f.Mesh == nil && f.g.mesh == nil && c.mesh.NDim() == 1 && !isCut && c.stage == 0 {
		p.Mesh = dist.NewMesh(c.mesh.Shape(), nil, []string{"tp"})
	}
	for _, v := range f.g.parameters {
		p.Parameters = append(p.Parameters, Entry{v.name, c.layoutOf(v).placements(c.mesh), v.spec.Shape})
	}
	for _, n := range f.g.nodes {
		if n.op != nil {
			continue
		}
		if target, moves := c.choices[n.results[0]]; moves {
			p.Reshards = append(p.Reshards, Entry{Name: n.module, Placements: target.placements(c.mesh)})
		}
	}
	for _, block := range f.g.blocks()[:c.recomputed] {
		p.Recompute = append(p.Recompute, block.name)
	}
	return p
}

// Check raises an error, with the name of what does not fit, unless the plan is for a model with these parameters and modules.
func (p *Plan) Check(parameters []nn.Named, modules []string) {
	planned, known := map[string]*Entry{}, map[string]bool{}
	for i := range p.Parameters {
		planned[p.Parameters[i].Name] = &p.Parameters[i]
	}
	for _, each := range parameters {
		known[each.Name] = true
	}
	for _, entry := range p.Parameters {
		if !known[entry.Name] {
			fault.Raise(fault.Value, "the plan places %q, but the model has no such parameter", entry.Name)
		}
	}
	for _, each := range parameters {
		entry, spec := planned[each.Name], each.Tensor.Spec()
		switch {
		case entry == nil:
			fault.Raise(fault.Value, "the plan has no placements for the parameter %q", each.Name)
		case entry.Shape != nil && !entry.Shape.Equal(spec.Shape):
			fault.Raise(fault.Value, "the plan is for a parameter %q of shape %v, but the model's is %v", each.Name, entry.Shape, spec.Shape)
		case spec.IsDist() && !spec.Mesh.Equal(p.Mesh):
			fault.Raise(fault.Mesh, "%q is on mesh %v but the plan is for mesh %v", each.Name, spec.Mesh, p.Mesh)
		}
		checkAxes(each.Name, entry.Placements, spec.NDim())
	}
	names := slices.Clone(p.Recompute)
	for _, entry := range p.Reshards {
		names = append(names, entry.Name)
	}
	clear(known)
	for _, name := range modules {
		known[name] = true
	}
	for _, name := range names {
		if !known[name] {
			fault.Raise(fault.Value, "the plan reshards or recomputes %q, but the model has no such module that can do so", name)
		}
	}
}

func checkAxes(name string, placements dist.Placements, ndim int) {
	for _, each := range placements {
		if each.IsShard() && each.Axis() >= ndim {
			fault.Raise(fault.Value, "the plan gives %q the placement %v, but it has %d dimensions", name, each, ndim)
		}
	}
}

// Place gives the parameters their layouts, in place. A plan that does not fit changes nothing.
func (p *Plan) Place(s *autograd.Scope, parameters []nn.Named, modules []string) {
	const op = "Plan.apply"
	defer fault.Name(op)
	p.Check(parameters, modules)
	planned := map[string]dist.Placements{}
	for _, entry := range p.Parameters {
		planned[entry.Name] = entry.Placements
	}
	for _, each := range parameters {
		if spec := each.Tensor.SeenSpec().On(p.Mesh, planned[each.Name]); !spec.Equal(each.Tensor.SeenSpec()) {
			s.Relocate(op, each.Tensor, spec)
		}
	}
}
