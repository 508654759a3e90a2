package dist

import (
	"fmt"
	"hash/maphash"
	"slices"
	"sync"
	"sync/atomic"
	"weak"

	"github.com/meshcast/meshcast/tensor"
)

// Spec is the global metadata of a value. It never changes after it is made.
type Spec struct {
	DType tensor.DType
	Shape tensor.Shape
	// Mesh and Placements are nil for a dense value.
	Mesh       *Mesh
	Placements Placements

	hash     uint64
	cut      sync.Once
	boxes    []Box
	distinct []int
	holders  []int
	// replicated is weak, since a cache that holds a small spec does not count it.
	replicated atomic.Pointer[weak.Pointer[Spec]]
	accounts   atomic.Pointer[accounts]
}

// Box is the block of a value that one rank holds. For a pending sum of 16-bit floats, its dtype is float32.
type Box struct {
	*tensor.Geometry
	// Corner is the global index of the block's first element.
	Corner []int
	// original is the first position that holds the same data.
	original int
}

var hashSeed = maphash.MakeSeed()

func mix(hash, word uint64) uint64 {
	hash = (hash ^ word) * 0x9e3779b97f4a7c15
	return hash ^ hash>>29
}

// DenseSpec describes a value that is on no mesh.
func DenseSpec(dtype tensor.DType, shape tensor.Shape) *Spec {
	return (&Spec{DType: dtype, Shape: shape}).On(nil, nil)
}

// On returns the spec of the same value with another layout. A nil mesh means dense.
func (s *Spec) On(mesh *Mesh, placements Placements) *Spec {
	moved := &Spec{DType: s.DType, Shape: s.Shape, Mesh: mesh, Placements: placements, hash: uint64(s.DType)}
	for _, n := range s.Shape {
		moved.hash = mix(moved.hash, uint64(n)+1)
	}
	if mesh != nil {
		moved.hash = mix(moved.hash, mesh.hash)
		for _, p := range placements {
			moved.hash = mix(moved.hash, maphash.Comparable(hashSeed, p))
		}
	}
	return moved
}

// ReplicatedOn returns the spec of the same value, whole on every rank of mesh.
func (s *Spec) ReplicatedOn(mesh *Mesh) *Spec {
	if known := s.replicated.Load(); known != nil {
		if last := known.Value(); last != nil && last.Mesh == mesh {
			return last
		}
	}
	replicated := s.On(mesh, make(Placements, mesh.NDim()))
	s.replicated.Store(new(weak.Make(replicated)))
	return replicated
}

// NDim returns the number of axes.
func (s *Spec) NDim() int { return len(s.Shape) }

// Bytes returns the size of the global value.
func (s *Spec) Bytes() int { return s.Shape.Size() * s.DType.Size() }

// IsDist reports whether the value is on a mesh.
func (s *Spec) IsDist() bool { return s.Mesh != nil }

// IsPartial reports whether the value is a pending sum on any mesh dim.
func (s *Spec) IsPartial() bool { return slices.ContainsFunc(s.Placements, Placement.IsPartial) }

// IsSharded reports whether any mesh dim cuts the axis.
func (s *Spec) IsSharded(axis int) bool { return slices.Contains(s.Placements, Shard(axis)) }

// SameLayout reports whether the meshes and placements are equal.
func (s *Spec) SameLayout(other *Spec) bool {
	return s == other || s.Mesh.Equal(other.Mesh) && slices.Equal(s.Placements, other.Placements)
}

// Equal reports whether the specs agree in everything, down to the names of mesh dims.
func (s *Spec) Equal(other *Spec) bool {
	return s == other || s != nil && other != nil && s.hash == other.hash && s.DType == other.DType &&
		s.Shape.Equal(other.Shape) && s.Mesh.Key() == other.Mesh.Key() && slices.Equal(s.Placements, other.Placements)
}

func (s *Spec) String() string {
	if s.Mesh == nil {
		return fmt.Sprintf("%v %v", s.DType, s.Shape)
	}
	return fmt.Sprintf("%v %v as %v on mesh %v", s.DType, s.Shape, s.Placements, s.Mesh)
}

// Boxes returns the block at each position of the mesh. A dense value has one.
func (s *Spec) Boxes() []Box {
	s.cut.Do(s.cutBoxes)
	return s.boxes
}

