package dist

import (
	"slices"

	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// gathering is a hop along one line of a mesh, as a collective of the device's own. Its members are the line's units.
// They all run one program, so what each sends is packed into a vector, and padded to the longest.
type gathering struct {
	*hop
	*Context
	source *Value
	queue  *device.Queue
	// members has the positions that each one serves, and homes its units here, if it has any.
	members [][]int
	homes   []prim.Units
	// groups has the members' numbers in the job: for this line, and for others that have the same data.
	groups [][]int
	// wire is the dtype that travels.
	wire tensor.DType
}

// packet is what some ranks of one member, reduced if there are several, give to one rank.
type packet struct {
	givers []int
	taker  int
	// corner is its place in the taker's box.
	corner []int
	shape  tensor.Shape
}

// takeAmongUnits runs a hop on a device with several units, in this process or in those that it has joined.
func (c *Context) takeAmongUnits(h *hop, v *Value) *Value {
	inner := &Context{Stream: *c.Stream.Fork(), Observer: c.Observer}
	defer inner.Stream.Close()
	shards := map[int]tensor.Dense{}
	return build(&c.Stream, h.to, func(position int, _ Box) tensor.Dense {
		if !shards[position].Valid() {
			inner.newGathering(h, v, group(h.to.Mesh, position, h.dim)).run(shards)
		}
		return shards[position]
	})
}

// crossJoined runs a hop with other processes through the device. They agree on the call first, as they do for MPI,
// and each launches it at once, since the others cannot go on without it.
func (c *Context) crossJoined(h *hop, v *Value) *Value {
	c.dispatch(v.device)
	c.connect(h.crossing.group, h.crossing.what, v.origin.Load()).end()
	return c.takeAmongUnits(h, v)
}

func (c *Context) newGathering(h *hop, v *Value, line []int) *gathering {
	g, mesh := &gathering{hop: h, Context: c, source: v, queue: tensors.Queue(v.device), wire: h.to.DType}, h.to.Mesh
	if g.reduces() && g.wire.IsHalf() && len(line) > 2 {
		g.wire = tensor.Float32
	}
	numbers, pattern := g.numbered(line)
	g.groups, g.members, g.homes = [][]int{numbers}, make([][]int, len(numbers)), make([]prim.Units, len(numbers))
	for i, member := range pattern {
		g.members[member] = append(g.members[member], line[i])
	}
	for _, first := range mesh.local {
		if h.crossing != nil || first == line[0] || mesh.coordinate(first, h.dim) != 0 || h.from.holders[first] != h.from.holders[line[0]] {
			continue
		}
		// A twin that does not fit in gets a copy of the result.
		twin, same := g.numbered(group(mesh, first, h.dim))
		taken := slices.Concat(g.groups...)
		if slices.Equal(same, pattern) && !slices.ContainsFunc(twin, func(n int) bool { return slices.Contains(taken, n) }) {
			g.groups = append(g.groups, twin)
		}
	}
	for _, numbers := range g.groups {
		for member, number := range numbers {
			if unit := number - g.queue.First; unit >= 0 && unit < g.queue.Count {
				g.homes[member] |= prim.Unit(unit)
			}
		}
	}
	return g
}

// numbered returns the job's numbers for the units of a line, and for each position, which of those is its own.
func (g *gathering) numbered(line []int) (numbers, pattern []int) {
	mesh := g.to.Mesh
	for _, position := range line {
		number := g.queue.First + mesh.unit(position, g.queue.Count)
		if !mesh.isLocal(position) {
			number = mesh.process(position)
		}
		if !slices.Contains(numbers, number) {
			numbers = append(numbers, number)
		}
		pattern = append(pattern, slices.Index(numbers, number))
	}
	return numbers, pattern
}

func (g *gathering) reduces() bool { return g.kind == AllReduce || g.kind == ReduceScatter }

// adds reports whether the device does the reduction. Its other ones do not keep NaN, and it lacks some dtypes.
func (g *gathering) adds() bool {
	return g.reduces() && g.from.Placements[g.dim].reduction == tensor.Sum && (g.wire.IsFloat() || g.wire.Size() >= 4)
}

// takers lists the positions that each member makes a result for. Where all get the same, one stands for all.
func (g *gathering) takers() [][]int {
	if g.kind == AllReduce || g.kind == AllGather {
		return [][]int{g.members[0][:1]}
	}
	return g.members
}

func (g *gathering) packets(givers, takers []int) (packets []packet, size int) {
	together := 1
	if g.reduces() {
		together = len(givers)
	}
	for some := range slices.Chunk(givers, together) {
		for _, taker := range takers {
			if _, corner, shape := g.from.boxes[some[0]].overlap(g.to.Boxes()[taker]); shape.Size() > 0 {
				packets, size = append(packets, packet{some, taker, corner, shape}), size+shape.Size()
			}
		}
	}
	return packets, size
}

// run sets the line's shards of the result.
func (g *gathering) run(shards map[int]tensor.Dense) {
	takers, longest := g.takers(), 0
	packets := make([][][]packet, len(g.members))
	for from, givers := range g.members {
		for _, some := range takers {
			list, size := g.packets(givers, some)
			packets[from], longest = append(packets[from], list), max(longest, size)
		}
	}
	var arrived *prim.Node
	if longest > 0 {
		arrived = g.exchange(packets, longest)
	}
	for to, some := range takers {
		vector := arrived
		if len(takers) > 1 && g.homes[to] == 0 {
			continue
		} else if len(takers) > 1 && vector != nil {
			vector = vector.On(g.homes[to])
		}
		terms := map[int][]tensor.Dense{}
		for _, taker := range some {
			shards[taker] = g.Stream.Allocate(g.to.boxes[taker].Geometry)
		}
		for from := 0; from < len(g.members) && (from == 0 || !g.adds()); from++ {
			start := from * longest
			for _, p := range packets[from][to] {
				part := tensors.FromNode(&g.Stream, vector.Region([]int{start}, []int{p.shape.Size()}).Reshape(p.shape...))
				if start += p.shape.Size(); g.reduces() {
					terms[p.taker] = append(terms[p.taker], part)
				} else {
					g.Stream.Copy(shards[p.taker].Region(p.corner, p.shape), part)
				}
			}
		}
		for _, taker := range some {
			if terms[taker] != nil {
				fold(&g.Stream, g.from.Placements[g.dim].reduction, shards[taker], terms[taker])
			}
		}
	}
	if g.kind == AllReduce || g.kind == AllGather {
		for _, position := range slices.Concat(g.members...) {
			shards[position] = shards[takers[0][0]]
		}
	}
}

// exchange returns the vector that a member gets: a stretch from each member, or the sum of those.
func (g *gathering) exchange(packets [][][]packet, longest int) *prim.Node {
	var operands []*prim.Node
	for from, homes := range g.homes {
		if homes != 0 {
			operands = append(operands, g.pack(packets[from], longest).On(homes))
		}
	}
	if len(g.members) == 1 {
		return operands[0]
	}
	op := prim.AllToAll
	switch same := len(packets[0]) == 1; {
	case same && g.adds():
		op = prim.AllReduce
	case same:
		op = prim.AllGather
	case g.adds():
		op = prim.ReduceScatter
	}
	arrived := prim.Collective(op, g.groups, operands)
	if g.crossing != nil {
		// It is held, since this process must take part even if it gets nothing.
		tensors.FromNode(&g.Stream, arrived)
		g.dispatch(g.source.device)
	}
	return arrived
}

// pack returns one member's packets, with a stretch of the given length for each list.
func (g *gathering) pack(lists [][]packet, length int) *prim.Node {
	s := g.Stream.Fork()
	defer s.Close()
	var parts []*prim.Node
	for _, list := range lists {
		left := length
		for _, p := range list {
			terms := make([]tensor.Dense, len(p.givers))
			for i, giver := range p.givers {
				corner, _, _ := g.from.boxes[giver].overlap(g.to.boxes[p.taker])
				terms[i] = g.source.shards[giver].Region(corner, p.shape)
			}
			part := s.New(g.wire, p.shape)
			fold(s, g.from.Placements[g.dim].reduction, part, terms)
			parts, left = append(parts, tensors.Node(s, part).Reshape(part.Size())), left-part.Size()
		}
		if left > 0 {
			parts = append(parts, prim.Full(prim.DType(g.wire), []int{left}, 0))
		}
	}
	if len(parts) == 1 {
		return parts[0]
	}
	return prim.Join(0, parts...)
}
