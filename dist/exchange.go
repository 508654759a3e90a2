package dist

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/internal/job"
	kernels "github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

// Exchange returns a value laid out as to, which the caller holds. It is made of
// the pieces, which must not overlap in it, with fill everywhere else; the zero
// Scalar fills with zeros. The sources have to's dtype, and are dense or on its mesh.
//
// Only what changes hands moves, in one all-to-all, and there is none if nothing
// does. A pending sum stays pending on the mesh dims where to is one, and is
// reduced first on the others. A shard may share storage with a source.
func (c *Context) Exchange(to *Spec, pieces []Piece, fill tensor.Scalar) *Value {
	pieces = slices.Clone(pieces)
	for i, p := range pieces {
		p.check(to)
		pieces[i].Source = c.move(p.Source, readyFor(p.Source.Spec, to))
		defer pieces[i].Source.Release()
		if pieces[i].Source.Spec.stored() != to.stored() {
			pieces[i].Source = c.cast(pieces[i].Source, to.stored())
			defer pieces[i].Source.Release()
		}
	}
	if to.NDim() == 0 && to.IsDist() && len(pieces) > 0 {
		// Every process must have a 0-d value, so it is worked out as a vector and then read.
		vector := DenseSpec(to.DType, tensor.Shape{1}).On(to.Mesh, to.Placements)
		for i, p := range pieces {
			if !p.flat {
				pieces[i] = FlatPiece(p.Source, 0, 0, 1)
			}
		}
		one := c.exchange(AllToAll, vector, pieces, fill)
		defer one.Release()
		dense := c.unshard(one, vector.On(nil, nil))
		defer dense.Release()
		element := c.Relabel(dense, to.On(nil, nil))
		defer element.Release()
		return c.Reshard(element, to)
	}
	result := c.exchange(AllToAll, to, pieces, fill)
	c.settle(result)
	return result
}

// readyFor returns the layout that a source must have before it gives pieces to a result.
func readyFor(source, to *Spec) *Spec {
	switch {
	case !to.IsDist():
		return source.On(nil, nil)
	case !source.IsDist() || source.NDim() == 0:
		return source.ReplicatedOn(to.Mesh)
	case !source.Mesh.Equal(to.Mesh):
		panic("dist: Exchange needs its sources on the result's mesh")
	}
	for dim, p := range source.Placements {
		if p.partial && !to.Placements[dim].partial {
			source = source.On(source.Mesh, source.Placements.With(dim, Replicate()))
		}
	}
	return source
}

// exchange serves sources that are ready, on to's mesh or, if nothing is a pending sum, on another.
func (c *Context) exchange(kind CollectiveKind, to *Spec, pieces []Piece, fill tensor.Scalar) *Value {
	var traffic Collective
	var moves bool
	if kind == SendRecv {
		traffic, moves = trafficBetween(pieces[0].Source.Spec, to)
	} else {
		traffic = trafficOf(to, pieces)
		moves = traffic.Bytes > 0
	}
	return c.carry(kind, traffic, moves, to, pieces, fill)
}

// carry is exchange, once the traffic is known.
func (c *Context) carry(
	kind CollectiveKind, traffic Collective, moves bool, to *Spec, pieces []Piece, fill tensor.Scalar,
) *Value {
	if len(pieces) > 0 {
		defer c.leave(c.enter(pieces[0].Source.device))
	}
	if moves {
		expect(pieces[0].Source.Spec, to, traffic.MeshDim, traffic.Bytes)
		c.announce(traffic)
	}
	if c.Stream.Device == tensor.Meta {
		return build(&c.Stream, to, nil)
	}
	if !to.IsDist() || to.Mesh.reach == nil {
		pieces = slices.Clone(pieces)
		for i := range pieces {
			c.joinCrumbs(&pieces[i], to)
		}
		return c.deliver(nil, newSchedule(to, pieces, traffic.Bytes), to, pieces, fill)
	}
	s := newSchedule(to, pieces, traffic.Bytes)
	what, from, group := describeExchange(kind, to, pieces, fill)
	var v *Value
	if moves && group.Involves() {
		sources := make([]*Value, len(pieces))
		for i, p := range pieces {
			sources[i] = p.Source
		}
		v = c.throughHost(sources, func(staged []*Value) *Value {
			pieces := slices.Clone(pieces)
			for i := range pieces {
				pieces[i].Source = staged[i]
			}
			c.Force(staged...)
			l := c.connect(group, what, from)
			defer l.end()
			return c.deliver(l, s, to, pieces, fill)
		})
	} else {
		v = c.deliver(nil, s, to, pieces, fill)
	}
	v.origin.Store(from)
	return v
}

