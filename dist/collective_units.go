package dist

import (
	"slices"

	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// A round is the lines of a hop that run as one collective of the device's own. They have equally many members, and
// share no unit. All members run one program, so what each sends is packed into a vector, and padded to the longest.
type round []*gathering

// takeAmongUnits runs a hop on a device with several units, in this process or in those that it has joined.
func (c *Context) takeAmongUnits(h *hop, v *Value) *Value {
	inner := &Context{Stream: *c.Stream.Fork(), Observer: c.Observer}
	defer inner.Stream.Close()
	shards := map[int]tensor.Dense{}
	for _, r := range inner.rounds(h, v) {
		r.run(shards)
	}
	return build(&c.Stream, h.to, func(position int, _ Box) tensor.Dense { return shards[position] })
}

// canCrossJoined reports whether a device's own collective can serve a hop between processes. They all say the same.
func canCrossJoined(h *hop, v *Value) bool {
	return isJoined(v.device) && areConsecutive(h.to.Mesh.ranks)
}

// areConsecutive reports whether distinct numbers leave no gap. XLA runs a collective only on such GPUs.
func areConsecutive(numbers []int) bool {
	return slices.Max(numbers)-slices.Min(numbers)+1 == len(numbers)
}

// crossJoined runs a hop with other processes through the device. They agree on the call first, as they do for MPI,
// and each launches it at once, since the others cannot go on without it.
func (c *Context) crossJoined(h *hop, v *Value) *Value {
	c.dispatch(v.device)
	c.connect(h.crossing.group, h.crossing.what, v.origin.Load()).end()
	return c.takeAmongUnits(h, v)
}

func (c *Context) rounds(h *hop, v *Value) (rounds []round) {
	mesh, lines := h.to.Mesh, []*gathering(nil)
	byData := map[int]*gathering{}
	for first := range mesh.ranks {
		if mesh.coordinate(first, h.dim) != 0 || h.crossing == nil && !mesh.isLocal(first) {
			continue
		}
		line := group(mesh, first, h.dim)
		if g := byData[h.from.Boxes()[first].original]; g != nil && h.crossing == nil {
			g.addTwin(line)
		} else {
			lines = append(lines, c.newGathering(h, v, line))
			byData[h.from.boxes[first].original] = lines[len(lines)-1]
		}
	}
	for _, g := range lines {
		i := slices.IndexFunc(rounds, func(r round) bool {
			return len(r[0].members) == len(g.members) && !overlap(r.groups(), g.groups)
		})
		if i < 0 {
			i = len(rounds)
			rounds = append(rounds, nil)
		}
		rounds[i] = append(rounds[i], g)
	}
	return rounds
}

func overlap(a, b [][]int) bool {
	taken := slices.Concat(a...)
	return slices.ContainsFunc(slices.Concat(b...), func(number int) bool { return slices.Contains(taken, number) })
}

func (r round) groups() (groups [][]int) {
	for _, g := range r {
		groups = append(groups, g.groups...)
	}
	return groups
}

// run sets the shards of the result for the round's lines.
func (r round) run(shards map[int]tensor.Dense) {
	first, groups, length := r[0], r.groups(), 0
	for _, g := range r {
		length = max(length, g.longest)
	}
	if length == 0 || len(first.members) == 1 || !areConsecutive(slices.Concat(groups...)) {
		for _, g := range r {
			g.runByCopies(shards)
		}
		return
	}
	var operands []*prim.Node
	for _, g := range r {
		for from, homes := range g.homes {
			if homes != 0 {
				operands = append(operands, g.pack(from, g.packets[from], length))
			}
		}
	}
	op := prim.AllToAll
	switch same := first.isSameForAll(); {
	case same && first.adds():
		op = prim.AllReduce
	case same:
		op = prim.AllGather
	case first.adds():
		op = prim.ReduceScatter
	}
	arrived := prim.Collective(op, groups, operands)
	if first.crossing != nil {
		// It is held, since this process must take part even if it gets nothing.
		tensors.FromNode(&first.Stream, arrived)
		first.dispatch(first.source.device)
	}
	for _, g := range r {
		g.unpack(shards, func(to int) (stretches []*prim.Node) {
			vector := arrived.On(g.homesOf(to))
			for start := 0; start < vector.Size(); start += length {
				stretches = append(stretches, vector.Region([]int{start}, []int{length}))
			}
			return stretches
		})
	}
}
