package meshcast

import (
	"cmp"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/gomodel"
	"github.com/meshcast/meshcast/internal/pipeline"
	"github.com/meshcast/meshcast/internal/schedule"
	"github.com/meshcast/meshcast/nn"
)

// Style is how a plan cuts a module.
type Style = nn.Style

// The styles.
const (
	// ColWiseParallel shards a Linear's output features, or an Embedding's columns.
	ColWiseParallel = nn.ColWise
	// RowWiseParallel shards a Linear's input features, or an Embedding's vocabulary.
	RowWiseParallel = nn.RowWise
	// SequenceParallel runs a norm or a Dropout on shards of the last axis but one. The plan's
	// column-wise Linear layers then gather that axis, and the row-wise ones scatter it.
	SequenceParallel = nn.Sequence
	// ExpertParallel shards the experts of an MoE.
	// Tokens that are sharded on the same mesh dim travel to them and back.
	ExpertParallel = nn.Expert
)

// Plan maps glob patterns of dotted module names, in which a star also matches dots, to styles.
type Plan = map[string]Style

type follower interface{ follow(planned) }

// Parallelize shards, along one mesh dim, the parameters of the modules that the plan names.
// Ties, and every reference to a parameter, stay good. A bad plan changes nothing.
func Parallelize(model Module, mesh *Mesh, meshDim string, plan Plan) {
	var modules []nn.Module
	var layers []any
	byName := map[string]int{}
	for _, m := range walker.Members(model) {
		if m.Tensor == nil {
			byName[m.Name] = len(modules)
			layers = append(layers, m.Pointer())
			modules = append(modules, describe(m))
			continue
		}
		dot := strings.LastIndex(m.Name, ".")
		if i, ok := byName[m.Name[:max(dot, 0)]]; ok && !m.IsBuffer {
			modules[i].Parameters = append(modules[i].Parameters, nn.Named{Name: m.Name[dot+1:], Tensor: m.Tensor})
		}
	}
	for i, duty := range nn.Parallelize(autograd.Default, modules, mesh, meshDim, plan) {
		if duty != "" {
			layers[i].(follower).follow(planned{duty, mesh, meshDim})
		}
	}
}

func describe(m gomodel.Member) nn.Module {
	_, follows := m.Pointer().(follower)
	described := nn.Module{Name: m.Name, Kind: m.Struct.Type().String(), Opaque: !follows}
	switch m.Pointer().(type) {
	case *Linear:
		described.Kind = nn.KindLinear
	case *Embedding, *PaddedEmbedding:
		described.Kind = nn.KindEmbedding
	case *Experts:
		described.Kind = nn.KindExperts
	}
	return described
}

// ShardLayer puts every parameter and buffer on the mesh, in place. place is asked
// about each by name, and may be nil. Where it gives no placements, a dense tensor is replicated.
func ShardLayer(model Module, mesh *Mesh, place func(name string, t *Tensor) []Placement) {
	scope := NewScope(NoGrad())
	defer scope.Close()
	var targets []nn.Named
	var sources []*autograd.Tensor
	for _, entry := range walker.Named(model) {
		if place == nil {
			break
		}
		t := (*Tensor)(entry.Tensor)
		if placements := place(entry.Name, t); placements != nil {
			targets = append(targets, entry)
			sources = append(sources, t.In(scope).Reshard(mesh, placements...).inner())
		}
	}
	nn.Adopt(autograd.Default, targets, sources)
	nn.Replicate(autograd.Default, "shard_layer", walker.Tensors(model), mesh)
}

// ShardBatch returns t with axis 0 sharded along a mesh dim. Every process must have the same t.
func (t *Tensor) ShardBatch(mesh *Mesh, meshDim string) *Tensor {
	return (*Tensor)(nn.ShardBatch(t.inner().Scope(), t.inner(), mesh, meshDim))
}

// planned is what a sequence-parallel plan has asked of a layer.
type planned struct {
	duty    nn.Duty
	mesh    *Mesh
	meshDim string
}

func (p *planned) follow(plan planned) { *p = plan }

// perform moves x if the layer has that duty.
func (p *planned) perform(x *Tensor, duty nn.Duty) *Tensor {
	if p.duty != duty {
		return x
	}
	move := nn.CutSequence
	if duty == nn.GatherInput {
		move = nn.GatherSequence
	}
	return (*Tensor)(move(x.inner().Scope(), x.inner(), p.mesh, p.meshDim))
}

// PipelineSchedule is the order in which a pipeline's stages work on micro-batches.
type PipelineSchedule string

// The schedules. Only Interleaved can give a position along the mesh dim several stages.
const (
	GPipe       PipelineSchedule = schedule.GPipe
	OneFOneB    PipelineSchedule = schedule.OneFOneB
	Interleaved PipelineSchedule = schedule.Interleaved
	ZeroBubble  PipelineSchedule = schedule.ZeroBubble
)

// PipelineOptions adjust a pipeline. The zero value runs one micro-batch along the mesh dim "pp".
type PipelineOptions struct {
	MeshDim      string
	Microbatches int
	// Schedule is OneFOneB if it is empty.
	Schedule PipelineSchedule
	// Inexact weights each micro-batch's loss by its rows.
	// Otherwise a loss that micro-batches would change is an error.
	Inexact bool
}

// Pipeline is a model that has been cut into stages.
type Pipeline struct{ inner *pipeline.Pipeline }

// NewPipeline moves each stage's parameters to its part of the mesh, in place. splitAt names the module that starts
// each stage after the first, and a stage begins at the first use of one of its parameters. With no names, the mesh may
// be nil, and a step only accumulates gradients. Call it after Parallelize, and before the optimizer is sharded.
func NewPipeline(model Module, mesh *Mesh, splitAt []string, options PipelineOptions) *Pipeline {
	var modules []pipeline.Module
	for _, m := range walker.Members(model) {
		module := pipeline.Module{Name: m.Name}
		if m.IsParameter() {
			module.Parameters = []*autograd.Tensor{m.Tensor}
		}
		modules = append(modules, module)
	}
	return &Pipeline{pipeline.New(autograd.Default, modules, pipeline.Options{
		SplitAt: slices.Clone(splitAt), Mesh: mesh, MeshDim: cmp.Or(options.MeshDim, "pp"),
		Microbatches: cmp.Or(options.Microbatches, 1),
		Schedule:     string(cmp.Or(options.Schedule, OneFOneB)), Exact: !options.Inexact, FollowsWeights: true,
	})}
}

// Step returns the loss of a batch, and adds its gradients to the parameters'. It cuts the batch on axis 0, and calls
// loss on each piece, on goroutines that take turns. An exact pipeline first calls it on the whole batch, with no
// values for what depends on the parameters. In a NoGrad scope there is no backward pass.
// A step that fails changes no gradient.
func (p *Pipeline) Step(loss func(batch []*Tensor) *Tensor, batch ...*Tensor) *Tensor {
	if loss == nil || slices.Contains(batch, nil) {
		panic(&Error{Kind: ErrType, Op: "Pipeline.step", Message: "the function and the tensors must not be nil"})
	}
	s, body := scopeOf(batch...), callback(func(pieces []*Tensor) []*Tensor { return []*Tensor{loss(pieces)} })
	return (*Tensor)(p.inner.Step(s, toInner(batch), pipeline.Caller{Start: func() {
		// The step raises the error.
		go func() { _ = fault.Try(func() { p.inner.Work(s, body) }) }()
	}}))
}
