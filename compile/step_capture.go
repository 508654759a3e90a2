package compile

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/launch"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// stepRecorder is the tap.Listener that builds a training step's graph.
//
// Backward and the optimizers hand values from one handle to another, so it follows values, which never change.
// It holds the first value of every tensor that the call found, and so can undo the call.
type stepRecorder struct {
	graph
	*stepState
	epoch autograd.Epoch
	began random.Moment
	// values holds none of its keys, so the call's temporaries are freed as usual.
	values map[*dist.Value]*value
	// sourceOf has nil for the tensors that are known to be the call's own.
	sourceOf map[*autograd.Tensor]*source
	firsts   map[*source]*dist.Value
	gradOf   map[*autograd.Tensor]*gradient
	guarded  map[any]bool
	// twins has each argument under both of its handles.
	twins  map[*autograd.Tensor]*twin
	meshes []*dist.Mesh
	// backwardFrom counts the nodes before the first backward pass, or is -1.
	backwardFrom int
	refusal      string
}

func newStepRecorder() *stepRecorder {
	return &stepRecorder{
		stepState: &stepState{}, epoch: autograd.NewEpoch(), began: random.Now(), backwardFrom: -1,
		values: map[*dist.Value]*value{}, sourceOf: map[*autograd.Tensor]*source{}, firsts: map[*source]*dist.Value{},
		gradOf: map[*autograd.Tensor]*gradient{}, guarded: map[any]bool{}, twins: map[*autograd.Tensor]*twin{},
	}
}

func (r *stepRecorder) Refuse(reason string) {
	if r.refusal == "" {
		r.refusal = reason
	}
}

func (r *stepRecorder) name(data *dist.Value) *value {
	v := &value{spec: data.Spec, device: data.Device()}
	r.values[data] = v
	if data.Spec.IsDist() && !slices.ContainsFunc(r.meshes, data.Spec.Mesh.Equal) {
		r.meshes = append(r.meshes, data.Spec.Mesh)
	}
	return v
}

func (r *stepRecorder) find(data *dist.Value, reader string) *value {
	if r.values[data] == nil {
		r.Refuse(reader + " uses a tensor that was made during the call, but not by an op on its thread")
		return &value{spec: data.Spec}
	}
	return r.values[data]
}

func (r *stepRecorder) findIn(t *autograd.Tensor, reader string) *value {
	data := t.Value()
	defer data.Release()
	return r.find(data, reader)
}

// addSource takes t's present value for an input of the program.
func (r *stepRecorder) addSource(t *autograd.Tensor, s *source) {
	data := t.Value()
	if !t.IsLeaf() {
		r.Refuse("the call uses a tensor that an earlier one recorded for backward")
	}
	// Two tensors with one value are one input, for as long as that lasts.
	s.value = r.values[data]
	if s.value == nil {
		s.value = r.name(data)
		s.value.isSource = true
	} else if !s.value.isSource {
		r.Refuse("a tensor was changed by something other than an op on the call's thread")
	}
	s.same, r.sourceOf[t.Retain()], r.firsts[s], r.sources = tape.Traits(t), s, data, append(r.sources, s)
}

func (r *stepRecorder) Touched(handle any) {
	t := handle.(*autograd.Tensor)
	if t.Predates(r.epoch) {
		r.Kept(t)
	}
	if w := r.twins[t]; w != nil && w.catchUp(t) {
		r.Refuse(writtenTwice)
	}
}

func (r *stepRecorder) Kept(handle any) {
	t := handle.(*autograd.Tensor)
	if _, known := r.sourceOf[t]; !known {
		r.addSource(t, &source{tensor: t})
		t.Retain()
	}
}

func (r *stepRecorder) IsNew(handle any) bool { return !handle.(*autograd.Tensor).Predates(r.epoch) }

