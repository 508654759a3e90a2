package dist_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/meshcast/meshcast/dist"
	kit "github.com/meshcast/meshcast/internal/testkit"
	"github.com/meshcast/meshcast/tensor"
)

func exchange(to *dist.Spec, fill int64, pieces ...dist.Piece) (global []int64, seen collectives) {
	c := dist.Context{Observer: &seen}
	defer c.Stream.Close()
	result := c.Exchange(to, pieces, tensor.IntScalar(fill))
	defer result.Release()
	c.Observer = nil
	return tensor.ToSlice[int64](c.Gather(result)), seen
}

func drawRange(t *rapid.T, length, count int, repeats bool) dist.Range {
	if count == 0 {
		return dist.Range{Step: 1}
	}
	widest := min((length-1)/max(count-1, 1), 3)
	step := rapid.IntRange(-widest, widest).Filter(func(step int) bool { return step != 0 || repeats || count == 1 }).Draw(t, "step")
	reach := step * (count - 1)
	return dist.Range{Start: rapid.IntRange(max(-reach, 0), length-1-max(reach, 0)).Draw(t, "start"), Count: count, Step: step}
}

func TestConformanceOfExchangeForAnyRangesBetweenAnyLayouts(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		for range 3 {
			mesh := rapid.SampledFrom(meshesOfThisJob()).Draw(t, "mesh")
			drawSpec := func() *dist.Spec {
				specs := matrixLayouts(mesh, rapid.SliceOfN(rapid.SampledFrom([]int{0, 1, 2, 5, 7, 7}), 2, 2).Draw(t, "shape")...)
				return specs[rapid.IntRange(0, len(specs)-1).Draw(t, "layout")]
			}
			from, to := drawSpec(), drawSpec()
			want := slices.Repeat([]int64{-7}, to.Shape.Size())
			p := dist.Piece{Source: scatter(from)}
			if rapid.Bool().Draw(t, "flat") {
				most := min(from.Shape.Size(), len(want))
				count := most - rapid.IntRange(0, most).Draw(t, "left out")
				start, at := rapid.IntRange(0, from.Shape.Size()-count).Draw(t, "from"), rapid.IntRange(0, len(want)-count).Draw(t, "to")
				p = dist.FlatPiece(p.Source, start, at, count)
				for i := range count {
					want[at+i] = int64(start + i + 1)
				}
			} else {
				for axis := range 2 {
					most := min(from.Shape[axis], to.Shape[axis])
					count := most - rapid.IntRange(0, most).Draw(t, "left out")
					p.From, p.To = append(p.From, drawRange(t, from.Shape[axis], count, true)), append(p.To, drawRange(t, to.Shape[axis], count, false))
				}
				index := func(r []dist.Range, columns, i, j int) int {
					return (r[0].Start+i*r[0].Step)*columns + r[1].Start + j*r[1].Step
				}
				for i := range p.To[0].Count {
					for j := range p.To[1].Count {
						want[index(p.To, to.Shape[1], i, j)] = int64(index(p.From, from.Shape[1], i, j) + 1)
					}
				}
			}
			got, seen := exchange(to, -7, p)
			require.Equal(t, want, got)
			require.LessOrEqual(t, len(seen)-seen.sums(), 1)
		}
	})
}

func TestConformanceOfExchangeMovesOnlyWhatChangesHands(t *testing.T) {
	on := func(rows int, p dist.Placement) *dist.Spec {
		return dist.DenseSpec(tensor.Int64, tensor.Shape{rows, 2}).On(kit.Mesh(2), dist.Placements{p})
	}
	rows := func(start, count int) []dist.Range {
		return []dist.Range{{Start: start, Count: count, Step: 1}, {Count: 2, Step: 1}}
	}
	roll := func(v *dist.Value) []dist.Piece {
		return []dist.Piece{{Source: v, From: rows(0, 3), To: rows(1, 3)}, {Source: v, From: rows(3, 1), To: rows(0, 1)}}
	}
	for placement, want := range []collectives{{{Kind: dist.AllToAll, MeshDim: "d0", Bytes: 16}}, nil, nil, nil} {
		spec := on(4, dist.Placements{kit.S0, kit.S1, kit.R, kit.P}[placement])
		got, seen := exchange(spec, 0, roll(scatter(spec))...)
		require.Equal(t, []int64{7, 8, 1, 2, 3, 4, 5, 6}, got)
		require.Equal(t, want, seen, "%v", spec)
	}
	element := dist.DenseSpec(tensor.Int64, nil).ReplicatedOn(kit.Mesh(2))
	got, _ := exchange(element, 0, dist.FlatPiece(scatter(on(4, kit.S0)), 6, 0, 1))
	require.Equal(t, []int64{7}, got)
}

func TestConformanceOfAStartedReshardIsObservedAtItsStart(t *testing.T) {
	specs := matrixLayouts(kit.Mesh(2), 5, 2)
	var seen collectives
	c := dist.Context{Observer: &seen}
	transit := c.StartReshard(scatter(specs[3]), specs[1])
	c.Stream.Close()
	require.Equal(t, collectives{{Kind: dist.ReduceScatter, MeshDim: "d0", Bytes: 80}}, seen)
	requireMatrix(t, c.Wait(transit), specs[1])
	require.Len(t, seen, 1)
}
