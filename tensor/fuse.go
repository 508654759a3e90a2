package tensor

import (
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/internal/pool"
)

// group is deferred work that runs as one pass, a tile at a time. Each step
// runs the loop that it would have run alone and rounds to its own dtype, and a
// reduction keeps its blocks, so fusion changes no bit of any result.
type group struct {
	steps []step
	// reduce is the step that ends the pass, if there is one, and partials its blocks' results.
	reduce   *step
	partials Dense
	// walkers read the inputs that are in memory, each with the tile of the same index.
	walkers []walker
	tiles   int
	// done marks the finished tasks, so that an interrupted pass can go on.
	done []bool
}

type step struct {
	*work
	// stored says that someone outside the group holds the result.
	stored bool
	// sources has the index of an earlier step, or the complement of a walker's.
	sources []int
	// target is where a stored result goes, and tile where any other does.
	target unsafe.Pointer
	tile   int
}

// newGroup plans a pass. If it raises, nothing has changed.
func newGroup(members []*work) *group {
	g := &group{steps: make([]step, len(members))}
	reads, lastRead := map[*storage]int32{}, map[*storage]int{}
	for i, w := range members {
		g.steps[i].work = w
		for _, d := range w.inputs {
			reads[d.store]++
			lastRead[d.store] = i
			source := slices.Index(members, d.pending())
			if source < 0 {
				source = ^len(g.walkers)
				g.walkers = append(g.walkers, walker{})
				if w.loop != nil {
					g.walkers[^source].start(d, w.shape, w.loop.In[len(g.steps[i].sources)])
				}
			}
			g.steps[i].sources = append(g.steps[i].sources, source)
		}
		if w.loop == nil {
			g.reduce = &g.steps[i]
		}
	}
	for i := range g.steps {
		st := &g.steps[i]
		st.stored = st.out.holders.Load() > reads[st.out]
	}
	g.placeResults(reads, lastRead)
	g.assignTiles(lastRead)
	return g
}

// placeResults gives each stored result a buffer: that of a dead input if it can, and else a new one.
func (g *group) placeResults(reads map[*storage]int32, lastRead map[*storage]int) {
	var dead []Dense
	spoiled := map[*storage]bool{nil: true}
	for _, st := range g.steps {
		for _, d := range st.inputs {
			spoiled[d.store] = spoiled[d.store] || st.loop == nil || !d.covers(st.Geometry)
		}
	}
	for _, st := range g.steps {
		for _, d := range st.inputs {
			if !spoiled[d.store] && d.pending() == nil && d.store.holders.Load() == reads[d.store] {
				dead = append(dead, d)
				spoiled[d.store] = true
			}
		}
	}
	var fresh Stream
	defer fresh.Close()
	donors := make([]*storage, len(g.steps))
	for i, st := range g.steps {
		if !st.stored {
			continue
		}
		fits := func(d Dense) bool { return st.loop != nil && d.dtype == st.dtype && lastRead[d.store] <= i }
		if k := slices.IndexFunc(dead, fits); k >= 0 {
			donors[i] = dead[k].store
			dead = slices.Delete(dead, k, k+1)
		} else {
			donors[i] = &storage{block: pool.Get(st.Bytes())}
			fresh.own(donors[i])
		}
	}
	if r := g.reduce; r != nil && r.sources[0] >= 0 {
		in := r.inputs[0]
		g.partials = fresh.New(in.dtype, in.shape.With(1, parallel.CeilDiv(in.shape[1], reductionBlock(in.shape[2]))))
		g.partials.Retain()
	}
	for i, donor := range donors {
		if st := &g.steps[i]; donor != nil {
			st.out.holders.Add(1)
			st.out.block, donor.block = donor.block, nil
			st.target = st.out.block.Pointer()
			if owners := st.owners.Load(); owners != nil {
				st.out.block.Entry().Charge(*owners, st.out.bytes)
			}
		}
	}
}

// assignTiles lets temporaries share tiles, so that a long chain still fits the cache.
func (g *group) assignTiles(lastRead map[*storage]int) {
	g.tiles = len(g.walkers)
	var free []int
	for i := range g.steps {
		st := &g.steps[i]
		if !st.stored {
			if len(free) == 0 {
				free = append(free, g.tiles)
				g.tiles++
			}
			st.tile, free = free[len(free)-1], free[:len(free)-1]
		}
		for _, source := range st.sources {
			if source >= 0 && !g.steps[source].stored && lastRead[g.steps[source].out] == i &&
				!slices.Contains(free, g.steps[source].tile) {
				free = append(free, g.steps[source].tile)
			}
		}
	}
}

func (g *group) run(s *Stream) {
	s = s.Fork()
	defer s.Close()
	r := g.reduce
	if r == nil {
		size := g.steps[0].size
		g.forEachTask(s, parallel.CeilDiv(size, taskElements), func(task int) {
			g.runRange(task*taskElements, min((task+1)*taskElements, size), nil)
		})
		return
	}
	unreduced := r.inputs[0]
	if r.sources[0] >= 0 {
		g.reduceBlocks(s)
		unreduced = g.partials
	}
	s.Copy(Dense{Geometry: r.Geometry, base: r.target}, s.reduceMiddle(r.reduction, unreduced))
	g.partials.Release()
}