func (r *stepRecorder) UsedGrad(handle any, replaced bool) {
	leaf := handle.(*autograd.Tensor)
	r.Touched(leaf)
	if r.sourceOf[leaf] == nil {
		return
	}
	if r.sourceOf[leaf].tensor == nil {
		r.Refuse("the call uses the gradient of an argument")
		return
	}
	g := r.gradOf[leaf]
	if g == nil {
		g = &gradient{leaf: leaf, read: !replaced}
		r.gradOf[leaf] = g
		r.grads = append(r.grads, g)
		if !replaced {
			r.readGrad(g)
		}
	}
	g.replaced = g.replaced || replaced
}

func (r *stepRecorder) readGrad(g *gradient) {
	found := g.leaf.Grad()
	defer found.Release()
	g.found = found
	if found == nil {
		return
	}
	if _, known := r.sourceOf[found]; !known {
		r.addSource(found, &source{gradOf: g.leaf})
		return
	}
	// The call has reached it by another way too.
	r.guards = append(r.guards, func() bool {
		now := g.leaf.Grad()
		defer now.Release()
		return now == found
	})
}

func (r *stepRecorder) Made(data *dist.Value, handle any, again func() *dist.Value) {
	if t, ok := handle.(*autograd.Tensor); ok {
		r.sourceOf[t] = nil
	}
	made := hostStep{value: r.name(data), make: again}
	if again == nil {
		made.make, made.release = data.Retain().Retain, data.Release
		if t, ok := handle.(*autograd.Tensor); ok && tape.IsFromHost(t) {
			r.constantBytes += data.Spec.Bytes()
		}
	}
	r.prelude = append(r.prelude, made)
}

func (r *stepRecorder) Repeat(effect tap.Effect) {
	r.prelude = append(r.prelude, hostStep{
		make: func() *dist.Value { effect.Run(); return nil }, release: effect.Release,
	})
}

func (r *stepRecorder) Drew(generator *random.Generator, draw random.Draw) (seed, number *dist.Value) {
	i := slices.IndexFunc(r.draws, func(d *draws) bool { return d.generator == generator })
	if i < 0 {
		i = len(r.draws)
		r.draws = append(r.draws, &draws{generator: generator, first: draw})
	}
	d := r.draws[i]
	offset := draw.Number - d.first.Number
	d.count = max(d.count, offset+1)
	feed := func(word func() uint64) *dist.Value {
		again := func() *dist.Value { return dist.FromDense(tensor.IntScalar(int64(word())).Dense(tensor.Int64)) }
		data := again()
		r.Made(data, nil, again)
		return data
	}
	return feed(func() uint64 { return d.first.Seed }), feed(func() uint64 { return d.first.Number + offset })
}

func (r *stepRecorder) Guard(owner any, holds func() bool) {
	if !r.guarded[owner] {
		r.guarded[owner] = true
		r.guards = append(r.guards, holds)
	}
}

func (r *stepRecorder) RanBackward() {
	if r.backwardFrom < 0 {
		r.backwardFrom = len(r.nodes)
	}
}

func (r *stepRecorder) Ran(call *tap.Call, operands, results []*dist.Value) {
	if r.refusal != "" || len(results) == 1 && len(operands) > 0 && results[0] == operands[0] {
		return
	}
	args := settings.MapArgs(call.Args, func(a bridge.Arg) bridge.Arg {
		switch object := a.Object.(type) {
		case tap.Operand:
			return r.find(operands[object], call.Within).arg()
		case userCode:
			if code := object.Code(); code != nil {
				code.Retain()
				r.code = append(r.code, code)
			}
			a.Object = object.In(nil)
		case bridge.Payload:
			r.Refuse(call.Within + " keeps state of its own")
		}
		return a
	})
	made := make([]*value, len(results))
	for i, data := range results {
		if old := r.values[data]; old != nil && old.isSource {
			r.Refuse("the result of " + call.Within + " was there before the call")
		}
		made[i] = r.name(data)
	}
	n := newNode(call.Op.(*autograd.Op), args, made...)
	n.call = call
	r.nodes = append(r.nodes, n)
}

// userCode is the payload of a custom op.
type userCode interface {
	Code() autograd.Callback
	In(s *autograd.Scope) bridge.Payload
}

