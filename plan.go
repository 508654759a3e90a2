package meshcast

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/autoplan"
	"github.com/meshcast/meshcast/internal/estimate"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/nn"
)

// PlanOptions say what a plan is wanted for. The zero value of each is its default.
type PlanOptions struct {
	// With no Mesh, the plan has one of so many Ranks, or of the whole cluster.
	Mesh  *Mesh
	Ranks int
	// Cluster is this machine by default, and Memory, in bytes a rank, is the cluster's.
	Cluster *Cluster
	Memory  float64
	// Past TimeLimit, a minute by default, the best plan so far is returned.
	TimeLimit time.Duration
	// Inference plans the forward pass alone, even if that returns a loss.
	Inference bool
}

// ShardingPlan says how a model, its batches and its optimizer lie on a mesh.
type ShardingPlan struct {
	plan  *autoplan.Plan
	found *estimate.Estimate
	// pipe is that of the model which it was last applied to.
	pipe *Pipeline
}

// AutoPlan returns the quickest plan that fits, for training with AdamW if forward returns a loss. It changes nothing.
// Go has no hook on a module's call, so the plan reshards no module's argument, recomputes nothing and has no pipeline.
func AutoPlan(
	model Module, forward func(batch []*Tensor) *Tensor, batch []*Tensor, options PlanOptions,
) (plan *ShardingPlan, err error) {
	if forward == nil || slices.Contains(batch, nil) {
		return nil, &Error{Kind: ErrType, Op: "auto_plan", Message: "forward or a tensor of the batch is nil"}
	}
	err = fault.Try(func() {
		p := &autoplan.Problem{
			Batch: toInner(batch), Mesh: options.Mesh, Ranks: options.Ranks, Cluster: options.Cluster.orMeasured(),
			Memory: options.Memory, TimeLimit: options.TimeLimit, Pipelines: new(false),
		}
		if options.Inference {
			p.Mode = autoplan.Inference
		}
		for _, each := range NamedParameters(model) {
			p.Parameters = append(p.Parameters, autoplan.Parameter{
				Name: each.Name, Tensor: each.Tensor.inner(), Trained: each.Tensor.RequiresGrad(),
			})
		}
		p.Forward = func(*autograd.Scope) []*autograd.Tensor {
			scope := NewScope()
			defer scope.Close()
			return []*autograd.Tensor{forward(within(scope, batch)).inner().Retain()}
		}
		p.Judge = func(plan *autoplan.Plan) *estimate.Estimate {
			return (&ShardingPlan{plan: plan}).judge(model, forward, batch, p.Cluster)
		}
		plan = &ShardingPlan{}
		plan.plan, plan.found = autoplan.Search(autograd.Default, p)
	})
	if err != nil {
		return nil, err
	}
	return plan, nil
}

func within(scope *Scope, tensors []*Tensor) (all []*Tensor) {
	for _, t := range tensors {
		all = append(all, t.In(scope))
	}
	return all
}

func (p *ShardingPlan) judge(
	model Module, forward func([]*Tensor) *Tensor, batch []*Tensor, cluster *estimate.Cluster,
) *estimate.Estimate {
	return EstimateStep((*Cluster)(cluster), func(scope *Scope) {
		var optimizer *Optimizer
		if p.plan.Notes.IsForInference {
			scope.inner().NoGrad = true
		} else {
			optimizer = NewOptimizer(AdamW, Parameters(model), AdamW.Defaults())
			optimizer.ZeroGrad()
		}
		p.apply(model, optimizer)
		placed := p.ShardBatch(within(scope, batch)...)
		tape.RestartDryRun()
		loss := forward(placed)
		if optimizer != nil {
			loss.Backward()
			optimizer.Step()
		}
	}).whole
}

// LoadPlan reads a plan's file, which Python may have written too.
func LoadPlan(path string) (plan *ShardingPlan, err error) {
	err = fault.Try(func() { plan = &ShardingPlan{plan: autoplan.Load(path)} })
	return plan, err
}

// Mesh returns the plan's mesh.
func (p *ShardingPlan) Mesh() *Mesh { return p.plan.Mesh }

// Stage returns the optimizer's stage along the first mesh dim that is not a pipeline's, or 0 for none.
func (p *ShardingPlan) Stage() int { return p.plan.Stage }

// Pipeline returns the arguments that Apply gives [NewPipeline]. With no pipeline, they are nil and the zero options.
func (p *ShardingPlan) Pipeline() (splitAt []string, options PipelineOptions) {
	if own := p.plan.Pipeline; own != nil {
		return slices.Clone(own.SplitAt),
			PipelineOptions{Microbatches: own.Microbatches, Schedule: PipelineSchedule(own.Schedule)}
	}
	return nil, options
}

// Placements returns those of each parameter, by name.
func (p *ShardingPlan) Placements() map[string][]Placement {
	all := map[string][]Placement{}
	for _, entry := range p.plan.Parameters {
		all[entry.Name] = slices.Clone(entry.Placements)
	}
	return all
}

// Estimate returns the cost of a step under the plan, or nil if the plan was loaded.
func (p *ShardingPlan) Estimate() *Estimate {
	if p.found == nil {
		return nil
	}
	return outerEstimate(p.found)
}

// Summary says what was chosen and why, and how the usual recipes compare.
func (p *ShardingPlan) Summary() string { return p.plan.Summary(p.found) }

// Save writes a page if the path ends in .html, and otherwise JSON for [LoadPlan].
func (p *ShardingPlan) Save(path string) error {
	return fault.Try(func() { autoplan.Save(path, p.plan, p.found) })
}

// Apply places the model, and shards the optimizer unless that is nil. A plan that does not fit changes nothing.
func (p *ShardingPlan) Apply(model Module, optimizer *Optimizer) error {
	return fault.Try(func() { p.apply(model, optimizer) })
}

