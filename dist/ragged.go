package dist

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/tensor"
)

// A ragged value holds rows that are sorted by expert, and how many a rank has depends on the data.
//
// Its spec has the shape (experts, teams, senders, rows, width), which says what each rank would hold if all experts
// got equally many rows. The ranks of a team trade rows, and each is one of its senders. A shard is a matrix of the
// rows that there really are, by expert and then by sender.
// Counts of shape (experts, teams, senders) say how many those are.
// Only kernels that know this may be given such a value, and no other op may move it.
const expertAxis, teamAxis, senderAxis, widthAxis = 0, 1, 2, 4

// AllowRagged lets a plan's kernel make ragged results.
func (machinery) AllowRagged(p *Plan) { p.ragged = true }

// unlisted keeps collectives out of the trace.
type unlisted struct{ Caller }

func (unlisted) Collective(Collective) {}

// ShareCounts gives every rank all the counts. They announce the rows that follow, so the trace has no entry for them.
func (machinery) ShareCounts(c *Context, counts *Value) *Value {
	defer func(observer Observer) { c.Observer = observer }(c.Observer)
	if caller, ok := c.Observer.(Caller); ok {
		c.Observer = unlisted{caller}
	}
	return c.move(counts, counts.Spec.ReplicatedOn(counts.Spec.Mesh))
}

// Regroup takes a ragged value on the CPU or on meta from its senders to its experts, or back, in one all-to-all.
// The mesh dims that cut one of those axes cut the other in the result, which the caller holds.
func (machinery) Regroup(c *Context, v *Value, to *Spec, counts *Value) *Value {
	g, mesh := newRegrouping(v.Spec, to), to.Mesh
	traffic := Collective{Kind: AllToAll, Bytes: max(v.Spec.firstBytes(), to.firstBytes())}
	if len(g.dims) == 1 {
		traffic.MeshDim = mesh.names[g.dims[0]]
	}
	hasRows := v.absent == nil && len(mesh.local) > 0
	if hasRows {
		g.counts = tensor.Data[int](c.Stream.Contiguous(counts.shards[mesh.local[0]]))
		traffic.Bytes = g.mostRows() * to.Shape[widthAxis] * to.DType.Size()
	}
	if to.Shape[senderAxis] > 1 {
		expect(v.Spec, to, traffic.MeshDim, traffic.Bytes)
		c.announce(traffic)
	}
	result := build(&c.Stream, to, func(position int, _ Box) tensor.Dense {
		return c.Stream.New(to.DType, tensor.Shape{g.rowsIn(to, position), to.Shape[widthAxis]})
	})
	if hasRows {
		g.deliver(c, v, result, traffic.Bytes)
	}
	return result.inherit(v)
}

type regrouping struct {
	// Of the two layouts, one cuts the senders and the other the experts, on these dims.
	bySender, byExpert *Spec
	dims               []int
	counts             []int
}

func newRegrouping(from, to *Spec) *regrouping {
	g := &regrouping{bySender: from, byExpert: to}
	if from.IsSharded(expertAxis) {
		g.bySender, g.byExpert = to, from
	}
	for dim, p := range g.byExpert.Placements {
		if p == Shard(expertAxis) {
			g.dims = append(g.dims, dim)
		}
	}
	return g
}

// stretches visits each expert and sender of a rank's box, with where their rows begin in its shard.
// It returns the total.
func (g *regrouping) stretches(spec *Spec, position int, visit func(expert, sender, first, count int)) (rows int) {
	box, teams, senders := spec.Boxes()[position], spec.Shape[teamAxis], spec.Shape[senderAxis]
	for i := range box.Shape()[expertAxis] {
		for j := range box.Shape()[senderAxis] {
			expert, sender := box.Corner[expertAxis]+i, box.Corner[senderAxis]+j
			count := g.counts[(expert*teams+box.Corner[teamAxis])*senders+sender]
			if count > 0 && visit != nil {
				visit(expert, sender, rows, count)
			}
			rows += count
		}
	}
	return rows
}

