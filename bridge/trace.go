package bridge

import (
	"slices"
	"sync"
	"time"

	"github.com/meshcast/meshcast/dist"
)

// Conversion records that a dense argument was treated as replicated.
type Conversion struct {
	Op, Argument string
	Mesh         *dist.Mesh
	Site         Site
}

// Collective records that ranks exchanged data.
type Collective struct {
	dist.Collective
	Op   string
	Site Site
	// NoRule says that the op had to gather because it has no sharding rule.
	NoRule bool
}

// Fallback records that an op's tensors were gathered, for another library to run it.
type Fallback struct {
	Op   string
	Site Site
}

// Trace records what calls converted, moved and ran. The zero Trace is empty.
type Trace struct {
	lock        sync.Mutex
	conversions []Conversion
	collectives []Collective
	transfers   []Transfer
	fallbacks   []Fallback
	actions     []Action
	launches    int
	fusion      fusionLog
	timeline    timeline
}

// Conversions returns the implicit conversions so far, in order.
func (t *Trace) Conversions() []Conversion {
	t.lock.Lock()
	defer t.lock.Unlock()
	return slices.Clone(t.conversions)
}

// Collectives returns the collectives so far, in order.
func (t *Trace) Collectives() []Collective {
	t.lock.Lock()
	defer t.lock.Unlock()
	return slices.Clone(t.collectives)
}

// Fallbacks returns the fallbacks so far, in order.
func (t *Trace) Fallbacks() []Fallback {
	t.lock.Lock()
	defer t.lock.Unlock()
	return slices.Clone(t.fallbacks)
}

// Launches returns the number of compute kernels so far. One op counts once, however many ranks run it.
func (t *Trace) Launches() int {
	t.lock.Lock()
	defer t.lock.Unlock()
	return t.launches
}

func (s *Settings) record(add func(*Trace)) {
	for _, t := range s.Traces {
		t.lock.Lock()
		add(t)
		t.lock.Unlock()
	}
}

func (s *Settings) recordConversion(c Conversion) {
	if s.Traces != nil {
		c.Site = s.host().Site()
		now := time.Since(clockStart)
		s.record(func(t *Trace) {
			t.conversions = append(t.conversions, c)
			t.timeline.converted = append(t.timeline.converted, now)
		})
	}
}

// RecordCollective adds a collective, with the user's current line, to the open traces.
func (s *Settings) RecordCollective(c Collective) {
	if s.Traces != nil {
		c.Site = s.host().Site()
		now := time.Since(clockStart)
		s.record(func(t *Trace) {
			t.collectives = append(t.collectives, c)
			t.timeline.exchanged = append(t.timeline.exchanged, now)
		})
	}
}

// RecordLaunch counts one compute kernel in the open traces.
func (s *Settings) RecordLaunch() {
	s.record(func(t *Trace) { t.launches++ })
}