// run calls the body on the aliases of the arguments.
func (r *stepRecorder) run(
	s *autograd.Scope, body autograd.Callback, arguments, aliases []*autograd.Tensor,
) []*autograd.Tensor {
	for i, alias := range aliases {
		if r.sourceOf[alias] == nil {
			r.addSource(alias, &source{argument: i})
			w := newTwin(arguments[i], alias)
			r.twins[w.original], r.twins[alias] = w, w
		}
	}
	user := s.ForUser()
	defer user.Close()
	defer tap.Listen(r)()
	results := slices.Clone(s.Own(body.Call(user, retained(aliases))))
	for _, t := range results {
		r.Touched(t)
	}
	for _, alias := range aliases {
		r.Touched(alias)
	}
	return results
}

// finish finds what the call returned, and what it left in the tensors that it found.
func (r *stepRecorder) finish(results []*autograd.Tensor) {
	for _, t := range results {
		r.outputs = append(r.outputs, r.findIn(t, "the result"))
		if t.RequiresGrad() && r.backwardFrom < 0 {
			r.Refuse("a result requires a gradient, and the call runs no backward pass")
		}
	}
	r.results = len(r.outputs)
	output := func(t *autograd.Tensor, what string) int {
		r.outputs = append(r.outputs, r.findIn(t, what))
		return len(r.outputs) - 1
	}
	for t, s := range r.sourceOf {
		if s != nil && !s.same(t) && (s.gradOf == nil || t.RequiresGrad()) {
			r.Refuse("the call changes the layout, the hooks or requires_grad of a tensor that outlives it")
		}
	}
	handles := map[*source]*autograd.Tensor{}
	for t, s := range r.sourceOf {
		handles[s] = t
	}
	for _, s := range r.sources {
		s.written = -1
		if !handles[s].Holds(r.firsts[s]) {
			s.written = output(handles[s], "a write")
		}
	}
	for _, g := range r.grads {
		now := g.leaf.Grad()
		g.written = -1
		if g.replaced && now != nil {
			g.written = output(now, "a gradient")
		}
		now.Release()
	}
	for _, w := range r.twins {
		if found := r.sourceOf[w.original]; found != nil && max(found.written, r.sourceOf[w.alias].written) >= 0 {
			r.Refuse(writtenTwice)
		}
	}
	started := func(d *draws) bool { return d.generator.StartedAfter(r.began) }
	if random.Default.StartedAfter(r.began) || slices.ContainsFunc(r.draws, started) {
		r.Refuse("the call makes or seeds a random generator")
	}
}

// undo puts back what the call found. A gradient that it replaced unread is gone, as it would be after an eager call.
func (r *stepRecorder) undo() {
	for t, s := range r.sourceOf {
		if s != nil && !t.Holds(r.firsts[s]) {
			t.Replace(r.firsts[s].Retain())
		}
	}
	for _, g := range r.grads {
		if g.found != nil {
			g.found.Retain()
		}
		tape.StoreGrad(g.leaf, g.found)
	}
	r.rewind()
}

// endsWithUpdates reports whether the call updates weights on a device, after which nothing may raise.
// The optimizer has then seen every check, so what still waits there cannot spoil the step.
func (r *stepRecorder) endsWithUpdates() bool {
	updatesDevice := func(n *node) bool { return n.call.Updates > 0 && n.results[0].device != tensor.CPU }
	mayRaise := func(n *node) bool { return n.effects()&autograd.MayRaise != 0 }
	first := slices.IndexFunc(r.nodes, updatesDevice)
	return first >= 0 && !slices.ContainsFunc(r.nodes[first:], mayRaise)
}

// commit gives up the old weights before the device runs the update. That can then take their memory,
// and is the program that a replay runs.
func (r *stepRecorder) commit(s *autograd.Scope) {
	found := make([]*autograd.Tensor, len(r.sources))
	for i, src := range r.sources {
		found[i] = src.tensor
	}
	r.release()
	defer r.loseOnFailure(found)
	launch.SyncDevices(&s.Settings)
}

// release lets go of what only undo needs. It may be called again.
func (r *stepRecorder) release() {
	for t, s := range r.sourceOf {
		if s != nil {
			r.firsts[s].Release()
			t.Release()
		}
	}
	clear(r.sourceOf)
}
