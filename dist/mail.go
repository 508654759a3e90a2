package dist

import (
	"fmt"

	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/tensor"
)

// mail is a move to another mesh whose parcels have been posted. The receivers collect theirs at Wait.
type mail struct {
	*schedule
	call   job.Call
	to     *Spec
	from   *origin
	device tensor.Device
	// source is as it lay, and host is its copy on the CPU if this process reads it.
	source, host *Value
}

// canMail reports whether a move is one between the meshes of processes, of shards that are there.
func canMail(v *Value, to *Spec) bool {
	return v.Spec.IsDist() && to.IsDist() && to.Mesh.reach != nil && !to.Mesh.Equal(v.Spec.Mesh) &&
		to.NDim() > 0 && !to.IsPartial() && v.absent == nil
}

// post starts a move that canMail. No process waits for another, unless it has a pending sum to reduce first.
func (c *Context) post(v *Value, to *Spec) *Transit {
	source := c.moveOnMesh(v, v.Spec.On(v.Spec.Mesh, v.Spec.Placements.Reduced()))
	defer source.Release()
	pieces := []Piece{allOf(source)}
	traffic, moves := trafficBetween(source.Spec, to)
	m := &mail{schedule: newSchedule(to, pieces, traffic.Bytes), to: to, device: v.device}
	if moves {
		c.announce(traffic)
	}
	var what string
	what, m.from, _ = describeExchange(SendRecv, to, pieces, tensor.Scalar{})
	m.call = job.Call{
		Op: c.call("").Op, What: fmt.Sprintf("%s, move %d of the step", what, job.NextPost()),
		AnyLine: true, Digest: m.from.sum(), Recipe: m.from.recipeSum(),
	}
	if len(m.sends) > 0 || len(m.receives) > 0 && len(m.copies) > 0 {
		c.Force(source)
		m.host = c.transfer(source, tensor.CPU)
	}
	m.source = source.Retain()
	if len(m.sends) > 0 {
		m.send()
	}
	if len(m.copies) == 0 {
		// The sender need not keep the shards while the receivers get round to theirs.
		m.release()
		m.source, m.host = absentValue(source.Spec, nil), nil
		m.source.origin.Store(m.from)
	}
	return &Transit{mail: m}
}

func (m *mail) send() {
	var host tensor.Stream
	defer host.Close()
	var letters []job.Message
	var lent []tensor.Dense
	from := reader{stream: &host, pieces: []Piece{allOf(m.host)}}
	for i, t := range m.sends {
		if i == 0 || t.parcel != m.sends[i-1].parcel {
			lent = append(lent, host.Contiguous(from.read(t)))
			lent[len(lent)-1].Retain()
		}
		letters = append(letters, job.Message{Process: m.to.process(t.to), Data: bytesOf(lent[len(lent)-1])})
	}
	job.Post(m.call, letters, func() {
		for _, d := range lent {
			d.Release()
		}
	})
}

func (m *mail) release() {
	m.source.Release()
	m.host.Release()
}

// collectMail returns the result of a move, which the caller holds.
func (c *Context) collectMail(m *mail) *Value {
	defer m.release()
	if len(m.receives) == 0 {
		defer c.leave(c.enter(m.device))
		v := c.deliver(nil, m.schedule, m.to, []Piece{allOf(m.source)}, tensor.Scalar{})
		v.origin.Store(m.from)
		return v
	}
	defer c.leave(c.enter(tensor.CPU))
	source := m.source
	if m.host != nil {
		source = m.host
	}
	v := c.deliver(nil, m.schedule, m.to, []Piece{allOf(source)}, tensor.Scalar{})
	defer v.Release()
	for _, t := range m.receives {
		room, isInPlace := t.place(v.shards[t.to])
		isInPlace = isInPlace && room.IsContiguous()
		if !isInPlace {
			room = c.Stream.New(m.to.stored(), t.shape)
		}
		job.Collect(m.call, source.Spec.process(t.from), bytesOf(room), c.waiter())
		if !isInPlace {
			t.write(&c.Stream, v.shards[t.to], room)
		}
	}
	v.origin.Store(m.from)
	arrived := c.transfer(v, m.device)
	if m.device != tensor.CPU && m.from != nil {
		arrived.digestAsMadeFrom([]*Value{m.source})
	}
	return arrived
}
