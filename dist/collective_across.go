package dist

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/internal/mpi"
	"github.com/meshcast/meshcast/tensor"
)

// crossing is what a hop needs when its ranks are in several processes.
type crossing struct {
	*lane
	what string
	// schedule is nil for a reduction.
	schedule *schedule
}

func (h *hop) findCrossing() {
	mesh := h.to.Mesh
	if h.kind == "" || mesh.reach == nil || !mesh.reach.lanes[h.dim]().group.Involves() {
		return
	}
	h.crossing = &crossing{
		lane: mesh.reach.lanes[h.dim](),
		what: fmt.Sprintf("%s along %q of %v, to %v", h.kind, mesh.names[h.dim], h.from, h.to.Placements),
	}
	if !h.from.Placements[h.dim].partial {
		h.crossing.schedule = newSchedule(h.to, []Piece{allOf(&Value{Spec: h.from})}, h.bytes)
	}
}

// cross runs a hop with other processes.
func (c *Context) cross(h *hop, v *Value) *Value {
	c.Force(v)
	l := c.connect(h.crossing.group, h.crossing.what, v.origin.Load())
	defer l.end()
	if l.Native() {
		if out := c.crossNatively(l, h, v); out.Valid() {
			return NewValue(h.to, func(int, Box) tensor.Dense { return out })
		}
	}
	if s := h.crossing.schedule; s != nil {
		return c.deliver(l, s, h.to, []Piece{{Source: v}}, tensor.Scalar{})
	}
	return c.reduceAcross(l, h, v)
}

var nativeTypes = map[tensor.DType]mpi.Type{
	tensor.Int32: mpi.Int32, tensor.Int64: mpi.Int64, tensor.Float32: mpi.Float32, tensor.Float64: mpi.Float64,
}

// crossNatively returns this process's only shard of the result, if one of the library's collectives fits the hop.
func (c *Context) crossNatively(l *link, h *hop, v *Value) (out tensor.Dense) {
	line, from := h.crossing.lines[0], h.from.Placements[h.dim]
	mine := line[slices.IndexFunc(line, h.to.Mesh.isLocal)]
	element, summable := nativeTypes[h.to.DType]
	summable = summable && from.reduction == tensor.Sum
	// stretches returns the size of each rank's part, if those lie end to end in the whole.
	stretches := func(parts, whole *Spec) (sizes []int) {
		box := whole.Boxes()[mine]
		if h.crossing.inStep && box.Shape()[:parts.Placements[h.dim].axis].Size() == 1 && box.Bytes() <= mpi.MaxBytes {
			for _, position := range line {
				sizes = append(sizes, parts.Boxes()[position].Bytes())
			}
		}
		return sizes
	}
	switch box := h.to.Boxes()[mine]; {
	case h.kind == AllReduce && summable && h.crossing.single:
		out = c.Stream.Allocate(box.Geometry)
		addends := c.addends(h, v, line)
		l.AllReduce(l.lend(out), l.lend(addends[slices.IndexFunc(addends, addend.isLocal)].Dense), element)
	case h.kind == ReduceScatter && summable:
		if sizes := stretches(h.to, h.from); sizes != nil {
			out = c.Stream.Allocate(box.Geometry)
			l.ReduceScatter(l.lend(out), l.lend(v.shards[mine]), sizes, element)
		}
	case h.kind == AllGather:
		if sizes := stretches(h.from, h.to); sizes != nil {
			out = c.assemble(c.Stream.Allocate(box.Geometry), box, v, []int{mine})
			l.AllGather(l.lend(out), sizes)
		}
	}
	return out
}

// addend is what one process puts into a reduction. Only that process has the data.
type addend struct {
	tensor.Dense
	process int
}

func (a addend) isLocal() bool { return a.process == job.Here.Index }

// addends reduces each process's ranks of a line to one addend.
func (c *Context) addends(h *hop, v *Value, line []int) (addends []addend) {
	mesh := h.from.Mesh
	byProcess := map[int][]int{}
	for _, position := range line {
		byProcess[mesh.process(position)] = append(byProcess[mesh.process(position)], position)
	}
	for _, position := range line {
		a := addend{process: mesh.process(position)}
		together := byProcess[a.process]
		switch {
		case together[0] != position:
			continue
		case a.isLocal() && len(together) > 1:
			a.Dense = c.combine(h.from.Placements[h.dim].reduction, v, together, v.Spec.boxes[position])
		case a.isLocal():
			a.Dense = v.shards[position]
		}
		addends = append(addends, a)
	}
	return addends
}

