package bridge

import (
	"slices"

	"github.com/meshcast/meshcast/tensor"
)

// FusedGroup records that several ops ran as one pass over memory.
type FusedGroup struct {
	Ops []string
	// Stored counts the results that were written to memory; the other ops' never were.
	Stored int
	// Forwarded counts the reads that took a value directly from the op that made it.
	Forwarded int
	// Site is the line of the last op.
	Site Site
}

// DroppedStore records that an op never ran, because its result was overwritten or freed unread.
type DroppedStore struct {
	Op   string
	Site Site
}

// fusionLog is the part of a Trace that deferred work writes.
type fusionLog struct {
	groups  []FusedGroup
	dropped []DroppedStore
	last    *tensor.Group
}

// FusedGroups returns the passes so far that ran more than one op.
func (t *Trace) FusedGroups() []FusedGroup {
	t.lock.Lock()
	defer t.lock.Unlock()
	return slices.Clone(t.fusion.groups)
}

// DroppedStores returns the ops so far that never had to run.
func (t *Trace) DroppedStores() []DroppedStore {
	t.lock.Lock()
	defer t.lock.Unlock()
	return slices.Clone(t.fusion.dropped)
}

// NewLaunch returns what lets one op defer its work. The open traces hear what becomes of it.
func (s *Settings) NewLaunch(op string) *tensor.Launch {
	launch := &tensor.Launch{Op: op}
	if s.Traces != nil {
		launch.Observer = &deferredOp{Settings{Traces: s.Traces}, op, s.host().Site()}
	}
	return launch
}

type deferredOp struct {
	Settings
	op   string
	site Site
}

func (d *deferredOp) Ran(g *tensor.Group) {
	d.record(func(t *Trace) {
		log := &t.fusion
		if log.last != g {
			log.last = g
			t.launches++
			t.timeline.addPass(g, d.site)
			if len(g.Ops) > 1 {
				log.groups = append(log.groups, FusedGroup{Ops: g.Ops, Stored: g.Stored, Forwarded: g.Forwarded})
			}
		}
		if len(g.Ops) > 1 {
			log.groups[len(log.groups)-1].Site = d.site
		}
	})
}

func (d *deferredOp) Dropped() {
	d.record(func(t *Trace) { t.fusion.dropped = append(t.fusion.dropped, DroppedStore{d.op, d.site}) })
}
