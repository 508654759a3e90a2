// Package share decides which rank writes which part of each tensor. It works
// from layouts alone, so every process arrives at the same plan.
package share

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/meshcast/meshcast/checkpoint/internal/region"
	"github.com/meshcast/meshcast/dist"
)

const (
	// entryBytes is about what a header spends on an entry, apart from its name.
	entryBytes = 80
	// No less than this is cut off a shard.
	leastBytes = 512
	// Data moves only if the files are this large, and differ by more than a part in tolerance.
	largeBytes, tolerance = 64 << 10, 16
	// messageBytes bounds what a rank holds of another's data at one time.
	messageBytes = 4 << 20
)

// Tensor is what the plan needs to know of a tensor. It is no pending sum.
type Tensor struct {
	Name string
	Spec *dist.Spec
	// Movable allows a rank to write parts that it does not hold.
	Movable bool
}

// Piece is a box of a tensor, which Holder has and Writer writes. Both are ranks.
type Piece struct {
	Tensor         int
	Box            region.Box
	Holder, Writer int
}

// run is some of a shard's elements, in row-major order.
type run struct {
	tensor      int
	shard       region.Box
	start, stop int
	holder      int
}

type planner struct {
	tensors []Tensor
	// runs and load are by writer, and load counts bytes.
	runs map[int][]run
	load map[int]int
}

// Plan returns the ranks that get a file, and pieces that cover each tensor once.
func Plan(tensors []Tensor) (ranks []int, pieces []Piece) {
	p := &planner{tensors: tensors, runs: map[int][]run{}, load: map[int]int{}}
	for _, t := range tensors {
		if t.Spec.IsDist() {
			for _, rank := range t.Spec.Mesh.Ranks() {
				p.load[rank] = 0
			}
		}
	}
	if len(p.load) == 0 {
		p.load[0] = 0
	}
	ranks = slices.Sorted(maps.Keys(p.load))
	for _, g := range p.groups(ranks) {
		p.spread(g)
	}
	p.evenOut(ranks)
	for _, writer := range ranks {
		for _, r := range p.runs[writer] {
			step := r.stop - r.start
			if r.holder != writer {
				step = messageBytes / p.elementBytes(r)
			}
			for start := r.start; start < r.stop; start += step {
				for _, box := range r.shard.Run(start, min(start+step, r.stop)) {
					pieces = append(pieces, Piece{r.tensor, box, r.holder, writer})
				}
			}
		}
	}
	return ranks, pieces
}

// group is the shards that just these ranks hold.
type group struct {
	holders []int
	runs    []run
}

// groups puts those with the least choice of writer first.
func (p *planner) groups(everyRank []int) (groups []*group) {
	byHolders := map[string]*group{}
	for i, t := range p.tensors {
		var shards []region.Box
		holders := map[string][]int{}
		ranks := everyRank
		if t.Spec.IsDist() {
			ranks = t.Spec.Mesh.Ranks()
		}
		boxes := t.Spec.Boxes()
		for position, rank := range ranks {
			if box := boxes[position%len(boxes)]; box.Size() > 0 {
				corner := fmt.Sprint(box.Corner)
				if holders[corner] = append(holders[corner], rank); len(holders[corner]) == 1 {
					shards = append(shards, region.Box{Corner: box.Corner, Shape: box.Shape()})
				}
			}
		}
		for _, shard := range shards {
			ranks := slices.Sorted(slices.Values(holders[fmt.Sprint(shard.Corner)]))
			key := fmt.Sprint(ranks)
			if byHolders[key] == nil {
				byHolders[key] = &group{holders: ranks}
				groups = append(groups, byHolders[key])
			}
			byHolders[key].runs = append(byHolders[key].runs, run{tensor: i, shard: shard, stop: shard.Size()})
		}
	}
	slices.SortStableFunc(groups, func(a, b *group) int { return len(a.holders) - len(b.holders) })
	return groups
}

