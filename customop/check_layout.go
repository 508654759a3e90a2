package customop

import (
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

// layout has a spec for each input, or is nil for the dense run.
type layout []*dist.Spec

func (l layout) String() string {
	var mesh *dist.Mesh
	parts := make([]string, len(l))
	for i, spec := range l {
		parts[i] = fmt.Sprintf("input %d dense", i)
		if spec.IsDist() {
			mesh, parts[i] = spec.Mesh, fmt.Sprintf("input %d as %v", i, spec.Placements)
		}
	}
	if mesh == nil {
		return "dense inputs"
	}
	return strings.Join(parts, ", ") + " on mesh " + mesh.String()
}

// checkedMeshes gives each mesh the most layouts to try on it. The planner keeps
// inputs that fit a signature where they are, so all the layouts of one 1-D mesh cover every signature.
// Under a launcher, those that need more ranks than the job has are left out.
var checkedMeshes = []struct {
	shape tensor.Shape
	limit int
}{
	{[]int{2}, 4096},
	{[]int{3}, 512},
	{[]int{1}, 256},
	{[]int{2, 2}, 26},
	{[]int{2, 3}, 26},
}

func layouts(inputs []array, source *rand.Rand) iter.Seq[layout] {
	return func(yield func(layout) bool) {
		for _, on := range checkedMeshes {
			if !dist.HasRanks(on.shape.Size()) {
				continue
			}
			mesh := dist.NewMesh(on.shape, nil, nil)
			choices, count := make([][]*dist.Spec, len(inputs)), 1
			for i, in := range inputs {
				choices[i] = specsOn(mesh, in)
				count = min(count*len(choices[i]), on.limit+1)
			}
			// Number 0 would be the dense run.
			for number := 1; number < min(count, on.limit); number++ {
				l := numberedLayout(choices, number)
				if count > on.limit {
					l = sampledLayout(choices, source)
				}
				if !yield(l) {
					return
				}
			}
		}
	}
}

// specsOn lists the ways in which an input can take part in a call on mesh, dense first.
func specsOn(mesh *dist.Mesh, in array) []*dist.Spec {
	options := dist.Placements{dist.Replicate()}
	for axis := range in.shape {
		options = append(options, dist.Shard(axis))
	}
	options = append(options, dist.Partial())
	all := []dist.Placements{nil}
	for range mesh.NDim() {
		var longer []dist.Placements
		for _, placements := range all {
			for _, p := range options {
				longer = append(longer, append(slices.Clone(placements), p))
			}
		}
		all = longer
	}
	specs := []*dist.Spec{dist.DenseSpec(in.dtype, in.shape)}
	for _, placements := range all {
		specs = append(specs, specs[0].On(mesh, placements))
	}
	return specs
}

func numberedLayout(choices [][]*dist.Spec, number int) (l layout) {
	for _, specs := range choices {
		l = append(l, specs[number%len(specs)])
		number /= len(specs)
	}
	return l
}

// sampledLayout often places the inputs alike, which most signatures ask for and chance seldom gives.
func sampledLayout(choices [][]*dist.Spec, source *rand.Rand) (l layout) {
	alike := source.IntN(3) == 0
	for i, specs := range choices {
		choice := source.IntN(len(specs))
		if alike && i > 0 {
			if same := slices.IndexFunc(specs, l[0].SameLayout); same >= 0 {
				choice = same
			}
		}
		l = append(l, specs[choice])
	}
	return l
}

// scatter returns a new leaf for input i, in which every distinct shard has a buffer of its own.
func (l layout) scatter(s *autograd.Scope, i int, in array, source *rand.Rand) *autograd.Tensor {
	if l == nil || !l[i].IsDist() {
		return in.tensor(s)
	}
	var c dist.Context
	defer c.Stream.Close()
	spec, seed := l[i], source.Uint64()
	v := dist.NewValue(spec, func(position int, box dist.Box) tensor.Dense {
		addend := in
		for dim, ranks := range slices.Backward(spec.Mesh.Shape()) {
			if spec.Placements[dim].IsPartial() && ranks > 1 {
				addend = addend.addend(ranks, position%ranks, rand.New(rand.NewPCG(seed, uint64(dim))))
			}
			position /= ranks
		}
		return c.Stream.Clone(addend.dense(&c.Stream).Region(box.Corner, box.Shape()))
	})
	defer v.Release()
	// This reduces a 0-d pending sum, as every maker of one must.
	return s.Wrap(c.Reshard(v, spec))
}

// shares split a value over 2 or 3 ranks. They and their running totals are
// powers of two, so the sum is exact and a step function sees the dense input.
var shares = map[int][][]int64{
	2: {{2, -1}, {-1, 2}},
	3: {{4, -2, -1}, {-2, 4, -1}, {1, -2, 2}, {-2, 1, 2}},
}

// addend returns one rank's part of a.
// The shares vary by element, or an odd function such as the median would pass as linear.
func (a array) addend(ranks, coordinate int, source *rand.Rand) array {
	part := array{a.dtype, a.shape, slices.Clone(a.floats), slices.Clone(a.integers)}
	var firstOnly int64
	if coordinate == 0 {
		firstOnly = 1
	}
	nextShare := func() int64 { return shares[ranks][source.IntN(len(shares[ranks]))][coordinate] }
	for i, x := range a.floats {
		switch share := nextShare(); {
		case x == 0:
			part.floats[i] = float64(share - firstOnly)
		case isFinite(rounded(4*x, a.dtype)):
			part.floats[i] = float64(share) * x
		case coordinate > 0:
			part.floats[i] = 0
		}
	}
	for i, x := range a.integers {
		if share := nextShare(); a.dtype == tensor.Bool {
			part.integers[i] = x * max(share, 0)
		} else {
			part.integers[i] = share*(x+1) - firstOnly
		}
	}
	return part
}
