// Package pipeline runs a model's stages on parts of a mesh, and a batch through them in micro-batches.
//
// The user's function runs once for each micro-batch, on a thread that stops wherever a stage ends. Every process
// takes every action in one order, and those of other processes' stages cost it only their shapes. So that
// micro-batches do not change the answer, the function first runs on the whole batch with no weights: a rehearsal.
package pipeline

import (
	"slices"
	"strings"
	"sync"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/schedule"
)

var (
	tape     = autograd.Internal(friend.Key{})
	values   = dist.Internal(friend.Key{})
	settings = bridge.Internal(friend.Key{})
)

const (
	opName = "pipeline"
	// MostMicrobatches bounds the threads of a step.
	MostMicrobatches = 4096
)

// Module is one of a model's, by its dotted name, with its own parameters.
type Module struct {
	Name       string
	Parameters []*autograd.Tensor
}

// Options say how a model is cut and run.
type Options struct {
	// SplitAt names the module that starts each stage after the first.
	SplitAt []string
	// Mesh and MeshDim matter only if there are such stages.
	Mesh         *dist.Mesh
	MeshDim      string
	Microbatches int
	Schedule     string
	// Exact has a step give the whole batch's answer or an error.
	// Without it, each micro-batch's loss counts by its rows.
	Exact bool
	// FollowsWeights has a stage begin at the first use of one of its parameters, for a model that cannot call Enter.
	FollowsWeights bool
}

// Pipeline is a model that has been cut.
type Pipeline struct {
	Options
	// positions has a mesh for each, or is nil if there is only one stage.
	positions []*dist.Mesh
	dim       int
	// owners has each parameter with its stage, and holds it. ties has the later stages that share any.
	owners, ties []tie

	// running is held during a step, and guards what follows.
	running sync.Mutex
	step    *step
	// routes has the stages that have needed each result, so that it can set out for those as soon as it is made.
	routes map[birth][]int
}

type tie struct {
	parameter *autograd.Tensor
	stage     int
}

// New moves each parameter to its stage's part of the mesh. The modules are in the order of their names,
// each before those inside it. Bad options change nothing.
func New(s *autograd.Scope, modules []Module, options Options) *Pipeline {
	defer fault.Name(opName)
	if options.Microbatches < 1 || options.Microbatches > MostMicrobatches {
		fault.Raise(fault.Value, "microbatches must be between 1 and %d, got %d",
			MostMicrobatches, options.Microbatches)
	}
	p := &Pipeline{Options: options, routes: map[birth][]int{}}
	if len(p.SplitAt) == 0 {
		schedule.Check(p.Schedule, 1, 1)
		return p
	}
	starts := StartsOf(modules, p.SplitAt)
	if p.Mesh == nil {
		fault.Raise(fault.Type, "mesh must be a mesh, got None")
	}
	p.dim = p.Mesh.Dim(p.MeshDim)
	count := p.Mesh.Shape()[p.dim]
	schedule.Check(p.Schedule, p.Stages(), count)
	for position := range count {
		p.positions = append(p.positions, values.StageMesh(p.Mesh, p.dim, position))
	}
	p.owners = p.assign(modules, starts)
	for _, owner := range p.owners {
		if t := owner.parameter.Retain(); !p.isOn(t, owner.stage) {
			s.Relocate(opName, t, p.onStage(t.Spec(), owner.stage))
		}
	}
	return p
}

// StartsOf returns the place among the modules of each that starts a stage.
func StartsOf(modules []Module, splitAt []string) (starts []int) {
	for i, name := range splitAt {
		at := slices.IndexFunc(modules, func(m Module) bool { return m.Name == name })
		switch {
		case at < 0 || name == "":
			fault.Raise(fault.Value, "split_at has %.100q, but the model has no module of that name%s",
				name, hint(modules))
		case i > 0 && at == starts[i-1]:
			fault.Raise(fault.Value, "split_at has %q twice", name)
		case i > 0 && at < starts[i-1]:
			fault.Raise(fault.Value, "split_at has %q after %q, but it comes first in the model", name, splitAt[i-1])
		}
		starts = append(starts, at)
	}
	return starts
}

