package dist

import (
	"encoding/json"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// Checksum returns a number that is the same, in every process, for tensors with the same bytes.
func (c *Context) Checksum(d tensor.Dense) uint64 {
	s := tensor.Stream{Interrupt: c.Stream.Interrupt}
	defer s.Close()
	data := bytesOf(s.Contiguous(tensors.Download(&s, d)))
	// Processors have an instruction for each of the two.
	return uint64(crc32.Checksum(data, castagnoli()))<<32 | uint64(crc32.ChecksumIEEE(data))
}

// pieceFacts is what processes tell each other about the piece at a position.
type pieceFacts struct {
	Position int
	DType    uint8
	Shape    tensor.Shape
	Checksum uint64
}

// Pieces are what a user gives as the shards of a value.
type Pieces struct {
	// Name is the argument's, for errors.
	Name string
	Mesh *Mesh
	// Local has a piece for each of the mesh's local positions, which is not Valid if it is missing.
	Local []tensor.Dense
	// Placements resolves the user's placements for a value with as many axes as shape.
	Placements func(shape tensor.Shape) Placements
	// Shape is nil if the pieces are to decide it.
	Shape tensor.Shape
}

// Agree returns the spec of the value that every process's pieces make. All
// processes call it, and all raise the same error if there is no such value.
func (c *Context) Agree(p Pieces) *Spec {
	var mine []pieceFacts
	for i, position := range p.Mesh.LocalPositions() {
		if d := p.Local[i]; d.Valid() {
			mine = append(mine, pieceFacts{Position: position, DType: uint8(d.DType()), Shape: d.Shape()})
		}
	}
	all := c.shareFacts(p, mine)
	for position, facts := range all {
		if first := all[0]; facts.DType != first.DType {
			fault.Raise(fault.Type, "%s has dtype %v on rank %d but %v on rank %d",
				p.Name, tensor.DType(first.DType), p.Mesh.ranks[0], tensor.DType(facts.DType), p.Mesh.ranks[position])
		} else if len(facts.Shape) != len(first.Shape) {
			fault.Raise(fault.Value, "%s has shape %v on rank %d but %v on rank %d",
				p.Name, first.Shape, p.Mesh.ranks[0], facts.Shape, p.Mesh.ranks[position])
		}
	}
	spec := p.specOf(all)
	if spec.distinctCount() < len(all) {
		for i := range mine {
			mine[i].Checksum = c.Checksum(p.Local[i])
		}
		p.compareReplicas(spec, c.shareFacts(p, mine))
	}
	return spec
}

// shareFacts returns the facts for every position.
func (c *Context) shareFacts(p Pieces, mine []pieceFacts) []pieceFacts {
	message, err := json.Marshal(mine)
	all := make([]pieceFacts, p.Mesh.Size())
	for _, reply := range c.AllGatherBytes("the pieces of "+p.Name, message) {
		var theirs []pieceFacts
		if err == nil {
			err = json.Unmarshal(reply, &theirs)
		}
		for _, facts := range theirs {
			if facts.Position >= len(all) {
				err = fmt.Errorf("mesh %v has no position %d", p.Mesh, facts.Position)
				break
			}
			all[facts.Position] = facts
		}
	}
	if err != nil {
		fault.Raise(fault.Distributed, "the processes disagree about %s: %v", p.Name, err)
	}
	if missing := slices.IndexFunc(all, func(facts pieceFacts) bool { return facts.DType == 0 }); missing >= 0 {
		fault.Raise(fault.Value, "%s must have a piece for each rank of mesh %v, but has none for rank %d",
			p.Name, p.Mesh, p.Mesh.ranks[missing])
	}
	return all
}

// specOf checks the pieces' shapes against the chunk rule.
func (p Pieces) specOf(all []pieceFacts) *Spec {
	placements, shape := p.Placements(all[0].Shape), p.Shape
	if shape == nil {
		shape = make(tensor.Shape, len(all[0].Shape))
		for position, facts := range all {
			for axis, n := range facts.Shape {
				if p.leads(placements, position, axis) {
					shape[axis] += n
				}
			}
		}
	}
	shape.Check("shape")
	if len(shape) != len(all[0].Shape) {
		fault.Raise(fault.Value, "shape must have as many axes as the pieces, which have shape %v, got %v",
			all[0].Shape, shape)
	}
	spec := DenseSpec(tensor.DType(all[0].DType), shape).On(p.Mesh, placements)
	for position, box := range spec.Boxes() {
		for axis, n := range box.Shape() {
			if n == all[position].Shape[axis] {
				continue
			}
			got, want := make(tensor.Shape, len(all)), make(tensor.Shape, len(all))
			for i := range all {
				got[i], want[i] = all[i].Shape[axis], spec.boxes[i].Shape()[axis]
			}
			fault.Raise(fault.Value,
				"%s has lengths %v along axis %d, rank by rank, but a tensor of shape %v placed as %v has %v; cut the pieces to those lengths",
				p.Name, got, axis, shape, placements, want)
		}
	}
	return spec
}

// leads reports whether a position is at coordinate 0 of every mesh dim that does not cut an axis.
func (p Pieces) leads(placements Placements, position, axis int) bool {
	for dim, placement := range placements {
		if placement != Shard(axis) && p.Mesh.coordinate(position, dim) > 0 {
			return false
		}
	}
	return true
}

func (p Pieces) compareReplicas(spec *Spec, all []pieceFacts) {
	for position, box := range spec.Boxes() {
		if all[position].Checksum != all[box.original].Checksum {
			fault.Raise(fault.Value,
				"%s is placed as %v, but differs between ranks %d and %d, which are replicas; use Partial() for addends",
				p.Name, spec.Placements, p.Mesh.ranks[box.original], p.Mesh.ranks[position])
		}
	}
}

// FromPieces returns a value with a piece for each local position, and copies those that are borrowed.
// The caller holds it.
func (c *Context) FromPieces(spec *Spec, local []tensor.Dense) *Value {
	positions := spec.Mesh.LocalPositions()
	assemble := func(spec *Spec) *Value {
		return build(&c.Stream, spec, func(position int, box Box) tensor.Dense {
			i, _ := slices.BinarySearch(positions, position)
			if tensors.IsCounted(&local[i]) {
				tensors.Charge(&local[i], spec.ownersOf(position), true)
			}
			if local[i].IsBorrowed() {
				return c.Stream.Reshape(c.Stream.Clone(local[i]), box.Shape())
			}
			return c.Stream.Reshape(local[i], box.Shape())
		})
	}
	if spec.NDim() == 0 && ProcessCount() > 1 {
		// The value must reach the processes that have no rank of the mesh too.
		vector := assemble(DenseSpec(spec.DType, tensor.Shape{1}).On(spec.Mesh, spec.Placements))
		defer vector.Release()
		return c.Exchange(spec, []Piece{FlatPiece(vector, 0, 0, 1)}, tensor.Scalar{})
	}
	v := assemble(spec)
	c.settle(v)
	return v
}

// IsAtHand reports whether this process has all of v, and no sum is left to take.
func (v *Value) IsAtHand() bool {
	if v.absent != nil || v.confined {
		return false
	}
	at := v.reducedSoFar()
	defer at.Release()
	return !at.Spec.IsDist() || at.Spec.NDim() == 0 ||
		!at.Spec.IsPartial() && len(at.Spec.Distinct()) == at.Spec.distinctCount()
}

// ReadAtHand is Gather for a value that IsAtHand. It involves no other process, and is not traced.
func (c *Context) ReadAtHand(v *Value) tensor.Dense {
	if !v.IsAtHand() {
		fault.Raise(fault.Value, "reading the tensor would communicate")
	}
	if !v.Spec.IsDist() || v.Spec.NDim() == 0 {
		return c.Gather(v)
	}
	reduced := v.reducedSoFar()
	defer reduced.Release()
	at := c.transfer(reduced, tensor.CPU)
	defer at.Release()
	if held := at.Spec.Distinct(); len(held) == 1 {
		return c.Stream.Hold(at.shards[held[0]])
	}
	global := c.Stream.New(v.Spec.DType, v.Spec.Shape)
	for _, position := range at.Spec.Distinct() {
		box := at.Spec.boxes[position]
		c.Stream.Copy(global.Region(box.Corner, box.Shape()), at.shards[position])
	}
	return global
}
