package checkpoint

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint/internal/index"
	"github.com/meshcast/meshcast/checkpoint/internal/region"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/materialize"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/tensor"
)

const loadOp = "load_state_dict"

// Random says whether a load also restores the default generator.
type Random int

// The choices for the default generator.
const (
	// RandomIfResuming restores it if the state takes every top-level key that holds tensors.
	RandomIfResuming Random = iota
	RandomRestored
	RandomKept
)

// Loaded is a checkpoint's values for a state, read and verified, but not yet in it.
type Loaded struct {
	// Root is the state's tree with the checkpoint's plain values.
	Root    *Node
	targets []*autograd.Tensor
	values  []*dist.Value
	draws   map[*random.Generator]random.Draw
	placed  bool
}

// LoadState reads what this process needs of a checkpoint, and changes nothing. Every
// process must call it. The caller places the result, and releases it.
func LoadState(s *autograd.Scope, state State, folder string, choice Random) *Loaded {
	defer fault.Name(loadOp)
	c, files := s.Context(loadOp), &fileSet{}
	defer c.Stream.Close()
	defer files.close()
	everyone(c, "the state to load", func() {
		state.check()
		if isLeader() {
			files.holdStill(&c.Stream, folder)
		}
	})
	m := &matcher{state: state, draws: map[*random.Generator]random.Draw{}}
	loaded := &Loaded{draws: m.draws}
	var read []*dist.Value
	defer releaseValues(&read)
	var absent error
	checksums := together(c, "a checkpoint's contents", func() []byte {
		// Nothing was saved only if no process finds anything, or a run would start afresh over a checkpoint.
		if absent = nothingSaved(folder); absent != nil {
			return nil
		}
		m.opened = files.checkpoint(folder)
		loaded.Root = m.match(nil, state.Root, m.State, false)
		m.followParameters()
		m.checkTensors()
		m.checkFiles(dist.ProcessIndex(), dist.ProcessCount())
		m.read(s, c, &read)
		return []byte(m.Checksum)
	})
	if other := firstToDiffer(checksums); other >= 0 {
		problem := fmt.Sprintf("processes 0 and %d found different checkpoints", other)
		if blind := slices.IndexFunc(checksums, func(sum []byte) bool { return len(sum) == 0 }); blind >= 0 {
			problem = fmt.Sprintf("process %d found no checkpoint, though another did", blind)
		}
		refuse(folder, "%s; all must name the same folder, on a file system that they share", problem)
	}
	if absent != nil {
		panic(absent)
	}
	for i, w := range m.tensors {
		// This makes a pending sum one again, and moves nothing.
		placed := c.Reshard(read[i], w.spec)
		loaded.targets, loaded.values = append(loaded.targets, w.target.Retain()), append(loaded.values, placed)
	}
	if _, given := m.draws[random.Default]; !given && (choice == RandomRestored || choice == RandomIfResuming && m.resumes()) {
		m.draws[random.Default], _ = index.ParseDraw(m.RandomOf(dist.ProcessIndex(), dist.ProcessCount()))
	}
	return loaded
}

// read leaves each target in m.tensors once, and appends its value.
func (m *matcher) read(s *autograd.Scope, c *dist.Context, values *[]*dist.Value) {
	var reads []incoming
	var kept []wanted
	first := map[*autograd.Tensor]int{}
	for _, w := range m.tensors {
		switch i, tied := first[w.target]; {
		case !tied:
			first[w.target], kept = len(kept), append(kept, w)
			*values = append(*values, readValue(c, w.readAs(), materialize.DeviceFor(s, w.target), m.source(w), &reads))
		case kept[i].name != w.name:
			m.requireSameValues(&c.Stream, kept[i], w)
		}
	}
	fill(&c.Stream, reads)
	m.tensors = kept
}

// readAs returns the layout in which w is read.
func (w wanted) readAs() *dist.Spec {
	if w.spec.NDim() == 0 {
		return w.spec.On(nil, nil)
	}
	return withoutSums(w.spec)
}

func (m *matcher) source(w wanted) source {
	return func(parts []region.Part) []incoming {
		return m.tensor(w.name, func(c index.Chunk) bool {
			return slices.ContainsFunc(parts, func(part region.Part) bool { return part.Meets(c.Box()) })
		}).into(parts)
	}
}

func (m *matcher) requireSameValues(s *tensor.Stream, a, b wanted) {
	spec := a.readAs()
	for _, position := range spec.Distinct() {
		box := spec.Boxes()[position]
		if !bytes.Equal(region.Bytes(m.source(a).read(s, box)), region.Bytes(m.source(b).read(s, box))) {
			refuse(m.folder, "%v and %v are one tensor, but the checkpoint has different values for them", a.at, b.at)
		}
		s.Close()
	}
}

// Place puts the loaded tensors and generators in the state or, with false, puts its own back.
func (l *Loaded) Place(placed bool) {
	if placed == l.placed {
		return
	}
	l.placed = placed
	for i, t := range l.targets {
		old := t.Value()
		t.Replace(l.values[i])
		l.values[i] = old
	}
	for g, draw := range l.draws {
		l.draws[g] = g.Peek()
		g.Seek(draw)
	}
}

// Release frees the values that are not in the state.
func (l *Loaded) Release() {
	releaseValues(&l.values)
	autograd.ReleaseAll(l.targets)
	l.targets, l.values = nil, nil
}

// Confirm ends a load, after the caller has handed out the plain values. If that met a
// problem in any process, all raise an error, and the caller must put the old state back.
func Confirm(s *autograd.Scope, folder, problem string) {
	defer fault.Name(loadOp)
	c := s.Context(loadOp)
	defer c.Stream.Close()
	everyone(c, "the end of a load", func() {
		if problem != "" {
			refuse(folder, "%s", problem)
		}
	})
}
