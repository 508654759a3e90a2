package dist

import (
	"slices"

	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// gathering is a hop along one line of a mesh, on a device. Its members are the units of the line's ranks.
type gathering struct {
	*hop
	*Context
	source *Value
	queue  *device.Queue
	// members has the positions that each one serves, and pattern each position's member.
	members [][]int
	pattern []int
	// groups has the members' numbers in the job: for this line, and for its twins, which have the same data.
	// Homes has those of them that are this process's units.
	groups [][]int
	homes  []prim.Units
	// packets has what each member gives to each of takers, and longest the most elements in any such list.
	packets [][][]packet
	longest int
	// wire is the dtype that travels.
	wire tensor.DType
}

// packet is what some ranks of one member, reduced if there are several, give to one rank.
type packet struct {
	givers []int
	taker  int
	// These are its corners in the givers' box and in the taker's.
	from, to []int
	shape    tensor.Shape
}

func (c *Context) newGathering(h *hop, v *Value, line []int) *gathering {
	g := &gathering{hop: h, Context: c, source: v, queue: tensors.Queue(v.device), wire: h.from.stored()}
	numbers, pattern := g.numbered(line)
	g.pattern, g.members, g.homes = pattern, make([][]int, len(numbers)), make([]prim.Units, len(numbers))
	for i, member := range pattern {
		g.members[member] = append(g.members[member], line[i])
	}
	g.addGroup(numbers)
	g.packets = make([][][]packet, len(g.members))
	for from, givers := range g.members {
		for _, takers := range g.takers() {
			g.packets[from] = append(g.packets[from], g.between(givers, takers))
		}
	}
	return g
}

// numbered returns the job's numbers for the units of a line, and for each position, which of those is its own.
func (g *gathering) numbered(line []int) (numbers, pattern []int) {
	mesh, each := g.to.Mesh, make([]int, len(line))
	for i, position := range line {
		each[i] = mesh.process(position)
		if mesh.isLocal(position) {
			each[i] = g.queue.First + mesh.unit(position, g.queue.Count)
		}
	}
	numbers = slices.Compact(slices.Sorted(slices.Values(each)))
	for _, number := range each {
		pattern = append(pattern, slices.Index(numbers, number))
	}
	return numbers, pattern
}

// addTwin has another line take part. One that does not fit in gets a copy of the result.
func (g *gathering) addTwin(line []int) {
	if numbers, pattern := g.numbered(line); slices.Equal(pattern, g.pattern) && !overlap(g.groups, [][]int{numbers}) {
		g.addGroup(numbers)
	}
}

func (g *gathering) addGroup(numbers []int) {
	g.groups = append(g.groups, numbers)
	for member, number := range numbers {
		if unit := number - g.queue.First; unit >= 0 && unit < g.queue.Count {
			g.homes[member] |= prim.Unit(unit)
		}
	}
}

func (g *gathering) reduces() bool { return g.kind == AllReduce || g.kind == ReduceScatter }

func (g *gathering) isSameForAll() bool { return g.kind == AllReduce || g.kind == AllGather }

// adds reports whether the device can do the reduction. Its other ones do not keep NaN, and it lacks some dtypes.
func (g *gathering) adds() bool {
	return g.reduces() && g.from.Placements[g.dim].reduction == tensor.Sum && (g.wire.IsFloat() || g.wire.Size() >= 4)
}

// takers lists the positions that each member makes a result for. Where all get the same, one stands for all.
func (g *gathering) takers() [][]int {
	if g.isSameForAll() {
		return [][]int{g.members[0][:1]}
	}
	return g.members
}

// homesOf returns the units that make the results for one list of takers.
func (g *gathering) homesOf(to int) (homes prim.Units) {
	for member, units := range g.homes {
		if member == to || g.isSameForAll() {
			homes |= units
		}
	}
	return homes
}

func (g *gathering) between(givers, takers []int) (packets []packet) {
	together, size := 1, 0
	if g.reduces() {
		together = len(givers)
	}
	for some := range slices.Chunk(givers, together) {
		for _, taker := range takers {
			if from, to, shape := g.from.boxes[some[0]].overlap(g.to.Boxes()[taker]); shape.Size() > 0 {
				packets, size = append(packets, packet{some, taker, from, to, shape}), size+shape.Size()
			}
		}
	}
	g.longest = max(g.longest, size)
	return packets
}

// pack returns a member's vector, with a stretch of the given length for each list of packets.
func (g *gathering) pack(from int, lists [][]packet, length int) *prim.Node {
	s := g.Stream.Fork()
	defer s.Close()
	var parts []*prim.Node
	for _, list := range lists {
		left := length
		for _, p := range list {
			terms := make([]tensor.Dense, len(p.givers))
			for i, giver := range p.givers {
				terms[i] = g.source.shards[giver].Region(p.from, p.shape)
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
		return parts[0].On(g.homes[from])
	}
	return prim.Join(0, parts...).On(g.homes[from])
}

// runByCopies serves a line that no collective fits. Each member takes its stretches from the others.
func (g *gathering) runByCopies(shards map[int]tensor.Dense) {
	stretches := make([][]*prim.Node, len(g.takers()))
	for from := 0; g.longest > 0 && from < len(g.members); from++ {
		for to := range stretches {
			stretches[to] = append(stretches[to], g.pack(from, g.packets[from][to:to+1], g.longest))
		}
	}
	g.unpack(shards, func(to int) []*prim.Node { return stretches[to] })
}

// unpack sets the line's shards, given what a list of takers gets: a stretch from each member, or the sum of those.
func (g *gathering) unpack(shards map[int]tensor.Dense, arrived func(to int) []*prim.Node) {
	for to, takers := range g.takers() {
		if g.homesOf(to) == 0 {
			continue
		}
		terms := map[int][]tensor.Dense{}
		for _, taker := range takers {
			shards[taker] = g.Stream.Allocate(g.to.boxes[taker].Geometry)
		}
		for from, stretch := range arrived(to) {
			start := 0
			for _, p := range g.packets[from][to] {
				part := tensors.FromNode(&g.Stream,
					stretch.Region([]int{start}, []int{p.shape.Size()}).Reshape(p.shape...))
				start += p.shape.Size()
				if g.reduces() {
					terms[p.taker] = append(terms[p.taker], part)
				} else {
					g.Stream.Copy(shards[p.taker].Region(p.to, p.shape), part)
				}
			}
		}
		for _, taker := range takers {
			if terms[taker] != nil {
				fold(&g.Stream, g.from.Placements[g.dim].reduction, shards[taker], terms[taker])
			}
		}
	}
	if g.isSameForAll() {
		for _, position := range slices.Concat(g.members...) {
			shards[position] = shards[g.members[0][0]]
		}
	}
}
