package dist

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/tensor"
)

// Value is a Spec with its shards. It counts its holders: whoever makes one
// holds it, and its buffers return to the pool at the last Release. A Value
// that is never released is collected.
type Value struct {
	Spec *Spec
	// shards is indexed by position, and replicas are the same Dense.
	shards []tensor.Dense
	// sharers counts the holders beyond the first.
	sharers atomic.Int32
	device  tensor.Device
	// confined marks a 0-d value that the processes outside its mesh lack.
	confined bool
	// sum is what a pending sum has been reduced to. sumLock guards it.
	sum *Value
	// unrounded is the float32 value that a 16-bit one was made from, if that is kept.
	unrounded *Value
	// absent is set if the value has no shards.
	absent *absence

	origin atomic.Pointer[origin]
	note   atomic.Pointer[any]
}

// One lock serves all values, since a field of its own would make every small op allocate more.
var sumLock sync.Mutex

// Device returns where the value's elements are.
func (v *Value) Device() tensor.Device { return v.device }

// valueWith has a value and its few shards in one allocation.
type valueWith[Shards any] struct {
	Value
	room Shards
}

func newValue(spec *Spec) (v *Value) {
	switch n := len(spec.Boxes()); n {
	case 1:
		both := new(valueWith[[1]tensor.Dense])
		v, both.shards = &both.Value, both.room[:]
	case 2:
		both := new(valueWith[[2]tensor.Dense])
		v, both.shards = &both.Value, both.room[:]
	default:
		v = &Value{shards: make([]tensor.Dense, n)}
	}
	v.Spec, v.confined = spec, confines(spec)
	return v
}

// seal retains the distinct shards, which must be set, and shares them with their replicas.
func (v *Value) seal() *Value {
	for position, holder := range v.Spec.holders {
		if holder == position {
			v.shards[position].Retain()
			if tensors.IsCounted(&v.shards[position]) {
				tensors.Charge(&v.shards[position], v.Spec.ownersOf(position), false)
			}
		} else if holder != elsewhere {
			v.shards[position] = v.shards[holder]
		}
	}
	if v.Spec.Mesh != nil && tensors.AnyDeviceIsOpen() {
		v.pin()
	}
	return v
}

// NewValue makes a value by calling shard once for each of [Spec.Distinct], so only for boxes that this process holds.
func NewValue(spec *Spec, shard func(position int, box Box) tensor.Dense) *Value {
	var host tensor.Stream
	defer host.Close()
	return build(&host, spec, shard)
}

// FromDense wraps d without a copy.
func FromDense(d tensor.Dense) *Value { return whole(DenseSpec(d.DType(), d.Shape()), d) }

// whole wraps d for a spec that is dense or replicated.
func whole(spec *Spec, d tensor.Dense) *Value {
	v := newValue(spec)
	if len(spec.distinct) > 0 {
		v.shards[spec.distinct[0]] = d
	}
	return v.seal()
}

// Uniform returns a value whose every shard repeats one element, and takes no memory.
func Uniform(spec *Spec, element tensor.Scalar) *Value {
	d := element.Dense(spec.stored())
	return NewValue(spec, func(_ int, box Box) tensor.Dense { return d.Broadcast(box.Shape()) })
}

// Retain adds a holder, and returns v.
func (v *Value) Retain() *Value {
	v.sharers.Add(1)
	return v
}

// Release removes a holder. A nil value has none.
func (v *Value) Release() {
	if v == nil || v.sharers.Add(-1) != -1 {
		return
	}
	if v.absent != nil {
		v.absent.release()
	} else {
		for _, position := range v.Spec.distinct {
			v.shards[position].Release()
		}
	}
	v.sum.Release()
	v.unrounded.Release()
}

// Shard returns the data at a position of the mesh; a dense value's is at 0. It is good while the
// caller holds v, and is not Valid if only other processes have it. Only on the CPU can its memory be read.
func (v *Value) Shard(position int) tensor.Dense {
	if v.absent != nil {
		v.raiseAbsent("")
	}
	if v.confined && len(v.Spec.Mesh.local) == 0 {
		fault.Raise(fault.Distributed,
			"a pipeline's step left this 0-d tensor on its stage; have every process clone it first")
	}
	return v.shards[position]
}

// Replicate returns a dense or 0-d value as replicated on mesh. It shares storage and communicates nothing.
func (v *Value) Replicate(mesh *Mesh) *Value {
	replicas := v.wholeAs(v.Spec.ReplicatedOn(mesh))
	if job.Checked && !v.Spec.IsDist() && v.absent == nil {
		replicas.origin.Store(v.converted())
	}
	return replicas.inherit(v)
}

// wholeAs returns a dense or 0-d value under a spec that is dense or replicated.
func (v *Value) wholeAs(spec *Spec) *Value {
	if v.absent != nil {
		return v.absentView(spec)
	}
	same := whole(spec, v.everywhere())
	same.device = v.device
	return same
}

// everywhere returns the data of a dense or 0-d value, which every process has.
func (v *Value) everywhere() tensor.Dense {
	if v.Spec.IsPartial() {
		return v.sum.shards[0]
	}
	return v.shards[0]
}

// IsBorrowed reports whether someone else can write to v's memory.
func (v *Value) IsBorrowed() bool { return slices.ContainsFunc(v.shards, tensor.Dense.IsBorrowed) }

// Owned returns v, or a copy of it if it is borrowed.
func (v *Value) Owned(s *tensor.Stream) *Value {
	if !v.IsBorrowed() {
		return v.Retain()
	}
	return v.Clone(s)
}

// Clone returns a copy of v in which each distinct shard has a contiguous buffer of its own.
func (v *Value) Clone(s *tensor.Stream) *Value {
	defer func(before tensor.Device) { s.Device = before }(s.Device)
	s.Device = v.device
	homes := v.Spec.severalHomes(v.device)
	clone := build(s, v.Spec, func(position int, _ Box) tensor.Dense { return v.ownCopy(s, position, homes) })
	if v.Spec.NDim() == 0 && v.Spec.IsPartial() {
		clone.sum = v.sum.Clone(s)
	}
	return clone.inherit(v)
}

// HeldOnlyBy reports whether v has just that many holders and shares no buffer
// with anything else. If they all agree, it may be written in place.
func (v *Value) HeldOnlyBy(holders int) bool {
	if int(v.sharers.Load())+1 != holders || v.Spec.IsPartial() || v.unrounded != nil {
		return false
	}
	if v.device != tensor.CPU {
		return v.absent != nil && v.absent.room != nil && v.absent.room.holders.Load() == 1
	}
	for _, position := range v.Spec.distinct {
		if d := v.shards[position]; d.Size() > 0 && !d.HeldOnlyBy(1) {
			return false
		}
	}
	if job.Checked && !v.Spec.IsDist() {
		v.origin.Store(nil)
	}
	return true
}

// reducedSoFar returns the kept sum of v, or else v. The caller holds the result.
func (v *Value) reducedSoFar() *Value {
	sumLock.Lock()
	defer sumLock.Unlock()
	if v.sum != nil {
		return v.sum.Retain()
	}
	return v.Retain()
}

func (v *Value) keepSum(sum *Value) {
	sumLock.Lock()
	sum, v.sum = v.sum, sum.Retain()
	sumLock.Unlock()
	sum.Release()
}
