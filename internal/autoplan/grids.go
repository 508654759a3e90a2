package autoplan

import (
	"slices"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/pipeline"
	"github.com/meshcast/meshcast/tensor"
)

// grid is a shape of mesh with a use for each dim: the pipeline's, that which cuts the batch,
// and that which cuts the matrices.
// The last two are -1 if there is none.
type grid struct {
	shape             tensor.Shape
	dim, data, tensor int
	positions         int
}

func (g grid) size(dim int) int {
	if dim < 0 {
		return 1
	}
	return g.shape[dim]
}

func (g grid) stride(dim int) int { return g.shape[dim+1:].Size() }

// givenDim returns the given mesh's dim for a pipeline, or -1.
func (f *search) givenDim() int {
	if f.given() == nil {
		return -1
	}
	return slices.Index(f.given().DimNames(), PipelineDim)
}

// isToBeCut reports whether the given mesh has room for stages.
func (f *search) isToBeCut() bool { return f.givenDim() >= 0 && f.given().Shape()[f.givenDim()] > 1 }

// grids returns those to choose from, in groups that cut the matrices alike.
func (f *search) grids() (groups [][]grid) {
	if f.given() != nil {
		return f.givenGrids()
	}
	ranks := f.ranks()
	for inner := 1; inner <= f.mostTensorRanks(); inner++ {
		var group []grid
		for positions := 1; positions <= len(f.segments); positions++ {
			if ranks%(inner*positions) == 0 {
				group = append(group, grid{
					tensor.Shape{positions, ranks / inner / positions, inner}, 0, 1, 2, positions,
				})
			}
		}
		if group != nil {
			groups = append(groups, group)
		}
	}
	return groups
}

// givenGrids has the first of the other dims cut the batch and the last the matrices. A lone one may do either.
// A mesh with no dim for a pipeline is given one, of length 1.
func (f *search) givenGrids() [][]grid {
	shape, dim := tensor.Shape(f.given().Shape()), f.givenDim()
	if dim < 0 {
		shape, dim = slices.Concat(tensor.Shape{1}, shape), 0
	}
	first, last := map[bool]int{true: 1}[dim == 0], len(shape)-1-map[bool]int{true: 1}[dim == len(shape)-1]
	switch len(shape) {
	case 1:
		return [][]grid{{{shape, dim, -1, -1, shape[dim]}}}
	case 2:
		return [][]grid{{{shape, dim, first, -1, shape[dim]}}, {{shape, dim, -1, last, shape[dim]}}}
	default:
		return [][]grid{{{shape, dim, first, last, shape[dim]}}}
	}
}

// meshOf returns a grid's, and what turns its trials' layouts into those on that.
func (f *search) meshOf(g grid) (*dist.Mesh, func(layout) layout) {
	mesh := f.given()
	if mesh == nil {
		mesh = dist.NewMesh(g.shape, nil, []string{PipelineDim, "dp", "tp"})
	}
	if mesh.NDim() < len(g.shape) {
		return mesh, func(l layout) layout { return l & placementBits >> 4 }
	}
	return mesh, func(l layout) layout { return l.with(g.dim, replicate) }
}

// cutsSequence reports whether a grid has more ranks for the batch than that has rows.
func (f *search) cutsSequence(g grid) bool { return f.g.rows() < g.size(g.data) }

// counts returns the numbers of equal micro-batches to try, from the most down.
func (f *search) counts(g grid) (all []int) {
	rows, ranks := f.g.rows(), g.size(g.data)
	most := rows / ranks
	if f.cutsSequence(g) {
		most = rows
	} else if rows%ranks == 0 {
		rows = most
	}
	most = min(most, pipeline.MostMicrobatches, dist.MaxRanks/(g.shape.Size()/g.positions))
	for count := most; count > 1 || count == 1 && g.positions > 1; count-- {
		if rows%count == 0 && (all == nil || 4*count <= 3*all[len(all)-1]) {
			all = append(all, count)
		}
	}
	return all
}