func (p *planner) elementBytes(r run) int { return p.tensors[r.tensor].Spec.DType.Size() }

func (p *planner) cost(r run) int {
	return (r.stop-r.start)*p.elementBytes(r) + entryBytes + len(p.tensors[r.tensor].Name)
}

func (p *planner) give(writer int, r run) {
	p.runs[writer] = append(p.runs[writer], r)
	p.load[writer] += p.cost(r)
}

// cut takes about that many bytes off the start of r, or all of it if little would be left.
func (p *planner) cut(r run, bytes int) (head, rest run) {
	head, rest = r, r
	count := bytes / p.elementBytes(r)
	if (r.stop-r.start-count)*p.elementBytes(r) >= leastBytes {
		head.stop = r.start + count
		// Whole rows make one entry where a ragged end makes several.
		if row := r.shard.Size() / r.shard.Shape[0]; row <= count/64 {
			head.stop -= head.stop % row
		}
	}
	rest.start = head.stop
	return head, rest
}

// spread fills the holders' files to one level, as water would.
func (p *planner) spread(g *group) {
	holders, queue, left := slices.Clone(g.holders), g.runs, 0
	slices.SortStableFunc(holders, func(a, b int) int { return p.load[b] - p.load[a] })
	for _, r := range queue {
		left += p.cost(r)
	}
	unvisited := 0
	for _, rank := range holders {
		unvisited += p.load[rank]
	}
	for i, rank := range holders {
		level := (left + unvisited) / (len(holders) - i)
		unvisited -= p.load[rank]
		for len(queue) > 0 {
			room := level - p.load[rank]
			if i == len(holders)-1 {
				room = left
			} else if room < min(leastBytes, p.cost(queue[0])) {
				break
			}
			left -= p.cost(queue[0])
			head, rest := p.cut(queue[0], room)
			head.holder = rank
			p.give(rank, head)
			if queue[0] = rest; rest.start == rest.stop {
				queue = queue[1:]
			} else {
				left += p.cost(rest)
			}
		}
	}
}

// evenOut hands movable data from the largest files to the smallest, if they differ enough to matter.
func (p *planner) evenOut(ranks []int) {
	byLoad := func(a, b int) int { return cmp.Compare(p.load[a], p.load[b]) }
	least, most, mean := p.load[slices.MinFunc(ranks, byLoad)], p.load[slices.MaxFunc(ranks, byLoad)], 0
	if most < largeBytes || most-least <= least/tolerance {
		return
	}
	for _, load := range p.load {
		mean += load
	}
	mean /= len(ranks)
	order := slices.SortedStableFunc(slices.Values(ranks), byLoad)
	for _, holder := range ranks {
		for i := len(p.runs[holder]) - 1; i >= 0; {
			r, writer := p.runs[holder][i], order[0]
			excess := min(p.load[holder]-mean, max(mean-p.load[writer], leastBytes))
			if excess < leastBytes {
				break
			}
			if !p.tensors[r.tensor].Movable || r.holder != holder || len(r.shard.Shape) == 0 {
				i--
				continue
			}
			head, rest := p.cut(r, excess)
			change := -p.cost(r)
			if p.runs[holder][i] = rest; rest.start == rest.stop {
				p.runs[holder] = slices.Delete(p.runs[holder], i, i+1)
				i--
			} else {
				change += p.cost(rest)
			}
			p.reorder(order, holder, func() { p.load[holder] += change })
			p.reorder(order, writer, func() { p.give(writer, head) })
		}
	}
}

// reorder keeps ranks in order of load, and then of id, across a change to the load of one.
func (p *planner) reorder(order []int, rank int, change func()) {
	find := func(among []int) int {
		at, _ := slices.BinarySearchFunc(among, rank, func(a, b int) int { return cmp.Or(p.load[a]-p.load[b], a-b) })
		return at
	}
	from := find(order)
	others := slices.Delete(order, from, from+1)
	change()
	to := find(others)
	copy(order[to+1:], others[to:])
	order[to] = rank
}