// Distinct returns one position for each group of replicas that this process
// holds. Every process holds a dense value, and a 0-d one that is not a pending sum.
func (s *Spec) Distinct() []int {
	s.cut.Do(s.cutBoxes)
	return s.distinct
}

// ranks returns the number of boxes.
func (s *Spec) ranks() int {
	if s.Mesh == nil {
		return 1
	}
	return s.Mesh.Size()
}

func (s *Spec) cutBoxes() {
	s.boxes = make([]Box, s.ranks())
	corners, shape := make([]int, s.distinctCount()*s.NDim()), make(tensor.Shape, s.NDim())
	// Boxes have only a few shapes, and share their geometries.
	var geometries []*tensor.Geometry
	for position := range s.boxes {
		original := position
		for dim, p := range s.Placements {
			if p.IsReplicate() {
				original = s.Mesh.neighbour(original, dim, 0)
			}
		}
		if original != position {
			s.boxes[position] = s.boxes[original]
			continue
		}
		block := extent{corners[:s.NDim():s.NDim()], append(shape[:0], s.Shape...)}
		corners = corners[s.NDim():]
		s.narrow(block, position)
		i := slices.IndexFunc(geometries, func(g *tensor.Geometry) bool { return g.Shape().Equal(shape) })
		if i < 0 {
			i, geometries = len(geometries), append(geometries, tensor.NewGeometry(s.stored(), slices.Clone(shape)))
		}
		s.boxes[position] = Box{Geometry: geometries[i], Corner: block.corner, original: position}
	}
	s.findHolders()
}

// elsewhere is the holder of a box that only other processes have.
const elsewhere = -1

// findHolders gives each box the first local position with the same data.
func (s *Spec) findHolders() {
	s.holders = slices.Repeat([]int{elsewhere}, len(s.boxes))
	local := []int{0}
	if s.Mesh != nil && (len(s.Mesh.local) > 0 || s.NDim() > 0 || s.IsPartial()) {
		local = s.Mesh.local
	}
	for _, position := range local {
		if original := s.boxes[position].original; s.holders[original] == elsewhere {
			s.holders[original] = position
			s.distinct = append(s.distinct, position)
		}
	}
	for position, box := range s.boxes {
		s.holders[position] = s.holders[box.original]
	}
}

func (s *Spec) boxAt(position int) Box {
	block := wholeExtent(s)
	s.narrow(block, position)
	return Box{Geometry: tensor.NewGeometry(s.stored(), block.shape), Corner: block.corner, original: position}
}

// AllBoxes reports whether two specs' boxes agree at each position whose coordinates are 0 except
// on some dims of their mesh.
func (machinery) AllBoxes(a, b *Spec, along []int, agree func(a, b Box) bool) bool {
	var from func(position int, along []int) bool
	from = func(position int, along []int) bool {
		if len(along) == 0 {
			return agree(a.boxAt(position), b.boxAt(position))
		}
		for coordinate := range a.Mesh.shape[along[0]] {
			if !from(position+coordinate*a.Mesh.stride(along[0]), along[1:]) {
				return false
			}
		}
		return true
	}
	return from(0, along)
}

// narrow cuts the whole value down to the block at a position.
func (s *Spec) narrow(block extent, position int) {
	for dim := range s.Placements {
		chunks, coordinate := block.chunking(s, dim), s.Mesh.coordinate(position, dim)
		chunks.keep(coordinate, coordinate+1)
	}
}

// largestShardBytes needs only position 0, since no later chunk is longer than the first.
func (s *Spec) largestShardBytes() int { return s.boxAt(0).Bytes() }

// overlap returns the block that both boxes hold, as a corner inside each.
func (b Box) overlap(other Box) (inside, insideOther []int, shape tensor.Shape) {
	n := len(b.Corner)
	inside, insideOther, shape = make([]int, n), make([]int, n), make(tensor.Shape, n)
	for axis := range n {
		start := max(b.Corner[axis], other.Corner[axis])
		stop := min(b.Corner[axis]+b.Shape()[axis], other.Corner[axis]+other.Shape()[axis])
		inside[axis] = start - b.Corner[axis]
		insideOther[axis] = start - other.Corner[axis]
		shape[axis] = max(stop-start, 0)
	}
	return inside, insideOther, shape
}
