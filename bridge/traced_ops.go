package bridge

import (
	"slices"
	"strings"
	"time"

	"github.com/meshcast/meshcast/dist"
)

// Layout says where a tensor lies. Both fields are nil for a dense one.
type Layout struct {
	Mesh       *dist.Mesh
	Placements dist.Placements
}

func (l Layout) String() string {
	if l.Mesh == nil {
		return "dense"
	}
	return l.Placements.String()
}

// TracedOp records where the tensors of one op lay. Its lists are shared, so do not change them.
type TracedOp struct {
	Op string
	// Within is the op that the user called, of which this may be a step.
	Within string
	Site   Site
	// Inputs has an entry for each tensor operand, as it was given. Planned has the same operands as the op
	// ran on them, after conversion and resharding. It is nil if the op ran as other ops, which follow it.
	Inputs, Planned []Layout
	// Outputs is empty if the op failed.
	Outputs []Layout
}

// Ops returns the ops so far, in the order in which they began.
func (t *Trace) Ops() []TracedOp {
	t.lock.Lock()
	spans := slices.Clone(t.timeline.spans)
	t.lock.Unlock()
	slices.SortStableFunc(spans, outerFirst)
	var ops []TracedOp
	for _, run := range spans {
		if l := run.layouts; l != nil {
			ops = append(ops, TracedOp{run.op, run.caller, run.site, l.inputs, l.planned, l.outputs})
		}
	}
	return ops
}

// opLayouts is shared by all the ops of a trace that have the same.
type opLayouts struct{ inputs, planned, outputs []Layout }

func (l *opLayouts) key() string {
	var key strings.Builder
	for _, list := range [...][]Layout{l.inputs, l.planned, l.outputs} {
		if list == nil {
			key.WriteByte('-')
		}
		for _, layout := range list {
			key.WriteString(layout.Mesh.Key())
			key.WriteString(layout.String())
		}
		key.WriteByte(0)
	}
	return key.String()
}

// describeIn adds the layouts to the arguments of a timeline's event.
func (l *opLayouts) describeIn(args map[string]any) {
	for name, list := range map[string][]Layout{"inputs": l.inputs, "planned": l.planned, "outputs": l.outputs} {
		texts := make([]string, len(list))
		for i, layout := range list {
			texts[i] = layout.String()
		}
		if list != nil {
			args[name] = texts
		}
	}
}

// EndOp adds an op that began with BeginOp to the open traces.
func (machinery) EndOp(s *Settings, run span, inputs, planned, outputs []Layout) {
	run.end, run.layouts = time.Since(clockStart), &opLayouts{inputs, planned, outputs}
	key := run.layouts.key()
	s.record(func(t *Trace) { t.timeline.addOp(run, key) })
}

// BeginOp starts an op's span.
func (machinery) BeginOp(s *Settings, op, caller string) span { return s.beginSpan(op, caller) }

func (t *timeline) addOp(run span, key string) {
	if known := t.layouts[key]; known != nil {
		run.layouts = known
	} else if len(t.spans) < maxSpans {
		if t.layouts == nil {
			t.layouts = map[string]*opLayouts{}
		}
		t.layouts[key] = run.layouts
	}
	t.add(run)
}
