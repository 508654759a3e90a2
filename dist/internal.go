package dist

import (
	"slices"

	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/internal/ledger"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/internal/recipe"
	"github.com/meshcast/meshcast/tensor"
)

// Internal serves meshcast's own packages.
func Internal(friend.Key) machinery { return machinery{} }

type machinery struct{}

// Build is NewValue on the stream's device.
func (machinery) Build(s *tensor.Stream, spec *Spec, shard func(position int, box Box) tensor.Dense) *Value {
	return build(s, spec, shard)
}

// Uniform is Uniform on a device.
func (machinery) Uniform(spec *Spec, element tensor.Scalar, device tensor.Device) *Value {
	if device == tensor.Meta {
		v := absentValue(spec, nil)
		v.absent.recipe = recipe.New(spec.DType, spec.Shape, element, 0)
		return v
	}
	device.Require()
	v := Uniform(spec, element)
	v.device = device
	return v
}

// Zeros returns zeros that have memory of their own on a device other than meta.
func (machinery) Zeros(spec *Spec, device tensor.Device) *Value {
	s := tensor.Stream{Device: device}
	defer s.Close()
	return build(&s, spec, func(_ int, box Box) tensor.Dense { return s.Zeros(spec.DType, box.Shape()) })
}

// Transfer returns v on another device. The caller holds the result.
func (machinery) Transfer(c *Context, v *Value, to tensor.Device) *Value { return c.transfer(v, to) }

// UploadShard is Transfer for one shard of a value that is being built on the stream's device.
func (machinery) UploadShard(c *Context, s *tensor.Stream, spec *Spec, position int, d tensor.Dense) tensor.Dense {
	if o, ok := c.Observer.(deviceObserver); ok {
		o.Transfer(tensor.CPU, s.Device, d.Bytes())
	}
	return tensors.Upload(s, d, spec.Mesh.unit(position, unitCount(s.Device)))
}

// Check is how a form raises an error that depends on values.
func (machinery) Check(l *Local, values, wrong *prim.Node, fail func(culprit int64) *fault.Error) {
	l.check(values, wrong, fail)
}

// Spare has the faults that a form has checked for so far leave its results good.
func (machinery) Spare(l *Local) { l.checks = nil }

// ReadCount is how a form learns an int64 on which the shape of a result depends.
func (machinery) ReadCount(l *Local, count *prim.Node) int { return l.readCount(count) }

// Recipe returns how a meta value is computed, or nil.
func (machinery) Recipe(v *Value) *recipe.Recipe { return v.absent.recipe }

// SetRecipe gives a new meta value that has no recipe one, whose hold it takes over.
func (machinery) SetRecipe(v *Value, r *recipe.Recipe) {
	if v.absent != nil && v.absent.recipe == nil {
		v.absent.recipe, r = r, nil
	}
	r.Release()
}

// Remember makes a real value the recipe of its copy, if that is a meta value.
func (machinery) Remember(copied, real *Value) {
	if copied.absent != nil {
		var s tensor.Stream
		defer s.Close()
		copied.absent.recipe = recipe.New(real.Spec.DType, real.Spec.Shape, real.Owned(&s), 0)
	}
}

// HeldBytes returns the size of this process's shards, with replicas counted once.
func (machinery) HeldBytes(spec *Spec) int { return spec.heldBytes() }

// Lost returns a value that raises an error when it is used. The failure completes "the tensor was lost when".
func (machinery) Lost(spec *Spec, failure string) *Value {
	v := absentValue(spec, nil)
	v.absent.failure = failure
	return v
}

// RaiseIfLost raises the error of a value from Lost.
func (machinery) RaiseIfLost(v *Value) {
	if v.absent != nil && v.absent.failure != "" {
		v.raiseAbsent("")
	}
}

