package checkpoint

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint/internal/index"
	"github.com/meshcast/meshcast/checkpoint/internal/region"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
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
	reports := together(c, "a checkpoint's contents", func() []byte {
		// Nothing was saved only if no process finds anything, or a run would start afresh over a checkpoint.
		absent = nothingSaved(folder)
		if absent != nil {
			return nil
		}
		m.opened = files.checkpoint(folder)
		loaded.Root = m.match(nil, state.Root, m.State, false)
		m.followParameters()
		m.checkTensors()
		m.checkFiles(dist.ProcessIndex(), dist.ProcessCount())
		warnings := m.read(s, c, &read)
		return []byte(strings.Join(append([]string{m.Checksum}, warnings...), "\n"))
	})
	checksums, warnings := splitReports(reports)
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
	for _, warning := range warnings {
		s.Warn(loadOp + ": " + warning)
	}
	for i, w := range m.tensors {
		// This makes a pending sum one again, and moves nothing.
		placed := c.Reshard(read[i], w.spec)
		loaded.targets = append(loaded.targets, w.target.Retain())
		loaded.values = append(loaded.values, placed)
	}
	_, given := m.draws[random.Default]
	if !given && (choice == RandomRestored || choice == RandomIfResuming && m.resumes()) {
		m.draws[random.Default], _ = index.ParseDraw(m.RandomOf(dist.ProcessIndex(), dist.ProcessCount()))
	}
	return loaded
}

// splitReports returns each process's first line, and each distinct line after those.
func splitReports(reports [][]byte) (checksums [][]byte, warnings []string) {
	for _, report := range reports {
		lines := strings.Split(string(report), "\n")
		checksums = append(checksums, []byte(lines[0]))
		warnings = append(warnings, lines[1:]...)
	}
	slices.Sort(warnings)
	return checksums, slices.Compact(warnings)
}

// read leaves each target in m.tensors once, and appends its value. A tied one takes
// the last, as in a module's own load, with a warning if this process's parts differ.
func (m *matcher) read(s *autograd.Scope, c *dist.Context, values *[]*dist.Value) (warnings []string) {
	var kept []wanted
	place := map[*autograd.Tensor]int{}
	for _, w := range m.tensors {
		autograd.Internal(friend.Key{}).RefuseIfDequantized(w.target)
		i, tied := place[w.target]
		if !tied {
			place[w.target] = len(kept)
			kept = append(kept, w)
			continue
		}
		if kept[i].name != w.name && m.differ(&c.Stream, kept[i], w) {
			warnings = append(warnings, fmt.Sprintf(
				"%v and %v are one tensor, but the checkpoint has different values for them; it takes that of %[2]v",
				kept[i].at, w.at))
		}
		kept[i] = w
	}
	var reads []incoming
	for _, w := range kept {
		*values = append(*values, readValue(c, w.readAs(), materialize.DeviceFor(s, w.target), m.source(w), &reads))
	}
	fill(&c.Stream, reads)
	for i, w := range kept {
		(*values)[i].DerivedFrom(fmt.Sprintf("the load of %s from checkpoint %s", w.name, m.Checksum))
	}
	m.tensors = kept
	return warnings
}

// readAs returns the layout in which w is read.
func (w wanted) readAs() *dist.Spec {
	if w.spec.NDim() == 0 {
		return w.spec.On(nil, nil)
	}
	return withoutSums(w.spec)
}

func (m *matcher) source(w wanted) source {
	saved := m.Tensors[w.name]
	tree := saved.Tree()
	return func(parts []region.Part) []incoming {
		var positions []int
		for _, part := range parts {
			positions = append(positions, tree.Meeting(part.Box)...)
		}
		slices.Sort(positions)
		var chunks []index.Chunk
		for _, i := range slices.Compact(positions) {
			chunks = append(chunks, saved.Chunks[i])
		}
		return m.tensor(w.name, chunks).into(parts)
	}
}

func (m *matcher) differ(s *tensor.Stream, a, b wanted) bool {
	spec, first, second := a.readAs(), m.source(a), m.source(b)
	return slices.ContainsFunc(spec.Distinct(), func(position int) bool {
		defer s.Close()
		box := spec.Boxes()[position]
		return !bytes.Equal(region.Bytes(first.read(s, box)), region.Bytes(second.read(s, box)))
	})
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
