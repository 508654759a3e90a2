package autograd

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/tensor"
)

// recomputation can run a function again, for the values that its nodes gave up.
// The graph itself stays, so closures, hooks and higher derivatives need nothing special.
type recomputation struct {
	fn      Callback
	holders atomic.Int32
	inputs  []state
	// draws has what each random op drew, and firstDraw the default generator's position before them.
	draws     []random.Draw
	firstDraw random.Draw
	noFusion  bool
	device    tensor.Device
	autocast  tensor.DType
	// directed, if set, has the thread's director treat the second run as it did the first.
	directed func(fn func())
	// names and checksums tell whether a second run did as the first did.
	names     []string
	checksums []uint64

	lock sync.Mutex
	// values has, for each node, what the last run saved and backward has not yet taken.
	values []*savedValues
}

// Recompute returns fn's results, and keeps only its inputs for backward,
// which runs fn again with the same random numbers.
func (s *Scope) Recompute(fn Callback, inputs []*Tensor) []*Tensor {
	defer fault.Name("recompute")
	if slices.Contains(inputs, nil) {
		fault.Raise(fault.Type, "each input must be a tensor, got None")
	}
	inner := s.Inner("recompute")
	defer inner.Close()
	if s.NoGrad {
		return s.aliases(inner.CallUser(fn, inputs...))
	}
	r := &recomputation{
		fn: fn, firstDraw: random.Default.Peek(), noFusion: s.NoFusion, device: s.Device, autocast: s.Autocast,
	}
	r.Retain()
	defer r.Release()
	if d := idleDirection(); d != nil {
		r.directed = d.Mark()
	}
	context := s.context("")
	defer context.Stream.Close()
	for _, t := range inputs {
		st := inner.Alias(t).state
		r.inputs = append(r.inputs, state{
			value: owned(&context.Stream, st.value), edge: edge{st.node.retain(), st.slot}, pinned: st.pinned,
		})
	}
	inner.Creation = &bridge.Creation{Repeats: s.repeats(), Draw: func(generator *random.Generator) random.Draw {
		draw := s.Creation.Next(generator)
		if inner.carriesDraws(generator) {
			r.draws = append(r.draws, draw)
		}
		return draw
	}}
	results, nodes := r.run(inner)
	if len(nodes) > 0 {
		r.checksums = inner.checksums(results, nodes)
	}
	for i, n := range nodes {
		standIn := &savedValues{payload: n.saved.payload, redo: r, place: i}
		standIn.retain()
		n.swapSaved(standIn).release()
		r.names = append(r.names, n.name)
	}
	return s.aliases(results)
}

func (s *Scope) repeats() bool { return s.Creation != nil && s.Creation.Repeats }

// carriesDraws reports whether all of a generator's draws pass through the scope. In
// Go, a creator has no argument to carry one, so the default generator is wound back instead.
func (s *Scope) carriesDraws(generator *random.Generator) bool {
	return s.Host != nil || generator != random.Default
}

func (n *node) swapSaved(saved *savedValues) *savedValues {
	n.lock.Lock()
	defer n.lock.Unlock()
	n.saved, saved = saved, n.saved
	return saved
}

// run calls the function, and lists its nodes that saved values. Those of a Function keep theirs.
func (r *recomputation) run(s *Scope) (results []*Tensor, saving []*node) {
	inputs := make([]*Tensor, len(r.inputs))
	for i, st := range r.inputs {
		inputs[i] = s.handle(st.retain())
	}
	start := nodeCount.Load()
	results = s.CallUser(r.fn, inputs...)
	nodes, _ := recordedSince(start, results)
	return results, slices.DeleteFunc(nodes, func(n *node) bool { return n.saved == nil || n.saved.inputs == nil })
}