// Fingerprint is equal for a value and for one that is computed again in the same way. It waits for no device.
func (machinery) Fingerprint(c *Context, v *Value) (all []uint64) {
	if v.device == tensor.Meta {
		return nil
	}
	defer c.leave(c.enter(v.device))
	for _, position := range v.Spec.Distinct() {
		if v.device == tensor.CPU {
			all = append(all, c.Checksum(v.shards[position]))
		} else if v.absent == nil {
			all = append(all, tensors.Node(&c.Stream, v.shards[position]).Digest)
		}
	}
	return all
}

// Ticket returns a value that only stands for a transit, until Redeem. Releasing it first discards the transit.
func (machinery) Ticket(t *Transit, to *Spec, device tensor.Device) *Value {
	v := absentValue(to, nil)
	v.device, v.absent.transit = device, t
	return v
}

// IsTicket reports whether v came from Ticket, and has not been redeemed.
func (machinery) IsTicket(v *Value) bool { return v.absent != nil && v.absent.transit != nil }

// Redeem waits for a ticket's transit, and returns its result, which the caller holds.
func (machinery) Redeem(c *Context, ticket *Value) *Value {
	t := ticket.absent.transit
	ticket.absent.transit = nil
	if log := dry.Current(); log != nil {
		log.Add(dry.Event{Awaits: t.number})
	}
	return c.Wait(t)
}

// Unanimous runs work, and then reports whether it returned true in every process that holds ranks of the meshes.
// If it fails in one of them, all raise. Nothing moves between ranks, so this is not a collective of the trace.
func (machinery) Unanimous(c *Context, meshes []*Mesh, what string, work func() bool) bool {
	var processes []int
	for _, mesh := range meshes {
		if mesh != nil && mesh.reach != nil {
			processes = append(processes, mesh.reach.members.Processes...)
		}
	}
	if processes == nil || dry.Current() != nil || !job.GroupOf(processes).Involves() {
		return work()
	}
	var vote uint64
	c.sharingErrors(func() {
		if work() {
			vote = 1
		}
	})
	call := c.call(what)
	call.AnyLine, call.Digest = true, vote
	step := job.Begin(job.GroupOf(processes), call, c.waiter())
	defer step.End()
	return !slices.Contains(step.Digests, 0)
}

// Piece returns the shard at a position as a dense value, which the caller holds. It is in the same memory,
// unless it is an addend that must be rounded to 16 bits.
func (machinery) Piece(v *Value, position int) *Value {
	spec := DenseSpec(v.Spec.DType, v.Spec.Boxes()[position].Shape())
	if v.absent != nil {
		return absentValue(spec, v.absent.room)
	}
	s := tensor.Stream{Device: v.device}
	defer s.Close()
	piece := whole(spec, s.Cast(v.shards[position], spec.DType))
	piece.device = v.device
	return piece
}

// FirstBox is Boxes()[0], which no other box is larger than. It visits no other rank.
func (machinery) FirstBox(spec *Spec) Box { return spec.boxAt(0) }

// HashOf is the same for equal specs.
func (machinery) HashOf(spec *Spec) uint64 { return spec.hash }

// ForgetOrigin stops processes from comparing what a new value was made from.
func (machinery) ForgetOrigin(v *Value) { v.origin.Store(nil) }

// RankMemory returns the bytes that a rank would hold on a device of its own, now and at most.
func (machinery) RankMemory(rank int) (live, peak int) {
	defer fault.Name("memory_stats")
	if rank < 0 {
		fault.Raise(fault.Value, "rank must not be negative, got %d", rank)
	}
	if ProcessOf(rank) != ProcessIndex() {
		fault.Raise(fault.Value, "rank must be one of process %d, but rank %d is in process %d",
			ProcessIndex(), rank, ProcessOf(rank))
	}
	return ledger.Read(rank)
}

// RaiseIfSpoiled raises the fault, found earlier on a device, that left v without values.
func (m machinery) RaiseIfSpoiled(v *Value) {
	m.RaiseIfLost(v)
	if v.device != tensor.CPU && v.absent == nil {
		for _, position := range v.Spec.Distinct() {
			tensors.RaiseIfSpoiled(v.shards[position])
		}
	}
}
