package optim

import (
	"fmt"
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// Stage says how an optimizer shares its work among the ranks of one mesh dim.
type Stage struct {
	// Level 1 shards the state. Level 2 also frees whole gradients while backward runs,
	// and level 3 also shards the parameters.
	// Those are the optimizer's own, so give it the frozen ones too.
	Level   int
	Mesh    *dist.Mesh
	MeshDim string
	// TensorFusion has parameters share their collectives, in buckets of up to BucketMB MiB.
	TensorFusion bool
	BucketMB     float64
	// BalancedSaveLoad lets a checkpoint move data between ranks to even out their files.
	BalancedSaveLoad bool
}

const usualBucketMB = 64

// NewStage returns a stage with the default settings.
func NewStage(level int, mesh *dist.Mesh, meshDim string) Stage {
	return Stage{
		Level: level, Mesh: mesh, MeshDim: meshDim, TensorFusion: true, BucketMB: usualBucketMB, BalancedSaveLoad: true,
	}
}

// Check raises an error unless the settings are legal.
func (st *Stage) Check() {
	switch {
	case st.Level < 1 || st.Level > 3:
		fault.Raise(fault.Value, "the stage must be 1, 2 or 3, got %d", st.Level)
	case st.Mesh == nil:
		fault.Raise(fault.Type, "mesh must be a mesh, got None")
	case !(st.BucketMB > 0) || math.IsInf(st.BucketMB, 1):
		fault.Raise(fault.Value, "bucket_mb must be finite and above 0, got %v", st.BucketMB)
	}
	st.dim()
}

func (st *Stage) dim() int { return st.Mesh.Dim(st.MeshDim) }

// covers reports whether a mesh, which may be nil, is the stage's, or a part of that which a pipeline has cut.
func (st *Stage) covers(mesh *dist.Mesh) bool {
	return mesh.Equal(st.Mesh) || st.Mesh.Equal(values.WholeOf(mesh))
}

// dimOn returns the stage's mesh dim on a parameter's mesh, or -1.
func (st *Stage) dimOn(mesh *dist.Mesh) int {
	if st.covers(mesh) {
		return st.dim()
	}
	return slices.Index(mesh.DimNames(), st.MeshDim)
}

// bucketBytes also serves an optimizer with no stage.
func (st *Stage) bucketBytes() float64 {
	switch {
	case st == nil:
		return usualBucketMB << 20
	case st.TensorFusion:
		return st.BucketMB * (1 << 20)
	default:
		return 0
	}
}

func (st *Stage) checkMesh(name string, p *autograd.Tensor) {
	if on := p.Spec().Mesh; st != nil && on != nil && !st.covers(on) {
		fault.Raise(fault.Mesh, "%s is on mesh %v but the stage is on mesh %v; give each mesh an optimizer of its own",
			name, on, st.Mesh)
	}
}

// cut returns a parameter's layout with the stage's mesh dim sharding the axis that divides
// most evenly. Only an axis that no later mesh dim cuts leaves each rank a part of what it has.
// With no such axis, or with that mesh dim in use already, the layout stays.
func (st *Stage) cut(spec *dist.Spec) *dist.Spec {
	dim, meshShape := st.dim(), spec.Mesh.Shape()
	if !spec.Placements[dim].IsReplicate() {
		return spec
	}
	best, least := spec, math.Inf(1)
	for axis, n := range values.FirstBox(spec).Shape() {
		if slices.Contains(spec.Placements[dim+1:], dist.Shard(axis)) {
			continue
		}
		// An earlier axis copies in longer runs, which is worth a little padding.
		const tolerance = 0.99
		if share := float64((n+meshShape[dim]-1)/meshShape[dim]) / float64(max(n, 1)); share < least*tolerance {
			best, least = spec.On(spec.Mesh, spec.Placements.With(dim, dist.Shard(axis))), share
		}
	}
	return best
}

// Shard has the optimizer follow a stage from now on, with the state that it has.
// Dense parameters are placed on the mesh.
func (o *Optimizer) Shard(s *autograd.Scope, stage Stage) {
	const op = "shard_optimizer"
	defer fault.Name(op)
	s, leave := o.enter(s, op)
	defer leave()
	tap.Refuse("the call shards an optimizer")
	stage.Check()
	if o.stage != nil {
		fault.Raise(fault.Value, "the optimizer is sharded already, at stage %d; shard it once", o.stage.Level)
	}
	o.checkMeshes(&stage)
	o.stage = &stage
	o.formBlocks()
	o.entries(s)
}

func (o *Optimizer) checkMeshes(stage *Stage) {
	for i, slot := range o.slots {
		if stage != nil && !stage.covers(slot.parameter.Spec().Mesh) {
			stage.checkMesh(fmt.Sprintf("parameter %d", i), slot.parameter)
		}
	}
}

// placeParameters brings the parameters to where the stage wants them, if they are not there yet.
func (o *Optimizer) placeParameters(s *autograd.Scope) {
	o.checkMeshes(o.stage)
	for _, slot := range o.slots {
		p := slot.parameter
		if spec := p.Spec(); spec.IsPartial() {
			s.Relocate("", p, spec.On(spec.Mesh, spec.Placements.Reduced()))
		}
		if o.stage == nil {
			continue
		}
		if spec := p.Spec(); !spec.IsDist() {
			s.Relocate("", p, spec.ReplicatedOn(o.stage.Mesh))
		}
		if spec := p.Spec(); o.stage.Level == 3 && o.stage.cut(spec) != spec {
			s.Store(p, o.stage.cut(spec), o.stage.dim())
		}
		p.SetReducer(reducer{o})
	}
}

// buckets groups slots of one dtype, mesh and device, in the order given, by the bytes that a rank holds of them.
// Stage 3's cut does not count, since a gradient is whole until its bucket has travelled. Its blocks are never
// split, and their 16-bit gradients go with the float32 ones, which is how their addends are stored.
func (o *Optimizer) buckets(slots []*slot) (buckets [][]*slot) {
	type filling struct{ index, bytes int }
	type kind struct {
		tensor.DType
		tensor.Device
		mesh string
	}
	open := map[kind]*filling{}
	for _, together := range byBlock(slots) {
		kinds, bytes := make([]kind, len(together)), map[kind]int{}
		for i, slot := range together {
			spec := slot.parameter.SeenSpec()
			kinds[i] = kind{spec.DType, slot.parameter.Device(), spec.Mesh.Key()}
			if slot.block != nil {
				kinds[i].DType = spec.DType.Compute()
			}
			bytes[kinds[i]] += values.FirstBox(spec).Bytes()
		}
		for i, own := range kinds {
			if added, isFirst := bytes[own]; isFirst {
				if open[own] == nil || float64(open[own].bytes+added) > o.stage.bucketBytes() {
					open[own] = &filling{index: len(buckets)}
					buckets = append(buckets, nil)
				}
				open[own].bytes += added
				delete(bytes, own)
			}
			buckets[open[own].index] = append(buckets[open[own].index], together[i])
		}
	}
	return buckets
}

// byBlock returns the slots of each block, in the model's order. Below stage 3, each slot is by itself.
func byBlock(slots []*slot) (groups [][]*slot) {
	if len(slots) > 0 && slots[0].block != nil {
		slots = slices.SortedStableFunc(slices.Values(slots), func(a, b *slot) int {
			return a.block.index - b.block.index
		})
	}
	for first, end := 0, 1; first < len(slots); end++ {
		if end == len(slots) || slots[end].block == nil || slots[end].block != slots[first].block {
			groups = append(groups, slots[first:end])
			first = end
		}
	}
	return groups
}

// PauseSync opens a block in which backward only accumulates, or with false, closes one. Blocks nest.
func (o *Optimizer) PauseSync(s *autograd.Scope, pause bool) {
	_, leave := o.enter(s, "no_sync")
	defer leave()
	if pause {
		o.paused++
	} else {
		o.paused = max(o.paused-1, 0)
	}
}
