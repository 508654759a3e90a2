package autoplan

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/estimate"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/tensor"
)

// Mode says what a plan is for.
type Mode int

// With Either, it is for training if the call returns a loss.
const (
	Either Mode = iota
	Training
	Inference
)

// Problem is what a plan is wanted for.
type Problem struct {
	Parameters []Parameter
	Batch      []*autograd.Tensor
	// Forward calls the model on the batch. The caller holds the results.
	Forward func(s *autograd.Scope) []*autograd.Tensor
	// Judge estimates the user's own code under a plan, which a replay of its ops only comes close to.
	// It raises an error if that code cannot run in the plan's pipeline.
	Judge func(*Plan) *estimate.Estimate
	// Progress, if set, hears how many of the parts of the search are done.
	Progress func(done, total int)
	Mode     Mode
	Cluster  *estimate.Cluster
	// With no Mesh, it chooses one of so many Ranks, or if that is 0, of the whole cluster.
	Mesh  *dist.Mesh
	Ranks int
	// Memory is bytes a rank, and 0 means the cluster's.
	Memory float64
	// TimeLimit is a minute if it is 0.
	TimeLimit time.Duration
	// Pipelines says whether the plan may run in stages and micro-batches.
	// With nil, it may if the mesh has a dim for them or the model is large.
	Pipelines *bool
}

const (
	// A graph of up to so many nodes is cheap to replay, so more is tried on it.
	smallGraph = 400
	beamWidth  = 192
	// On more ranks than these, a larger graph is tried on few shapes of mesh.
	manyRanks = 256
	// A larger graph is solved on only the meshes on which the recipes do best.
	mostMeshesSolved = 3
	// Stages change the time by less than this, so a layout that is slower by more is left there.
	hopeless = 1.15
	phases   = 6
)

type search struct {
	*Problem
	g        *graph
	scope    *autograd.Scope
	limit    float64
	deadline time.Time
	wasLate  atomic.Bool
	// tried has every candidate that has been simulated, and layouts one for each way to place the tensors.
	tried, layouts []*candidate
	meshes         int
	failure        error
	pipelining
}

// Search returns the plan and its estimate. Every process must call it, and gets the first one's.
func Search(s *autograd.Scope, p *Problem) (*Plan, *estimate.Estimate) {
	defer fault.Name("auto_plan")
	p.check()
	f := &search{
		Problem: p, scope: s, limit: cmp.Or(p.Memory, p.Cluster.Memory),
		deadline: time.Now().Add(cmp.Or(p.TimeLimit, time.Minute)),
	}
	f.g = capture(s, p)
	defer f.g.release()
	meshes := f.shapes()
	var answer struct {
		Plan, Error string
		Kind        fault.Kind
		Estimate    *estimate.Estimate
	}
	if job.Here.Count == 1 {
		return f.run(meshes)
	}
	if job.Here.Index == 0 {
		if err := fault.Try(func() {
			plan, found := f.run(meshes)
			answer.Plan, answer.Estimate = plan.Text(), found
		}); err != nil {
			answer.Kind, answer.Error = fault.From(err).Kind, fault.From(err).Message
		}
	}
	_ = json.Unmarshal([]byte(estimate.FromFirstProcess(s, "a plan", estimate.Encode(answer))), &answer)
	if answer.Error != "" {
		fault.Raise(answer.Kind, "%s", answer.Error)
	}
	return Parse(answer.Plan), answer.Estimate
}

func (p *Problem) check() {
	p.Cluster.Check()
	switch {
	case p.Mesh != nil && p.Ranks != 0 && p.Ranks != p.Mesh.Size():
		fault.Raise(fault.Value, "ranks is %d, but the mesh has %d; give one of them", p.Ranks, p.Mesh.Size())
	case p.Ranks < 0:
		fault.Raise(fault.Value, "ranks must be at least 1, got %d", p.Ranks)
	case !(p.Memory >= 0):
		fault.Raise(fault.Value, "memory must be above 0, got %v", p.Memory)
	case len(p.Parameters) == 0:
		fault.Raise(fault.Value, "the model has no parameters")
	}
}

// given returns the mesh that the plan must have, or nil.
func (f *search) given() *dist.Mesh { return cmp.Or(f.Mesh, f.g.mesh) }

func (f *search) ranks() int {
	switch {
	case f.given() != nil:
		return f.given().Size()
	case f.Ranks == 0 && f.Cluster.IsMeasured() && job.Here.Count > 1:
		return f.Cluster.Devices() * job.Here.RanksPerProcess
	default:
		return cmp.Or(f.Ranks, f.Cluster.Devices())
	}
}

