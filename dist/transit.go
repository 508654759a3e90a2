package dist

import (
	"slices"

	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/tensor"
)

// Transit is a reshard that has started. Its owner must call Wait once, or Discard.
type Transit struct {
	// done is nil if the reshard ended at its start.
	done                chan struct{}
	source, sum, result *Value
	failure             *fault.Error
	// mail is set in place of all that, for a move between meshes.
	mail *mail
	// number counts the transits of a dry run.
	number int
}

// StartReshard is Reshard, but between processes it returns at once and the data
// moves while the caller computes. Its collectives are observed now, and keep
// their place in program order. It holds v, and c is free for other work.
func (c *Context) StartReshard(v *Value, to *Spec) *Transit {
	if log := dry.Current(); log != nil {
		return c.startDry(log, v, to)
	}
	if canMail(v, to) {
		return c.post(v, to)
	}
	if !to.IsDist() || to.Mesh.reach == nil || !to.Mesh.Equal(v.Spec.Mesh) ||
		to.NDim() == 0 || v.absent != nil || isJoined(v.device) {
		return &Transit{result: c.Reshard(v, to)}
	}
	c.Force(v)
	background := &Context{Observer: pastCall(c.call(""))}
	at, r := v.setOut(to)
	if v.device != tensor.CPU {
		defer at.Release()
		if !slices.ContainsFunc(r.hops, func(h hop) bool { return h.crossing != nil }) {
			return &Transit{result: c.Reshard(v, to)}
		}
		at = c.outgoing(at)
	}
	for i := range r.hops {
		c.announceHop(&r.hops[i])
	}
	t := &Transit{done: make(chan struct{}), source: v.Retain()}
	background.turn = job.Reserve()
	go func() {
		defer close(t.done)
		defer background.turn.End()
		defer background.Stream.Close()
		defer func() {
			if recovered := recover(); recovered != nil {
				t.failure = fault.From(recovered)
				background.turn.Spoil(t.failure)
			}
		}()
		// The sum is kept at Wait, so that every process sees it appear at the same point of its program.
		t.result = background.follow(r, background.fetched(at), to, func(sum *Value) { t.sum = sum.Retain() })
	}()
	return t
}

func (c *Context) startDry(log *dry.Log, v *Value, to *Spec) *Transit {
	log.Transits++
	log.InBackground, log.Source = true, machinery{}.Access(log, v).Buffer
	defer func() { log.InBackground, log.Source = false, nil }()
	t := &Transit{result: c.Reshard(v, to), number: log.Transits}
	switch {
	case !v.Spec.Mesh.Equal(to.Mesh):
	case v.Spec.IsPartial():
		machinery{}.MarkUse(log, v, dry.Gradient)
	default:
		machinery{}.MarkUse(log, t.result, dry.Parameter)
	}
	return t
}

// pastCall is a Caller for work that outlives the call, and whose collectives have been observed.
type pastCall job.Call

func (pastCall) Collective(Collective)               {}
func (pastCall) Block()                              {}
func (p pastCall) Call() (op, file string, line int) { return p.Op, p.File, p.Line }

// Wait returns the result of a transit, which the caller holds, or raises the error that stopped it.
func (c *Context) Wait(t *Transit) *Value {
	if t.mail != nil {
		return c.collectMail(t.mail)
	}
	if t.done == nil {
		return t.result
	}
	job.Await(t.done, c.waiter().Interrupt)
	defer t.source.Release()
	defer t.sum.Release()
	defer t.result.Release()
	if t.failure != nil {
		job.Raise(t.failure, c.waiter())
	}
	result := c.transfer(t.result, t.source.device)
	if t.sum == t.result {
		t.source.keepSum(result)
	} else if t.sum != nil {
		sum := c.transfer(t.sum, t.source.device)
		t.source.keepSum(sum)
		sum.Release()
	}
	return result
}

// Discard gives up the result, without waiting for it.
func (t *Transit) Discard() {
	if t.mail != nil {
		t.mail.release()
		return
	}
	if t.done == nil {
		t.result.Release()
		return
	}
	go func() {
		<-t.done
		t.source.Release()
		t.sum.Release()
		t.result.Release()
	}()
}