// Up to this many bytes, each process reduces all of an all-reduce, which saves a round of messages.
const shortReduction = 16 << 10

// reduction gathers the work of a reduction between processes. Each part of the
// result has one process that combines its addends, in mesh order, with meshcast's own
// kernels: so every dtype works, replicas are identical, and rounding is as in one process.
type reduction struct {
	*link
	// dtype is that of the addends.
	dtype tensor.DType
	// totals has the parts that fall to this process, and terms what each is made of.
	totals []tensor.Dense
	terms  [][]tensor.Dense
}

// assign has a process reduce the part of the addends that cut selects. It writes that to total.
func (r *reduction) assign(process int, total tensor.Dense, addends []addend, cut func(tensor.Dense) tensor.Dense) {
	if process != job.Here.Index {
		for _, a := range addends {
			if a.isLocal() {
				r.Send(process, r.lend(cut(a.Dense)))
			}
		}
		return
	}
	terms, totalIsFree := make([]tensor.Dense, len(addends)), total.DType() == r.dtype
	for i, a := range addends {
		switch {
		case a.isLocal():
			terms[i] = cut(a.Dense)
			continue
		case i < 2 && totalIsFree:
			// The first two terms are read before the total is written.
			terms[i], totalIsFree = total, false
		default:
			terms[i] = r.stream.New(r.dtype, total.Shape())
		}
		r.Receive(a.process, r.lend(terms[i]))
	}
	r.totals = append(r.totals, total)
	r.terms = append(r.terms, terms)
}

func (c *Context) reduceAcross(l *link, h *hop, v *Value) *Value {
	r, results := &reduction{link: l, dtype: h.from.stored()}, map[int]tensor.Dense{}
	var afterwards []func()
	for _, line := range h.crossing.lines {
		addends := c.addends(h, v, line)
		if h.kind == AllReduce {
			out := c.Stream.Allocate(h.to.Boxes()[line[0]].Geometry)
			afterwards = append(afterwards, r.assignStretches(out, addends))
			for _, position := range line {
				results[position] = out
			}
			continue
		}
		for _, position := range line {
			box := h.to.Boxes()[position]
			if h.to.Mesh.isLocal(position) {
				results[position] = c.Stream.Allocate(box.Geometry)
			}
			inside, _, _ := v.Spec.boxes[position].overlap(box)
			r.assign(h.to.Mesh.process(position), results[position], addends, func(d tensor.Dense) tensor.Dense {
				return d.Region(inside, box.Shape())
			})
		}
	}
	l.Wait()
	for i, total := range r.totals {
		fold(&c.Stream, h.from.Placements[h.dim].reduction, total, r.terms[i])
	}
	for _, share := range afterwards {
		share()
	}
	l.Wait()
	return NewValue(h.to, func(position int, _ Box) tensor.Dense { return results[position] })
}

// assignStretches shares out an all-reduce, and returns what passes the reduced stretches round.
func (r *reduction) assignStretches(out tensor.Dense, addends []addend) (share func()) {
	var processes []int
	for i, a := range addends {
		processes = append(processes, a.process)
		if a.isLocal() {
			addends[i].Dense = flattened(r.stream, a.Dense)
		}
	}
	slices.Sort(processes)
	processes, out = slices.Compact(processes), flattened(r.stream, out)
	if out.Bytes() <= shortReduction {
		for _, process := range processes {
			r.assign(process, out, addends, func(d tensor.Dense) tensor.Dense { return d })
		}
		return func() {}
	}
	stretch := func(d tensor.Dense, process int) tensor.Dense {
		i, n := slices.Index(processes, process), out.Size()
		start := i * n / len(processes)
		return d.Slice(0, start, (i+1)*n/len(processes)-start, 1)
	}
	for _, process := range processes {
		r.assign(process, stretch(out, process), addends, func(d tensor.Dense) tensor.Dense {
			return stretch(d, process)
		})
	}
	return func() {
		for _, process := range processes {
			if process != job.Here.Index {
				r.Receive(process, r.lend(stretch(out, process)))
				r.Send(process, r.lend(stretch(out, job.Here.Index)))
			}
		}
	}
}