// shapes returns the meshes to choose from: one dim, and each way to make two.
func (f *search) shapes() (meshes []*dist.Mesh) {
	given := f.given()
	if f.g.mesh != nil && (!given.Equal(f.g.mesh) || f.Ranks != 0 && f.Ranks != given.Size()) {
		fault.Raise(fault.Mesh, "some tensors are on mesh %v already, so the plan must be for that one", f.g.mesh)
	}
	ranks := f.ranks()
	switch {
	case ranks > f.Cluster.Devices() && !f.Cluster.IsMeasured():
		fault.Raise(fault.Value, "the plan is for %d ranks, but the cluster has %d devices", ranks, f.Cluster.Devices())
	case given != nil && given.NDim() > mostMeshDims:
		fault.Raise(fault.Value, "the mesh must have at most %d dims, got %d", mostMeshDims, given.NDim())
	case given != nil:
		return []*dist.Mesh{given}
	}
	const mostShapes = 12
	meshes = []*dist.Mesh{dist.NewMesh([]int{ranks}, nil, []string{"dp"})}
	for inner := 2; inner < ranks && len(meshes) < mostShapes; inner++ {
		if ranks%inner == 0 {
			meshes = append(meshes, dist.NewMesh([]int{ranks / inner, inner}, nil, []string{"dp", "tp"}))
		}
	}
	if len(f.g.nodes) <= smallGraph || ranks <= manyRanks {
		return meshes
	}
	// Here it is dear to simulate, and of no use, to cut a row among hundreds of ranks or a matrix among many nodes.
	first := slices.IndexFunc(meshes, func(m *dist.Mesh) bool { return m.Shape()[0] <= f.g.rows() })
	if first < 0 {
		first = slices.IndexFunc(meshes, func(m *dist.Mesh) bool {
			return ranks/m.Shape()[0] >= f.Cluster.DevicesPerNode
		})
	}
	meshes = meshes[max(first, 0):]
	return append(meshes[:1], slices.DeleteFunc(meshes[1:], func(m *dist.Mesh) bool {
		return ranks/m.Shape()[0] > f.mostTensorRanks()
	})...)
}

// mostTensorRanks bounds those that share a matrix, in the searches that leave out some shapes of mesh.
func (f *search) mostTensorRanks() int { return max(2*f.Cluster.DevicesPerNode, 16) }

func (f *search) isLate() bool {
	if f.scope.Interrupt != nil && f.scope.Interrupt.Load() {
		return true
	}
	isLate := time.Now().After(f.deadline)
	if isLate {
		f.wasLate.Store(true)
	}
	return isLate
}

func (f *search) report(done int) {
	(&tensor.Stream{Interrupt: f.scope.Interrupt}).CheckInterrupt()
	if f.Progress != nil {
		f.Progress(done, phases)
	}
}

func (f *search) run(meshes []*dist.Mesh) (*Plan, *estimate.Estimate) {
	f.report(1)
	f.findPipeline()
	f.report(2)
	if f.piped == nil || !f.isToBeCut() {
		f.tryLayouts(meshes)
	}
	f.report(5)
	best := f.judge()
	best.plan.Notes = f.notes(best)
	f.report(phases)
	return best.plan, best.Estimate
}

// tryLayouts simulates the plans without a pipeline.
func (f *search) tryLayouts(meshes []*dist.Mesh) {
	f.meshes = len(meshes)
	f.addLayouts(len(meshes), func(s *autograd.Scope, i int) (found []*candidate) {
		for j, c := range f.recipes(meshes[i]) {
			// However short the time, there is one plan.
			if i+j == 0 && f.piped == nil || !f.isLate() {
				found = append(found, f.simulated(s, c)...)
			}
		}
		return found
	})
	f.report(3)
	promising := f.promising(meshes)
	f.addLayouts(len(promising), func(s *autograd.Scope, i int) []*candidate { return f.solve(s, promising[i]) })
	if len(f.layouts) == 0 && f.piped == nil {
		panic(f.failure)
	}
	f.report(4)
	f.fitAll(f.limit)
	f.polish()
}

// each runs tasks side by side, unless the model has a custom op, whose gradient belongs to the caller's thread.
func each[T any](f *search, count int, task func(s *autograd.Scope, i int) []T) []T {
	found := make([][]T, count)
	if f.g.payloads != nil {
		for i := range count {
			found[i] = task(f.scope, i)
		}
		return slices.Concat(found...)
	}
	var next atomic.Int64
	var workers sync.WaitGroup
	failures := make([]error, min(parallel.Threads(), count))
	for worker := range failures {
		workers.Go(func() {
			s := autograd.Default.Nest()
			s.NoFusion = f.scope.NoFusion
			failures[worker] = fault.Try(func() {
				for i := int(next.Add(1)) - 1; i < count; i = int(next.Add(1)) - 1 {
					found[i] = task(s, i)
				}
			})
		})
	}
	workers.Wait()
	if err := cmp.Or(failures...); err != nil {
		panic(err)
	}
	return slices.Concat(found...)
}

func (f *search) addLayouts(count int, task func(s *autograd.Scope, i int) []*candidate) {
	for _, c := range each(f, count, task) {
		isSame := func(other *candidate) bool { return other.mesh.Equal(c.mesh) && f.g.samePlaces(other, c) }
		if !slices.ContainsFunc(f.layouts, isSame) {
			f.layouts = append(f.layouts, c)
			f.tried = append(f.tried, c)
		}
	}
}

