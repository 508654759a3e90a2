package bridge

import (
	"cmp"
	"encoding/json"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// maxSpans bounds the memory of a trace that is left open. Viewers struggle with more.
const maxSpans = 1 << 19

// clockStart is where every trace's times count from.
var clockStart = time.Now()

// span is one op's run. caller is the op that the user called, of which it may be a step.
type span struct {
	op, caller string
	site       Site
	start, end time.Duration
	// layouts is nil for work that is no op.
	layouts *opLayouts
}

// timeline says when things happened. Its lists follow the trace's conversions, collectives and transfers.
type timeline struct {
	spans                        []span
	dropped                      int
	layouts                      map[string]*opLayouts
	converted, exchanged, copied []time.Duration
}

// TimeOp starts an op's span in the open traces, and returns the function that ends it.
func (s *Settings) TimeOp(op, caller string) (end func()) {
	run := s.beginSpan(op, caller)
	return func() {
		run.end = time.Since(clockStart)
		s.record(func(t *Trace) { t.timeline.add(run) })
	}
}

func (s *Settings) beginSpan(op, caller string) span {
	return span{op: op, caller: caller, site: s.host().Site(), start: time.Since(clockStart)}
}

// addPass adds deferred work that has just run. The spans of its ops cover only their deferral.
func (t *timeline) addPass(g *tensor.Group, site Site) {
	t.add(span{
		"deferred " + strings.Join(g.Ops, ", "), g.Ops[0], site, g.Start.Sub(clockStart), time.Since(clockStart), nil,
	})
}

func (t *timeline) add(run span) {
	if len(t.spans) < maxSpans {
		t.spans = append(t.spans, run)
	} else {
		t.dropped++
	}
}

// event is an entry of the Trace Event Format, in which times are microseconds.
type event struct {
	Name     string         `json:"name"`
	Category string         `json:"cat,omitempty"`
	Phase    string         `json:"ph"`
	Scope    string         `json:"s,omitempty"`
	Time     float64        `json:"ts"`
	Duration *float64       `json:"dur,omitempty"`
	Process  int            `json:"pid"`
	Track    int            `json:"tid"`
	Args     map[string]any `json:"args"`
}

const (
	conversionTrack = iota + 1
	collectiveTrack
	firstOpTrack
)

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

func trackName(track int, name string) event {
	return event{Name: "thread_name", Phase: "M", Track: track, Args: map[string]any{"name": name}}
}

// Save writes a timeline of ops, conversions and collectives, which ui.perfetto.dev opens.
func (t *Trace) Save(path string) error {
	text, err := json.Marshal(t.document())
	if err == nil {
		err = os.WriteFile(path, text, 0o666) //nolint:gosec // The umask decides, as for any file.
	}
	if err != nil {
		return &fault.Error{Kind: fault.OS, Op: "save", Message: err.Error(), Cause: err}
	}
	return nil
}

func (t *Trace) document() map[string]any {
	t.lock.Lock()
	defer t.lock.Unlock()
	events := []event{
		{Name: "process_name", Phase: "M", Args: map[string]any{"name": "meshcast"}},
		trackName(conversionTrack, "conversions"), trackName(collectiveTrack, "collectives"),
	}
	for i, c := range t.conversions {
		events = append(events, event{
			Name: "convert " + c.Argument, Category: "conversion", Phase: "i", Scope: "t",
			Time: microseconds(t.timeline.converted[i]), Track: conversionTrack,
			Args: map[string]any{"op": c.Op, "argument": c.Argument, "mesh": c.Mesh.String(), "site": c.Site.String()},
		})
	}
	for i, c := range t.collectives {
		events = append(events, event{
			Name: string(c.Kind), Category: "collective", Phase: "i", Scope: "t",
			Time: microseconds(t.timeline.exchanged[i]), Track: collectiveTrack,
			Args: map[string]any{
				"op": c.Op, "mesh_dim": c.MeshDim, "nbytes": c.Bytes, "no_rule": c.NoRule, "site": c.Site.String(),
			},
		})
	}
	for i, c := range t.transfers {
		events = append(events, event{
			Name: c.describe(), Category: "transfer", Phase: "i", Scope: "t",
			Time: microseconds(t.timeline.copied[i]), Track: conversionTrack,
			Args: map[string]any{"op": c.Op, "nbytes": c.Bytes, "site": c.Site.String()},
		})
	}
	events = slices.Concat(events, spanEvents(t.timeline.spans), actionEvents(t.actions))
	for i := range events {
		events[i].Process = os.Getpid()
	}
	return map[string]any{
		"traceEvents": events, "displayTimeUnit": "ns", "otherData": map[string]int{"ops_left_out": t.timeline.dropped},
	}
}

func outerFirst(a, b span) int {
	return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(b.end, a.end))
}

// spanEvents spreads spans over tracks. The format wants those on one track to nest, and several threads' may not.
func spanEvents(spans []span) (events []event) {
	var tracks []openSpans
	for _, run := range slices.SortedFunc(slices.Values(spans), outerFirst) {
		track := 0
		for track < len(tracks) && !tracks[track].admit(run) {
			track++
		}
		if track == len(tracks) {
			tracks, events = append(tracks, openSpans{run.end}), append(events, trackName(firstOpTrack+track, "ops"))
		}
		duration, args := microseconds(run.end-run.start), map[string]any{"op": run.caller, "site": run.site.String()}
		if run.layouts != nil {
			run.layouts.describeIn(args)
		}
		events = append(events, event{
			Name: run.op, Category: "op", Phase: "X", Time: microseconds(run.start), Duration: &duration,
			Track: firstOpTrack + track, Args: args,
		})
	}
	return events
}

// openSpans has the ends of the spans that are running on a track, innermost last.
type openSpans []time.Duration

func (open *openSpans) admit(run span) bool {
	*open = slices.DeleteFunc(*open, func(end time.Duration) bool { return end <= run.start })
	if len(*open) > 0 && (*open)[len(*open)-1] < run.end {
		return false
	}
	*open = append(*open, run.end)
	return true
}