func hint(modules []Module) string {
	var names []string
	for _, m := range modules {
		if m.Name != "" && strings.Count(m.Name, ".") < 2 && len(names) < 8 {
			names = append(names, m.Name)
		}
	}
	if names == nil {
		return ""
	}
	return "; its first are " + strings.Join(names, ", ")
}

// assign gives each parameter to the first stage that has it, and notes the others.
func (p *Pipeline) assign(modules []Module, starts []int) (owners []tie) {
	stage, first := 0, map[*autograd.Tensor]int{}
	for i, m := range modules {
		if stage < len(starts) && i == starts[stage] {
			stage++
		}
		for _, t := range m.Parameters {
			if owner, isShared := first[t]; !isShared {
				if !p.isOn(t, stage) {
					p.requireMovable(m.Name, t)
				}
				first[t] = stage
				owners = append(owners, tie{t, stage})
			} else if !p.meshOf(owner).Equal(p.meshOf(stage)) && !slices.Contains(p.ties, tie{t, stage}) {
				p.ties = append(p.ties, tie{t, stage})
			}
		}
	}
	return owners
}

// isOn reports whether an earlier cut has put a parameter where this one needs it.
func (p *Pipeline) isOn(t *autograd.Tensor, stage int) bool {
	return t.Spec().IsDist() && t.Spec().Mesh.Equal(p.meshOf(stage))
}

func (p *Pipeline) requireMovable(module string, t *autograd.Tensor) {
	switch spec := t.Spec(); {
	case t.Reducer() != nil:
		fault.Raise(fault.Value, "%q has a parameter whose optimizer is sharded; call pipeline before shard_optimizer",
			module)
	case !spec.IsDist():
	case values.WholeOf(spec.Mesh) != nil:
		fault.Raise(fault.Value,
			"%q has a parameter that is on another stage already; to change a cut, load a checkpoint into a new model",
			module)
	case !spec.Mesh.Equal(p.Mesh):
		fault.Raise(fault.Mesh,
			"%q has a parameter on mesh %v, but the pipeline is on mesh %v; give parallelize the whole mesh",
			module, spec.Mesh, p.Mesh)
	case !spec.Placements[p.dim].IsReplicate():
		fault.Raise(fault.Mesh, "%q has a parameter that is %v along %q, which the stages need",
			module, spec.Placements[p.dim], p.MeshDim)
	}
}

// Stages counts them.
func (p *Pipeline) Stages() int { return len(p.SplitAt) + 1 }

// meshOf returns nil if the model is not cut.
func (p *Pipeline) meshOf(stage int) *dist.Mesh {
	if p.positions == nil {
		return nil
	}
	return p.positions[stage%len(p.positions)]
}

// isStage reports whether a mesh, which may be nil, has the ranks of a position.
func (p *Pipeline) isStage(mesh *dist.Mesh) bool {
	return mesh != nil && slices.ContainsFunc(p.positions, mesh.Equal)
}

func (p *Pipeline) covers(mesh *dist.Mesh) bool {
	return p.positions != nil && (p.Mesh.Equal(mesh) || p.isStage(mesh))
}

// onStage returns the layout on a stage of a value that is dense, or on a mesh that the pipeline covers.
func (p *Pipeline) onStage(spec *dist.Spec, stage int) *dist.Spec {
	if !spec.IsDist() {
		return spec.ReplicatedOn(p.meshOf(stage))
	}
	return spec.On(p.meshOf(stage), spec.Placements.Reduced().With(p.dim, dist.Replicate()))
}

// Release lets go of the parameters.
func (p *Pipeline) Release() {
	for _, t := range p.owners {
		t.parameter.Release()
	}
	p.owners, p.ties = nil, nil
}