func (g *group) forEachTask(s *Stream, tasks int, body func(task int)) {
	if g.done == nil {
		g.done = make([]bool, tasks)
	}
	s.For(tasks, func(task int) {
		if !g.done[task] {
			body(task)
			g.done[task] = true
		}
	})
}

// reduceBlocks runs the loops over whole blocks of the reduction, and folds each while it is in the cache.
func (g *group) reduceBlocks(s *Stream) {
	in := g.reduce.inputs[0]
	outer, n, inner := in.shape[0], in.shape[1], in.shape[2]
	block := reductionBlock(inner)
	// A task takes several whole rows, or several blocks of one.
	outerStep, rowStep := max(taskElements/(n*inner), 1), max(taskElements/(block*inner), 1)*block
	if outerStep > 1 {
		rowStep = n
	}
	parts := parallel.CeilDiv(n, rowStep)
	g.forEachTask(s, parallel.CeilDiv(outer, outerStep)*parts, func(task int) {
		firstOuter, firstRow := task/parts*outerStep, task%parts*rowStep
		shape := Shape{min(outerStep, outer-firstOuter), min(rowStep, n-firstRow), inner}
		out := g.partials.Region([]int{firstOuter, firstRow / block, 0},
			shape.With(1, parallel.CeilDiv(shape[1], block)))
		start := (firstOuter*n + firstRow) * inner
		g.runRange(start, start+shape.Size(), func(values unsafe.Pointer) {
			folders[in.dtype][g.reduce.reduction].foldBlocks(&Stream{}, out,
				Dense{Geometry: NewGeometry(in.dtype, shape), base: values}, block)
		})
	})
}

// workspace is one task's memory.
type workspace struct {
	tiles   []tile
	walkers []walker
	// origins has where each step's result for the task's first element goes, or nil if it goes to a tile.
	origins, results []unsafe.Pointer
}

var workspaces = sync.Pool{New: func() any { return new(workspace) }}

// After the group's own tiles come one for each cast input, one for a result to be cast, and one for walkers.
const castTiles = 5

// runRange runs every loop over a range of elements, and then gives fold the reduction's input.
func (g *group) runRange(first, stop int, fold func(values unsafe.Pointer)) {
	ws := workspaces.Get().(*workspace)
	defer workspaces.Put(ws)
	needed := g.tiles + castTiles
	if fold != nil {
		needed += parallel.CeilDiv(stop-first, tileElements)
	}
	ws.tiles = slices.Grow(ws.tiles[:0], needed)[:needed]
	ws.walkers = append(ws.walkers[:0], g.walkers...)
	ws.origins = ws.origins[:0]
	for i := range g.steps {
		var origin unsafe.Pointer
		if st := &g.steps[i]; st.stored && st.loop != nil {
			origin = unsafe.Add(st.target, first*st.dtype.Size())
		} else if fold != nil && i == g.reduce.sources[0] {
			origin = unsafe.Pointer(&ws.tiles[g.tiles+castTiles])
		}
		ws.origins = append(ws.origins, origin)
	}
	ws.results = append(ws.results[:0], ws.origins...)
	for start := first; start < stop; {
		n := stop - start
		if st := &g.steps[0]; len(g.steps) > 1 || st.dtype != st.loop.Out {
			n = min(n, tileElements)
		}
		for i := range ws.walkers {
			n = ws.walkers[i].limit(start, n)
		}
		for i := range g.steps {
			if g.steps[i].loop != nil {
				g.runStep(ws, i, start, start-first, n)
			}
		}
		start += n
	}
	if fold != nil {
		fold(ws.origins[g.reduce.sources[0]])
	}
}

func (g *group) runStep(ws *workspace, index, start, done, n int) {
	st, casts := &g.steps[index], ws.tiles[g.tiles:]
	var in [3]unsafe.Pointer
	for i, source := range st.sources {
		if source < 0 {
			in[i] = ws.walkers[^source].read(start, n, &ws.tiles[^source], &casts[4])
		} else if in[i] = ws.results[source]; g.steps[source].dtype != st.loop.In[i] {
			castLoops[st.loop.In[i]][g.steps[source].dtype](n, unsafe.Pointer(&casts[i]), in[i], nil, nil)
			in[i] = unsafe.Pointer(&casts[i])
		}
	}
	out := unsafe.Pointer(&ws.tiles[st.tile])
	if origin := ws.origins[index]; origin != nil {
		out = unsafe.Add(origin, done*st.dtype.Size())
	}
	ws.results[index] = out
	if st.dtype == st.loop.Out {
		st.loop.Loop(n, out, in[0], in[1], in[2])
		return
	}
	st.loop.Loop(n, unsafe.Pointer(&casts[3]), in[0], in[1], in[2])
	castLoops[st.dtype][st.loop.Out](n, out, unsafe.Pointer(&casts[3]), nil, nil)
}

// report tells the ops' observers of the pass, unless another rank's pass already has.
func (g *group) report(start time.Time) {
	var launches []*Launch
	described := &Group{Start: start}
	for _, st := range g.steps {
		if st.stored {
			described.Stored++
		}
		for _, source := range st.sources {
			if source >= 0 {
				described.Forwarded++
			}
		}
		if !st.launch.reported {
			st.launch.reported = true
			launches = append(launches, st.launch)
			described.Ops = append(described.Ops, st.launch.Op)
		}
	}
	for _, launch := range launches {
		if launch.Observer != nil {
			launch.Observer.Ran(described)
		}
	}
}
