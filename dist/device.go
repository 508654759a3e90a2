package dist

import (
	"fmt"

	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

var tensors = tensor.Internal(friend.Key{})

// deviceObserver is an Observer that also hears of copies between devices, and knows the user's line.
type deviceObserver interface {
	Transfer(from, to tensor.Device, bytes int)
	Line() (op, site string)
}

// line returns " (at file:line)", or nothing if that is not known.
func (c *Context) line() string {
	if o, ok := c.Observer.(deviceObserver); ok {
		_, site := o.Line()
		return fmt.Sprintf(" (at %s)", site)
	}
	return ""
}

// enter has the context work on a device, and returns what leave takes.
func (c *Context) enter(device tensor.Device) (before tensor.Device) {
	before, c.Stream.Device = c.Stream.Device, device
	return before
}

func (c *Context) leave(before tensor.Device) { c.Stream.Device = before }

// build is NewValue on the stream's device. On the meta device, it calls nothing.
func build(s *tensor.Stream, spec *Spec, shard func(position int, box Box) tensor.Dense) *Value {
	if s.Device == tensor.Meta {
		return absentValue(spec, roomFor(spec))
	}
	v := newValue(spec)
	v.device = s.Device
	for _, position := range spec.distinct {
		v.shards[position] = spec.asStored(s, shard(position, spec.boxes[position]))
	}
	return v.seal()
}

// transfer returns v, with its layout, on another device. The caller holds the result.
func (c *Context) transfer(v *Value, to tensor.Device) *Value {
	if v.device == to {
		return v.Retain()
	}
	c.requirePresent(v)
	c.beforeTransfer(v, to)
	defer c.leave(c.enter(to))
	moved := build(&c.Stream, v.Spec, func(position int, _ Box) tensor.Dense {
		d := tensors.Download(&c.Stream, v.shards[position])
		if to == tensor.CPU {
			return d
		}
		return tensors.Upload(&c.Stream, d, v.Spec.Mesh.unit(position, unitCount(to)))
	})
	if v.Spec.NDim() == 0 && v.sum != nil {
		moved.sum = c.transfer(v.sum, to)
	}
	moved.origin.Store(v.origin.Load())
	return moved
}

func (c *Context) reportTransfer(v *Value, to tensor.Device) {
	if o, ok := c.Observer.(deviceObserver); ok && to != tensor.Meta {
		o.Transfer(v.device, to, v.Spec.heldBytes())
	}
}

// beforeTransfer reports the copy, and waits for the device that it comes from.
func (c *Context) beforeTransfer(v *Value, to tensor.Device) {
	c.reportTransfer(v, to)
	if v.device == tensor.CPU || to == tensor.Meta {
		return
	}
	if caller, ok := c.Observer.(Caller); ok {
		caller.Block()
	}
	sync := tensors.Queue(v.device).Sync
	if v.Spec.IsDist() && v.Spec.Mesh.reach != nil {
		c.sharingErrors(sync)
	} else {
		sync()
	}
}

// dispatch starts a device's work, whose results other processes will get. They all raise any fault that it has.
func (c *Context) dispatch(device tensor.Device) {
	c.waiter()
	c.sharingErrors(tensors.Queue(device).Dispatch)
}

// outgoing launches the work for v, and returns what fetched takes. It does not wait for the device.
func (c *Context) outgoing(v *Value) *Value {
	defer c.leave(c.enter(v.device))
	c.reportTransfer(v, tensor.CPU)
	leaving := build(&c.Stream, v.Spec, func(position int, _ Box) tensor.Dense {
		return tensors.Outgoing(&c.Stream, v.shards[position])
	})
	c.dispatch(v.device)
	return leaving.inherit(v)
}

// fetched takes over the hold on a value from outgoing, or one on the CPU, and returns it on the CPU.
func (c *Context) fetched(v *Value) (arrived *Value) {
	if v.device == tensor.CPU {
		return v
	}
	defer v.Release()
	c.sharingErrors(func() {
		arrived = NewValue(v.Spec, func(position int, _ Box) tensor.Dense {
			return tensors.Fetch(&c.Stream, v.shards[position])
		})
	})
	return arrived.inherit(v)
}

// throughHost runs work that needs the host's memory, as MPI does, for values on the context's device.
func (c *Context) throughHost(values []*Value, work func(staged []*Value) *Value) *Value {
	device := c.Stream.Device
	if device == tensor.CPU {
		return work(values)
	}
	staged := make([]*Value, len(values))
	for i, v := range values {
		staged[i] = c.transfer(v, tensor.CPU)
		defer staged[i].Release()
	}
	defer c.leave(c.enter(tensor.CPU))
	result := work(staged)
	defer result.Release()
	back := c.transfer(result, device)
	back.digestAsMadeFrom(values)
	return back
}

// digestAsMadeFrom has new shards on a device known by their sources, and not by their bits, since the same work may
// round differently in another program.
func (v *Value) digestAsMadeFrom(sources []*Value) {
	digest := job.Hash(v.Spec.String())
	for _, source := range sources {
		if from := source.origin.Load(); from != nil && !from.unsummed {
			digest = mix(digest, from.recipe)
			continue
		}
		var c Context
		for _, word := range (machinery{}).Fingerprint(&c, source) {
			digest = mix(digest, word)
		}
		c.Stream.Close()
	}
	for _, position := range v.Spec.distinct {
		if array := tensors.Array(v.shards[position]); array != nil {
			array.Node().Digest = mix(digest, uint64(v.Spec.boxes[position].original))
		}
	}
}

// runForm is a kernel's run on a device.
func (r *Runner) runForm(l *Local, form Kernel) {
	l.context = &r.Context
	defer func() { l.context, l.checks = nil, nil }()
	form(l)
	for _, check := range l.checks {
		for i, out := range l.Out {
			l.Out[i] = tensors.FromNode(l.Stream, tensors.Node(l.Stream, out).After(check))
		}
	}
}

// check has the next read or sync raise, with the op and its line, if any of a vector of int64 values is wrong.
func (l *Local) check(values, wrong *prim.Node, fail func(culprit int64) *fault.Error) {
	if values.Size() == 0 {
		return
	}
	var op, site string
	if o, ok := l.context.Observer.(deviceObserver); ok {
		op, site = o.Line()
	}
	queue, isShare := tensors.Queue(l.Device), l.plan.mesh != nil && l.plan.mesh.reach != nil
	l.checks = append(l.checks,
		queue.Check(l.plan.mesh.unit(l.position, queue.Count), values, wrong, func(culprit int64) *fault.Error {
			failure := fail(culprit)
			kind, text := failure.Kind, failedIn(op+" at "+site, failure.Message)
			if isShare {
				failure.Cause = &device.Herald{Tell: func() { tellOthers(kind, text) }}
			}
			failure.Op = op
			if site != "" {
				failure.Message += fmt.Sprintf(" (at %s)", site)
			}
			return failure
		}))
}

// tellOthers keeps its place in program order, but does not wait, since the caller has the device locked.
func tellOthers(kind fault.Kind, text string) {
	turn := job.Reserve()
	job.NoteSetback()
	go func() {
		defer turn.End()
		job.Fail(kind, text, job.Waiter{Turn: turn})
	}()
}