// describeExchange returns what processes must agree on, and which of them take part.
func describeExchange(
	kind CollectiveKind, to *Spec, pieces []Piece, fill tensor.Scalar,
) (what string, from *origin, group *job.Group) {
	if kind == SendRecv {
		source := pieces[0].Source
		group = job.GroupOf(slices.Concat(source.Spec.Mesh.reach.members.Processes, to.Mesh.reach.members.Processes))
		return fmt.Sprintf("%s of %v, to %v on mesh %v", kind, source.Spec, to.Placements, to.Mesh),
			source.origin.Load(), group
	}
	digest, parents := fill.Bits(), make([]*origin, len(pieces))
	for i, p := range pieces {
		digest, parents[i] = mix(digest, job.Hash(fmt.Sprint(p.Source.Spec, p.From, p.To))), p.Source.origin.Load()
	}
	if job.Checked {
		from = derive(digest, job.Call{Op: "a rearrangement"}, parents)
	}
	return fmt.Sprintf("%s of pieces %08x, to %v", kind, uint32(digest), to), from, to.Mesh.reach.members
}

// deliver does this process's part of a schedule. The link is nil if that needs no other process.
func (c *Context) deliver(l *link, s *schedule, to *Spec, pieces []Piece, fill tensor.Scalar) *Value {
	v := newValue(to)
	v.device = c.Stream.Device
	parcels, from := make([]tensor.Dense, len(s.copies)), reader{stream: &c.Stream, pieces: pieces}
	for i, t := range s.copies {
		parcels[i] = from.read(t)
	}
	c.sendAmongUnits(s.copies, parcels, to, pieces)
	var partial []int
	for i, t := range s.copies {
		switch box := to.boxes[t.to]; {
		case pieces[t.piece].joined || !t.canStandFor(box):
			partial = append(partial, i)
		case t.weave != nil:
			v.shards[t.to] = c.Stream.Reshape(parcels[i], box.Shape())
		default:
			v.shards[t.to] = parcels[i]
		}
	}
	for _, position := range to.distinct {
		if !v.shards[position].Valid() {
			v.shards[position] = c.blank(to, position, s.filled[to.boxes[position].original], fill)
		}
	}
	for _, i := range partial {
		s.copies[i].write(&c.Stream, v.shards[s.copies[i].to], parcels[i])
	}
	if l != nil {
		l.trade(s, v, &from)
	}
	return v.seal()
}

// reader takes parcels out of their sources.
type reader struct {
	stream *tensor.Stream
	pieces []Piece
	// contiguous has the shards that flat pieces have read, by piece and box, so that each is copied at most once.
	contiguous map[[2]int]tensor.Dense
}

func (r *reader) read(t transfer) tensor.Dense {
	r.stream.CheckInterrupt()
	source := r.pieces[t.piece].Source
	shard := source.shards[t.from]
	if t.weave != nil && !shard.IsContiguous() {
		if r.contiguous == nil {
			r.contiguous = map[[2]int]tensor.Dense{}
		}
		key := [2]int{t.piece, source.Spec.boxes[t.from].original}
		if !r.contiguous[key].Valid() {
			r.contiguous[key] = r.stream.Clone(shard)
		}
		shard = r.contiguous[key]
	}
	return t.read(r.stream, shard)
}

// trade sends what other processes need, and receives into v's shards: directly, where a parcel is contiguous there.
func (l *link) trade(s *schedule, v *Value, from *reader) {
	var sends, receives []job.Message
	var last *parcel
	var data []byte
	for _, t := range s.sends {
		if t.parcel != last {
			last, data = t.parcel, l.lend(from.read(t))
		}
		sends = append(sends, job.Message{Process: v.Spec.process(t.to), Data: data})
	}
	staged := make([]tensor.Dense, len(s.receives))
	for i, t := range s.receives {
		room, ok := t.place(v.shards[t.to])
		if !ok || !room.IsContiguous() {
			room = l.stream.New(v.Spec.stored(), t.shape)
			staged[i] = room
		}
		receives = append(receives, job.Message{
			Process: from.pieces[t.piece].Source.Spec.process(t.from), Data: l.lend(room),
		})
	}
	l.AllToAll(sends, receives, s.bytes*min(job.Here.RanksPerProcess, MaxRanks))
	for i, t := range s.receives {
		if staged[i].Valid() {
			t.write(l.stream, v.shards[t.to], staged[i])
		}
	}
}

// blank returns a buffer for a shard, with fill wherever the pieces will not reach.
func (c *Context) blank(to *Spec, position, filled int, fill tensor.Scalar) tensor.Dense {
	box := to.boxes[position]
	if filled == box.Size() {
		return c.Stream.Allocate(box.Geometry)
	}
	for dim, p := range to.Placements {
		if p.partial && to.Mesh.coordinate(position, dim) > 0 {
			fill = noAddend(to.DType)
		}
	}
	if fill.DType() == 0 {
		fill = tensor.IntScalar(0)
	}
	return c.Stream.Full(box.DType(), box.Shape(), fill)
}

// bytesOf returns the memory of a contiguous tensor.
func bytesOf(d tensor.Dense) []byte { return kernels.Slice[byte](d.Pointer(), d.Bytes()) }
