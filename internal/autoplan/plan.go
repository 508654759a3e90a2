package autoplan

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/pipeline"
	"github.com/meshcast/meshcast/nn"
	"github.com/meshcast/meshcast/tensor"
)

// Plan says how a model, its batches and its optimizer lie on a mesh.
type Plan struct {
	Mesh *dist.Mesh
	// Stage is that of the optimizer, along StageDim, or 0 for none.
	Stage int
	// Inputs has the placements of each tensor of a batch.
	Inputs []dist.Placements
	// Parameters are in the model's order.
	Parameters []Entry
	// Reshards has the modules whose first tensor argument is moved, and Recompute those that run again in backward.
	Reshards  []Entry
	Recompute []string
	// Pipeline is nil if a batch runs whole.
	Pipeline *Pipeline
	Notes    Notes
}

// PipelineDim names the mesh dim along which a pipeline's stages lie.
const PipelineDim = "pp"

// Pipeline has the options of a plan's. With no cuts, it only accumulates gradients.
type Pipeline struct {
	SplitAt      []string `json:"split_at"`
	Microbatches int      `json:"microbatches"`
	Schedule     string   `json:"schedule"`
}

// StageDim names the first mesh dim that is not a pipeline's, or is empty if there is none.
func (p *Plan) StageDim() string {
	for _, name := range p.Mesh.DimNames() {
		if p.Pipeline == nil || name != PipelineDim {
			return name
		}
	}
	return ""
}

// Entry is a parameter's layout, or that of a module's argument, which has no shape.
type Entry struct {
	Name       string
	Placements dist.Placements
	Shape      tensor.Shape
}

func (f *search) planOf(c *candidate) *Plan {
	p := f.planWith(c, c.mesh, func(l layout) layout { return l })
	isCut := func(v *value) bool { return c.layoutOf(v) != 0 }
	if f.given() == nil && c.mesh.NDim() == 1 && !slices.ContainsFunc(f.g.inputs, isCut) && c.stage == 0 {
		p.Mesh = dist.NewMesh(c.mesh.Shape(), nil, []string{"tp"})
	}
	for _, block := range f.g.blocks()[:c.recomputed] {
		p.Recompute = append(p.Recompute, block.name)
	}
	return p
}

// planWith returns a plan with a candidate's stage and layouts, as they are on a mesh.
func (f *search) planWith(c *candidate, mesh *dist.Mesh, onMesh func(layout) layout) *Plan {
	p := &Plan{Mesh: mesh, Stage: c.stage, Notes: Notes{IsForInference: !f.g.trains}}
	for _, v := range f.g.inputs {
		p.Inputs = append(p.Inputs, onMesh(c.layoutOf(v)).placements(mesh))
	}
	for _, v := range f.g.parameters {
		p.Parameters = append(p.Parameters, Entry{v.name, onMesh(c.layoutOf(v)).placements(mesh), v.spec.Shape})
	}
	for _, n := range f.g.nodes {
		if n.op != nil {
			continue
		}
		if target, moves := c.choices[n.results[0]]; moves {
			p.Reshards = append(p.Reshards, Entry{Name: n.module, Placements: onMesh(target).placements(mesh)})
		}
	}
	return p
}

// Check raises an error, with the name of what does not fit,
// unless the plan is for a model with these parameters and modules.
// Those are in the model's order.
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
			fault.Raise(fault.Value, "the plan is for a parameter %q of shape %v, but the model's is %v",
				each.Name, entry.Shape, spec.Shape)
		case values.WholeOf(spec.Mesh) != nil:
			fault.Raise(fault.Value, "%q is on a stage of a pipeline already, so the model can take no other plan",
				each.Name)
		case p.isCut() && each.Tensor.Reducer() != nil:
			fault.Raise(fault.Value, "%q has a sharded optimizer already, so the model cannot be cut", each.Name)
		case spec.IsDist() && !spec.Mesh.Equal(p.Mesh):
			fault.Raise(fault.Mesh, "%q is on mesh %v but the plan is for mesh %v", each.Name, spec.Mesh, p.Mesh)
		}
		checkAxes(each.Name, entry.Placements, spec.NDim())
	}
	if p.isCut() {
		listed := make([]pipeline.Module, len(modules))
		for i, name := range modules {
			listed[i].Name = name
		}
		pipeline.StartsOf(listed, p.Pipeline.SplitAt)
	}
	clear(known)
	for _, name := range modules {
		known[name] = true
	}
	for _, name := range p.Hooked() {
		if !known[name] {
			fault.Raise(fault.Value,
				"the plan reshards or recomputes %q, but the model has no such module that can do so", name)
		}
	}
}

// Hooked names the modules that are recomputed, or whose argument is moved.
func (p *Plan) Hooked() []string {
	names := slices.Clone(p.Recompute)
	for _, entry := range p.Reshards {
		names = append(names, entry.Name)
	}
	return names
}

func (p *Plan) isCut() bool { return p.Pipeline != nil && len(p.Pipeline.SplitAt) > 0 }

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