func (p *ShardingPlan) apply(model Module, optimizer *Optimizer) {
	var parameters []nn.Named
	for _, each := range NamedParameters(model) {
		parameters = append(parameters, nn.Named{Name: each.Name, Tensor: each.Tensor.inner()})
	}
	if names := p.plan.Hooked(); len(names) > 0 {
		defer fault.Name("Plan.apply")
		fault.Raise(fault.Value, "the plan reshards or recomputes %q, but Go has no hook on a module's call", names[0])
	}
	var modules []string
	for _, m := range walker.Members(model) {
		modules = append(modules, m.Name)
	}
	p.plan.Place(autograd.Default, parameters, modules)
	splitAt, options := p.Pipeline()
	if p.plan.Pipeline != nil {
		p.pipe = NewPipeline(model, p.plan.Mesh, splitAt, options)
	}
	if optimizer != nil && p.plan.Stage > 0 {
		optimizer.Shard(NewShardingStage(p.plan.Stage, p.plan.Mesh, p.plan.StageDim()))
	}
}

// Step places a batch, returns its loss, and adds its gradients to the parameters'. Any pipeline is that of the model
// which Apply was last given. In a NoGrad scope there is no backward pass.
func (p *ShardingPlan) Step(loss func(batch []*Tensor) *Tensor, batch ...*Tensor) *Tensor {
	switch {
	case loss == nil || slices.Contains(batch, nil):
		panic(&Error{Kind: ErrType, Op: "Plan.step", Message: "the function and the tensors must not be nil"})
	case p.pipe != nil:
		return p.pipe.Step(loss, p.ShardBatch(batch...)...)
	case p.plan.Pipeline != nil:
		panic(&Error{Kind: ErrValue, Op: "Plan.step", Message: "the plan has a pipeline; apply it to the model first"})
	}
	found := loss(p.ShardBatch(batch...))
	if found == nil {
		panic(&Error{Kind: ErrType, Op: "Plan.step", Message: "the function must return a tensor"})
	}
	if !scopeOf(batch...).NoGrad {
		found.Backward()
	}
	return found.Detach()
}

// ShardBatch returns the tensors of a batch in the plan's layouts. Every process must have the same batch.
func (p *ShardingPlan) ShardBatch(batch ...*Tensor) (placed []*Tensor) {
	if len(batch) != len(p.plan.Inputs) {
		defer fault.Name("ShardBatch")
		fault.Raise(fault.Value, "the plan is for a batch of %d tensors, got %d", len(p.plan.Inputs), len(batch))
	}
	for i, t := range batch {
		placed = append(placed, t.Reshard(p.plan.Mesh, p.plan.Inputs[i]...))
	}
	return placed
}

// Cluster describes devices and what joins them, in bytes and seconds, as docs/estimates.md says. Its fields are Name,
// Nodes, DevicesPerNode, Memory, FLOPs, Float32FLOPs, MemoryBandwidth, LinkBandwidth, NetworkBandwidth, Latency,
// Rates and Source.
type Cluster estimate.Cluster

// ClusterPreset returns nodes of eight GPUs of one kind: "a100", "h100" or "h200".
func ClusterPreset(name string, nodes int) *Cluster {
	preset := Cluster(estimate.Preset(name, nodes))
	return &preset
}

// MeasureCluster returns this machine or job. It takes a few seconds once, and is then cached.
// Every process must call it.
func MeasureCluster() *Cluster { return (*Cluster)(estimate.Measure(autograd.Default, false)) }

func (c *Cluster) orMeasured() *estimate.Cluster {
	if c == nil {
		c = MeasureCluster()
	}
	return (*estimate.Cluster)(c)
}

// Estimate is what a call would cost on a cluster.
type Estimate struct {
	// FLOPs is the work of all the ranks, and PeakBytes the most that the fullest one holds.
	Seconds, FLOPs float64
	PeakBytes      int
	// Collectives are those that a trace would have.
	Collectives []Collective

	whole *estimate.Estimate
}

func outerEstimate(whole *estimate.Estimate) *Estimate {
	e := &Estimate{Seconds: whole.Seconds, FLOPs: whole.FLOPs, PeakBytes: whole.PeakBytes, whole: whole}
	for _, c := range whole.Collectives {
		exchange := dist.Collective{Kind: dist.CollectiveKind(c.Kind), MeshDim: c.MeshDim, Bytes: c.Bytes}
		colon := max(strings.LastIndex(c.Site, ":"), 0)
		site := bridge.Site{File: c.Site[:colon]}
		site.Line, _ = strconv.Atoi(strings.TrimPrefix(c.Site[colon:], ":"))
		e.Collectives = append(e.Collectives, Collective{Collective: exchange, Op: c.Op, Site: site, NoRule: c.NoRule})
	}
	return e
}

// EstimateStep says what step would cost on a cluster, or with nil, on this machine. It changes no tensor: all that
// step uses on its own goroutine are on Meta meanwhile. What it makes in the scope is held until it ends.
func EstimateStep(cluster *Cluster, step func(s *Scope)) *Estimate {
	if step == nil {
		panic(&Error{Kind: ErrType, Op: "estimate", Message: "step is nil"})
	}
	scope := NewScope()
	defer scope.Close()
	return outerEstimate(estimate.Of(autograd.Default, cluster.orMeasured(), func(*autograd.Scope) { step(scope) }))
}

// Summary returns the time and the peak, and what they are made of.
func (e *Estimate) Summary() string { return e.whole.Summary() }

// Save writes a page if the path ends in .html, and otherwise JSON.
func (e *Estimate) Save(path string) error {
	return fault.Try(func() { autoplan.Save(path, nil, e.whole) })
}
