package launch

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/tensor"
)

var settings = bridge.Internal(friend.Key{})

// Reporter passes what moves on behalf of an op to the open traces, and knows the user's line.
type Reporter struct {
	Settings *bridge.Settings
	Op       string
	NoRule   bool
}

// NewContext returns what moving data on behalf of op needs. The caller closes its Stream.
func NewContext(s *bridge.Settings, op string) *dist.Context {
	c := &dist.Context{Observer: &Reporter{Settings: s, Op: op}}
	c.Stream.Interrupt = s.Interrupt
	return c
}

func (r *Reporter) Collective(c dist.Collective) {
	if log := dry.Current(); log != nil {
		noted := log.Next
		noted.Kind, noted.MeshDim, noted.Bytes, noted.NoRule = string(c.Kind), c.MeshDim, c.Bytes, r.NoRule
		noted.Transit = log.Transits
		noted.Place, noted.InBackground, noted.Source = log.Here(r.Op), log.InBackground, log.Source
		if !log.NeedsNoSites {
			_, noted.Site = r.Line()
		}
		log.Add(dry.Event{Collective: &noted})
		return
	}
	r.Settings.RecordCollective(bridge.Collective{Collective: c, Op: r.Op, NoRule: r.NoRule})
}

func (r *Reporter) Transfer(from, to tensor.Device, bytes int) {
	settings.RecordTransfer(r.Settings, bridge.Transfer{Op: r.Op, From: from, To: to, Bytes: bytes})
}

func (r *Reporter) Call() (op, file string, line int) {
	site := r.Settings.SiteForProcesses()
	return r.Op, site.File, site.Line
}

func (r *Reporter) Line() (op, site string) { return r.Op, settings.Site(r.Settings).String() }

func (r *Reporter) Block() { r.Settings.Block() }