// recordedSince returns the nodes behind the tensors that came after a count, oldest first,
// and the older ones that they point at.
func recordedSince(count uint64, tensors []*Tensor) (newer, older []*node) {
	seen := map[*node]bool{nil: true}
	reach := func(n *node) {
		switch {
		case seen[n]:
		case n.order > count:
			newer = append(newer, n)
		default:
			older = append(older, n)
		}
		seen[n] = true
	}
	for _, t := range tensors {
		if t != nil {
			reach(t.peek().node)
		}
	}
	for i := 0; i < len(newer); i++ {
		for _, in := range newer[i].inputs {
			reach(in.node)
		}
	}
	slices.SortFunc(newer, func(a, b *node) int { return cmp.Compare(a.order, b.order) })
	return newer, older
}

// checksums covers all that the gradients will read. The results alone can hide a change, as a product with zeros does.
func (s *Scope) checksums(results []*Tensor, nodes []*node) (all []uint64) {
	context := s.context("")
	defer context.Stream.Close()
	known := map[*dist.Value][]uint64{}
	add := func(v *dist.Value) {
		if known[v] == nil {
			fingerprinted(v)
			known[v] = append([]uint64{}, values.Fingerprint(context, v)...)
		}
		all = append(all, known[v]...)
	}
	for _, t := range results {
		if t != nil {
			add(s.Alias(t).value)
		}
	}
	for _, n := range nodes {
		n.saved.each(add)
	}
	return all
}

// take hands the caller the values that a stand-in lacks. The payload stays that of the first run.
func (r *recomputation) take(s *Scope, standIn *savedValues) *savedValues {
	again := r.valuesAt(s, standIn.place)
	defer again.release()
	saved := &savedValues{inputs: again.inputs, outputs: again.outputs, payload: standIn.payload}
	saved.retain()
	return saved
}

func (r *recomputation) valuesAt(s *Scope, place int) *savedValues {
	var saved *savedValues
	r.lock.Lock()
	if r.values != nil {
		saved, r.values[place] = r.values[place], nil
	}
	r.lock.Unlock()
	if saved != nil {
		return saved
	}
	values := r.again(s)
	saved, values[place] = values[place], nil
	r.keep(values)
	return saved
}

func (r *recomputation) keep(values []*savedValues) {
	r.lock.Lock()
	r.values, values = values, r.values
	r.lock.Unlock()
	for _, saved := range values {
		saved.release()
	}
}

func (r *recomputation) again(s *Scope) []*savedValues {
	defer fault.Name("recompute")
	inner, draws := s.Inner("recompute"), r.draws
	defer inner.Close()
	inner.NoGrad, inner.NoFusion, inner.Policy, inner.Device = false, r.noFusion, bridge.PolicyAuto, r.device
	inner.Autocast = r.autocast
	inner.Creation = &bridge.Creation{Repeats: true, Draw: func(generator *random.Generator) (draw random.Draw) {
		if !inner.carriesDraws(generator) {
			return generator.Next()
		}
		if len(draws) == 0 {
			raiseDiverged()
		}
		draw, draws = draws[0], draws[1:]
		return draw
	}}
	if !inner.carriesDraws(random.Default) {
		defer random.Default.Rewind(random.Default.Peek())
		random.Default.Rewind(r.firstDraw)
	}
	var results []*Tensor
	var nodes []*node
	run := func() { results, nodes = r.run(inner) }
	if r.directed != nil {
		r.directed(run)
	} else {
		run()
	}
	isNamed := func(n *node, name string) bool { return n.name == name }
	if !slices.EqualFunc(nodes, r.names, isNamed) || !slices.Equal(inner.checksums(results, nodes), r.checksums) {
		raiseDiverged()
	}
	values := make([]*savedValues, len(nodes))
	for i, n := range nodes {
		values[i] = n.takeSaved(true)
	}
	return values
}

func raiseDiverged() {
	defer fault.Name("recompute")
	fault.Raise(fault.Autograd, "fn read other values or gave another result when backward ran it again; "+
		"change nothing that it closes over before backward, or pass that as an argument")
}

func (r *recomputation) Holders() int { return int(r.holders.Load()) }

func (r *recomputation) Retain() {
	if r.holders.Add(1) == 1 {
		r.fn.Retain()
	}
}

func (r *recomputation) Release() {
	if r.holders.Add(-1) == 0 {
		r.fn.Release()
		r.keep(nil)
		for _, st := range r.inputs {
			st.release()
		}
	}
}
