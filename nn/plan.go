package nn

import (
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
)

// Style is how a plan cuts a module.
type Style string

// The styles.
const (
	// ColWise cuts a Linear's output features, and an Embedding's columns.
	ColWise Style = "ColWiseParallel"
	// RowWise cuts a Linear's input features, and an Embedding's vocabulary.
	RowWise Style = "RowWiseParallel"
	// Sequence replicates a module's parameters and cuts its input along the sequence.
	Sequence Style = "SequenceParallel"
	// Expert deals out a stack of experts. On a module that has one, it does that and replicates the module's gate.
	Expert Style = "ExpertParallel"
)

// Duty is a move that a sequence-parallel plan asks of a module. Most have none, which is the empty Duty.
type Duty string

// The duties.
const (
	// CutInput is CutSequence of the first argument.
	CutInput Duty = "cut_input"
	// GatherInput is GatherSequence of the first argument.
	GatherInput Duty = "gather_input"
	// CutProduct is CutSequence of a Linear's product, before the bias is added.
	CutProduct Duty = "cut_product"
)

// The kinds of module that ColWise and RowWise apply to.
const (
	KindLinear    = "Linear"
	KindEmbedding = "Embedding"
)

// KindExperts is a module in which each parameter has the experts on its first axis.
const KindExperts = "Experts"

// Module describes one module of a tree. One that is reached by two names is listed under both.
type Module struct {
	Name, Kind string
	// Parameters are the module's own, by attribute name.
	Parameters []Named
	// Opaque marks a module that cannot take a Duty.
	Opaque bool
}

// PyTorch's models have these too: a Linear whose weight is (inputs, outputs), and a convolution,
// which is cut by channel.
const (
	kindFlippedLinear = "FlippedLinear"
	kindConvolution   = "Convolution"
)

var cuts = map[Style]map[string]map[string]dist.Placement{
	ColWise: {
		KindLinear:        {"weight": dist.Shard(0), "bias": dist.Shard(0)},
		KindEmbedding:     {"weight": dist.Shard(1)},
		kindFlippedLinear: {"weight": dist.Shard(1), "bias": dist.Shard(0)},
		kindConvolution:   {"weight": dist.Shard(0), "bias": dist.Shard(0)},
	},
	RowWise: {
		KindLinear:        {"weight": dist.Shard(1)},
		KindEmbedding:     {"weight": dist.Shard(0)},
		kindFlippedLinear: {"weight": dist.Shard(0)},
		kindConvolution:   {"weight": dist.Shard(1)},
	},
}

// Parallelize places parameters, in place, by a plan from glob patterns of module names to
// styles. It returns what each module must then do when it is called. A bad plan changes nothing.
func Parallelize(s *autograd.Scope, modules []Module, mesh *dist.Mesh, meshDim string, plan map[string]Style) []Duty {
	const op = "parallelize"
	defer fault.Name(op)
	requireMesh(mesh)
	dim, styles := mesh.Dim(meshDim), matchPlan(modules, plan)
	type choice struct {
		name      string
		placement dist.Placement
	}
	chosen := map[*autograd.Tensor]choice{}
	duties := make([]Duty, len(modules))
	var order []*autograd.Tensor
	passToExperts(modules, styles)
	anySequence := slices.Contains(styles, Sequence)
	for i, m := range modules {
		switch {
		case styles[i] == "":
			continue
		case styles[i] == Sequence:
			duties[i] = CutInput
		case styles[i] == Expert:
		case m.Kind != KindLinear && m.Kind != kindFlippedLinear || !anySequence:
		case styles[i] == ColWise:
			duties[i] = GatherInput
		default:
			duties[i] = CutProduct
		}
		for _, p := range m.Parameters {
			c := choice{strings.TrimPrefix(m.Name+"."+p.Name, "."), cuts[styles[i]][m.Kind][p.Name]}
			if styles[i] == Expert && m.Kind == KindExperts && p.Tensor.Spec().NDim() > 0 {
				c.placement = dist.Shard(0)
			}
			earlier, tied := chosen[p.Tensor]
			if tied && earlier.placement != c.placement {
				fault.Raise(fault.Value, "%s and %s are one tied parameter, but the plan makes it both %v and %v; "+
					"an Embedding's RowWiseParallel goes with a Linear's ColWiseParallel",
					earlier.name, c.name, earlier.placement, c.placement)
			}
			if on := p.Tensor.Spec().Mesh; on != nil && !on.Equal(mesh) {
				fault.Raise(fault.Mesh, "%s is on mesh %v but the plan is for mesh %v", c.name, on, mesh)
			}
			placementsOn(p.Tensor.SeenSpec(), mesh).With(dim, c.placement).Resolve(mesh, p.Tensor.Spec().Shape)
			if !tied {
				chosen[p.Tensor] = c
				order = append(order, p.Tensor)
			}
		}
	}
	for _, t := range order {
		s.Relocate(op, t, t.Spec().On(mesh, placementsOn(t.SeenSpec(), mesh).With(dim, chosen[t].placement)))
	}
	return duties
}

// parentOf returns the name of the module that has the named one, and what that calls it.
func parentOf(name string) (parent, own string) {
	dot := strings.LastIndex(name, ".")
	return name[:max(dot, 0)], name[dot+1:]
}

// mixturesAmong returns the names of the modules of experts, and of those that have one.
func mixturesAmong(modules []Module) map[string]bool {
	names := map[string]bool{}
	for _, m := range modules {
		parent, _ := parentOf(m.Name)
		if m.Kind == KindExperts {
			names[m.Name], names[parent] = true, true
		}
	}
	return names
}

// passToExperts gives the Expert style of a module to its experts, and to its gate unless that has another.
func passToExperts(modules []Module, styles []Style) {
	named := map[string]bool{}
	for i, m := range modules {
		if styles[i] == Expert {
			named[m.Name] = true
		}
	}
	for i, m := range modules {
		parent, own := parentOf(m.Name)
		if named[parent] && styles[i] == "" && (m.Kind == KindExperts || own == "gate") {
			styles[i] = Expert
		}
	}
}