func (g *graph) samePlaces(a, b *candidate) bool {
	moves := func(c *candidate) choices {
		return maps.Collect(func(yield func(*value, layout) bool) {
			for v, l := range c.choices {
				if (v.role == computed || l != 0 && !v.spec.IsDist() && v.role != constant) && !yield(v, l) {
					return
				}
			}
		})
	}
	return maps.Equal(moves(a), moves(b))
}

var failureLock sync.Mutex

// simulated returns the candidate with its estimate, or nothing if an op refuses its layouts.
func (f *search) simulated(s *autograd.Scope, c *candidate) []*candidate {
	if err := fault.Try(func() { f.g.simulate(s, f.Cluster, c) }); err != nil {
		failureLock.Lock()
		defer failureLock.Unlock()
		f.failure = cmp.Or(f.failure, err)
		return nil
	}
	return []*candidate{c}
}

// first returns a candidate at the stage that is usually best.
func (f *search) first(recipe string, mesh *dist.Mesh, chosen choices) *candidate {
	c := &candidate{recipe: recipe, mesh: mesh, choices: chosen}
	isCut := func(v *value) bool { return c.layoutOf(v).at(0) != replicate }
	if f.g.trains && mesh.Shape()[0] > 1 && slices.ContainsFunc(f.g.inputs, isCut) {
		c.stage = 1
	}
	return c
}

func (f *search) recipes(mesh *dist.Mesh) []*candidate {
	last := mesh.NDim() - 1
	if last == 0 {
		return []*candidate{
			f.first(dataParallel, mesh, f.g.recipe(mesh.Shape(), 0, -1)),
			f.first(megatron, mesh, f.g.recipe(mesh.Shape(), -1, 0)),
		}
	}
	shape := mesh.Shape()
	mixed := f.first(fmt.Sprintf("%s on %d, data on %d", megatron, shape[last], shape[0]),
		mesh, f.g.recipe(mesh.Shape(), 0, last))
	if f.given() == nil {
		return []*candidate{mixed}
	}
	data := f.g.recipe(mesh.Shape(), 0, -1)
	for _, v := range f.g.inputs {
		for dim := 1; dim <= last && v.spec.NDim() > 0; dim++ {
			if next := data[v].with(dim, firstShard); next.fits(v.spec, shape, 0) {
				data[v] = next
			}
		}
	}
	return []*candidate{mixed, f.first(dataParallel, mesh, data)}
}

const (
	dataParallel = "data parallelism"
	megatron     = "Megatron"
)

func (f *search) promising(meshes []*dist.Mesh) []*dist.Mesh {
	isClose := func(c *candidate) bool { return c.Seconds <= hopeless*f.piped.Seconds }
	if len(f.g.nodes) > smallGraph && f.piped != nil && !slices.ContainsFunc(f.layouts, isClose) {
		return nil
	}
	if len(f.g.nodes) <= smallGraph || len(meshes) <= mostMeshesSolved {
		return meshes
	}
	// A layout that is far from fitting will pay for that later.
	score := func(mesh *dist.Mesh) float64 {
		least := math.Inf(1)
		for _, c := range f.layouts {
			if c.mesh == mesh {
				lasting := float64(c.Split.Parameters + c.Split.State)
				least = min(least, c.Seconds*(1+max(lasting/f.limit-0.5, 0)))
			}
		}
		return least
	}
	ranked := slices.Clone(meshes[1:])
	slices.SortStableFunc(ranked, func(a, b *dist.Mesh) int { return cmp.Compare(score(a), score(b)) })
	return append(ranked[:mostMeshesSolved-1], meshes[0])
}

// withSolver calls work with a solver for a mesh.
func (f *search) withSolver(s *autograd.Scope, cluster *estimate.Cluster, mesh *dist.Mesh, work func(*solver)) {
	tape.DryRun(s, func(s *autograd.Scope, log *dry.Log) {
		log.NeedsNoSites, s.Quiet = true, true
		known := &costs{
			graph: f.g, cluster: cluster, mesh: mesh, shape: mesh.Shape(), scope: s, log: log,
			outcomes: map[string]*outcome{}, moves: map[move]float64{},
		}
		work(&solver{
			costs: known, stages: stagesOf(f.g), beam: beamWidth, isLate: f.isLate, options: map[uint64][]layout{},
		})
	})
}

// solve finds the quickest layouts on a mesh. While those do not fit, it raises the price of memory.
func (f *search) solve(s *autograd.Scope, mesh *dist.Mesh) (found []*candidate) {
	f.withSolver(s, f.Cluster, mesh, func(solver *solver) {
		unit := 0.0
		for _, price := range []float64{0, 0.1, 1, 100} {
			solver.price = price * unit
			chosen, total := solver.solve()
			if chosen == nil {
				return
			}
			c := f.first("", mesh, chosen)
			unit = cmp.Or(unit, total.seconds/max(total.bytes, 1))
			if len(found) == 0 || !f.g.samePlaces(found[len(found)-1], c) {
				found = append(found, f.simulated(s, c)...)
			}
			if len(found) > 0 && f.fits(found[len(found)-1], f.limit) {
				return
			}
		}
	})
	return found
}
