package dry

import "github.com/meshcast/meshcast/internal/schedule"

// Pipeline is a step whose actions follow it in the log. Only a sample of its micro-batches may have run.
type Pipeline struct {
	Schedule schedule.Schedule
	// Like has, for each micro-batch, the one that ran in its place.
	Like []int
	// Stages has each position's, as a Spread gives it.
	Stages []int
}

// Run says that the events until end is called are a pipeline's.
func (l *Log) Run(p *Pipeline) (end func()) {
	l.Add(Event{Pipeline: p})
	return func() { l.Add(Event{EndsPipeline: true}) }
}

// Act says that the events until end is called are an action's.
func (l *Log) Act(a schedule.Action) (end func()) {
	l.Add(Event{Action: &a})
	return func() { l.Add(Event{EndsAction: true}) }
}

// Resume goes back into the modules that a micro-batch was in, until pause returns those that it is in by then.
// Both take the count of nodes that have been recorded for backward.
func (l *Log) Resume(modules []string, nodes uint64) (pause func(nodes uint64) []string) {
	outer := l.modules
	l.modules = modules
	if modules == nil {
		l.modules = append(l.modules, outer...)
	}
	l.marks = append(l.marks, mark{nodes, l.modules[len(l.modules)-1]})
	return func(nodes uint64) []string {
		modules, l.modules = l.modules, outer
		l.marks = append(l.marks, mark{nodes, outer[len(outer)-1]})
		return modules
	}
}