func (g *regrouping) rowsIn(spec *Spec, position int) int { return g.stretches(spec, position, nil) }

func (g *regrouping) mostRows() (rows int) {
	for position := range g.bySender.Boxes() {
		rows = max(rows, g.rowsIn(g.bySender, position), g.rowsIn(g.byExpert, position))
	}
	return rows
}

// team returns the positions that trade rows with one, in the order of their senders.
func (g *regrouping) team(position int) []int {
	members := []int{position}
	for _, dim := range g.dims {
		var wider []int
		for _, member := range members {
			wider = append(wider, group(g.bySender.Mesh, member, dim)...)
		}
		members = wider
	}
	return members
}

// trip is the rows of one sender for one expert.
type trip struct {
	// from and to are positions.
	from, to, expert, sender int
}

// deliver fills the result. A process takes rows from its own replica of their source, if it has one.
func (g *regrouping) deliver(c *Context, v, result *Value, mostBytes int) {
	mesh, from, to := v.Spec.Mesh, v.Spec, result.Spec
	sources, targets := holdersByProcess(from), holdersByProcess(to)
	outgoing, incoming := g.rowsByTrip(v), g.rowsByTrip(result)
	var sends, receives []job.Message
	var remote []trip
	for position := range to.Boxes() {
		process, team := mesh.process(position), g.team(position)
		if targets[[2]int{process, to.boxes[position].original}] != position ||
			!slices.ContainsFunc(team, mesh.isLocal) {
			continue
		}
		g.stretches(to, position, func(expert, sender, _, _ int) {
			t := trip{from: team[sender], to: position, expert: expert, sender: sender}
			if from == g.byExpert {
				t.from = team[slices.IndexFunc(team, func(member int) bool {
					box := from.boxes[member]
					return expert < box.Corner[expertAxis]+box.Shape()[expertAxis]
				})]
			}
			switch _, isThere := sources[[2]int{process, from.boxes[t.from].original}]; {
			case isThere && mesh.isLocal(t.to):
				c.Stream.Copy(incoming(t.to, t), outgoing(t.from, t))
			case !isThere && (mesh.isLocal(t.from) || mesh.isLocal(t.to)):
				remote = append(remote, t)
			}
		})
	}
	if mesh.reach == nil || !mesh.reach.members.Involves() {
		return
	}
	l := c.connect(mesh.reach.members, fmt.Sprintf("%s of the rows %v, to %v", AllToAll, from, to.Placements),
		v.origin.Load())
	defer l.end()
	for _, t := range remote {
		if mesh.isLocal(t.from) {
			sends = append(sends, job.Message{Process: mesh.process(t.to), Data: l.lend(outgoing(t.from, t))})
		} else {
			receives = append(receives, job.Message{Process: mesh.process(t.from), Data: l.lend(incoming(t.to, t))})
		}
	}
	// Each of a process's ranks may serve every replica of its team.
	l.AllToAll(sends, receives, mostBytes*min(job.Here.RanksPerProcess, MaxRanks)*(mesh.Size()/to.distinctCount()))
}

// rowsByTrip returns what finds a trip's rows in a shard that this process holds.
func (g *regrouping) rowsByTrip(v *Value) func(position int, t trip) tensor.Dense {
	views := map[[3]int]tensor.Dense{}
	for _, position := range v.Spec.Distinct() {
		g.stretches(v.Spec, position, func(expert, sender, first, count int) {
			views[[3]int{position, expert, sender}] = v.shards[position].Slice(0, first, count, 1)
		})
	}
	return func(position int, t trip) tensor.Dense {
		return views[[3]int{v.Spec.holders[position], t.expert, t.sender}]
	}
}

// holdersByProcess maps a process and a box's original to the first position at which the process has that box.
func holdersByProcess(spec *Spec) map[[2]int]int {
	holders := map[[2]int]int{}
	for position, box := range slices.Backward(spec.Boxes()) {
		holders[[2]int{spec.Mesh.process(position), box.original}] = position
	}
	return holders
}
