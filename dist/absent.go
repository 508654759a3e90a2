package dist

import (
	"runtime"
	"sync/atomic"

	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/ledger"
	"github.com/meshcast/meshcast/internal/pool"
	"github.com/meshcast/meshcast/internal/recipe"
	"github.com/meshcast/meshcast/tensor"
)

// absence stands in for the shards of a value on the meta device. Work on it visits no rank.
type absence struct {
	// room is nil if the value would take no memory.
	room *room
	// recipe says how to compute the global value, if anything does.
	recipe *recipe.Recipe
	// failure says how the elements were lost, if the value once had some.
	failure string
	// transit is set in a ticket, which is on the device that its result will be on.
	transit *Transit
}

// room is the memory that a meta value and its views would take.
type room struct {
	holders atomic.Int32
	// It counts in the ledger, or else in a dry run's log.
	entry  *ledger.Entry
	buffer *dry.Buffer
}

func (a *absence) release() {
	a.recipe.Release()
	if a.transit != nil {
		a.transit.Discard()
	}
	switch {
	case a.room == nil || a.room.holders.Add(-1) != 0:
	case a.room.buffer != nil:
		a.room.buffer.Free()
	default:
		a.room.entry.Close()
	}
}

func absentValue(spec *Spec, r *room) *Value {
	if r != nil {
		r.holders.Add(1)
	}
	return &Value{Spec: spec, device: tensor.Meta, absent: &absence{room: r}}
}

// roomFor charges the ledger with buffers for the spec's shards.
func roomFor(spec *Spec) *room {
	if spec.Bytes() < pool.MinBytes {
		return nil
	}
	if log := dry.Current(); log != nil {
		return dryRoom(log, spec)
	}
	if dry.IsUnlogged() {
		return nil
	}
	r := &room{entry: &ledger.Entry{}}
	if spec.IsDist() {
		r.entry.ChargeEach(spec.Mesh.accounts(), spec.accounted().sizes)
	} else {
		r.entry.Charge(nil, spec.Bytes())
	}
	runtime.AddCleanup(r, (*ledger.Entry).Close, r.entry)
	return r
}

// absentView returns the same global value, in the same memory, under another spec.
func (v *Value) absentView(spec *Spec) *Value { return absentValue(spec, v.absent.room).inherit(v) }

// runAbsent makes results without running anything. A Writable operand stands for one whose memory the result shares.
func (r *Runner) runAbsent(plan *Plan) {
	if plan.Out == nil {
		fault.Raise(fault.Device, "the shape of the result depends on values, which a meta tensor does not have%s",
			r.line())
	}
	for _, spec := range plan.Out {
		if r.Writable {
			r.Out = append(r.Out, absentValue(spec, r.In[0].absent.room))
		} else {
			r.Out = append(r.Out, absentValue(spec, roomFor(spec)))
		}
	}
}

func (v *Value) raiseAbsent(line string) {
	if v.absent.failure != "" {
		fault.Raise(fault.Device, "the tensor was lost when %s; load it again from a checkpoint", v.absent.failure)
	}
	fault.Raise(fault.Device, "a meta tensor has no values to read%s; materialize its module, or load weights into it",
		line)
}

func (c *Context) requirePresent(v *Value) {
	if v.absent != nil {
		v.raiseAbsent(c.line())
	}
}
