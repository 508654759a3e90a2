package compile

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/kvcache"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/tap"
)

// recorder builds a graph from what a call does, until that is something which a replay could not repeat.
type recorder struct {
	// A Go function may apply ops from several goroutines.
	lock sync.Mutex
	graph
	epoch     autograd.Epoch
	tensors   map[*autograd.Tensor]sighting
	caches    map[*kvcache.Cache]*value
	gradsRead gradsRead
	// generators has those that the call may draw from, none of which may start after it began.
	generators []*random.Generator
	began      random.Moment
	// refusal says why the call cannot be captured.
	refusal string
}

// sighting is what a handle stood for when it was last seen. It does not hold data.
type sighting struct {
	*value
	data *dist.Value
}

func newRecorder() *recorder {
	return &recorder{
		epoch: autograd.NewEpoch(), tensors: map[*autograd.Tensor]sighting{}, caches: map[*kvcache.Cache]*value{},
		generators: []*random.Generator{random.Default}, began: random.Now(), gradsRead: gradsRead{},
	}
}

func (r *recorder) release() {
	r.releaseExternals()
	r.gradsRead.release()
}

func (r *recorder) refuse(format string, args ...any) {
	if r.refusal == "" {
		r.refusal = fmt.Sprintf(format, args...)
	}
}

func (r *recorder) see(t *autograd.Tensor, v *value) *value {
	data := t.Value()
	defer data.Release()
	r.tensors[t], v.spec, v.device = sighting{v, data}, data.Spec, data.Device()
	return v
}

// find returns the value that a handle stands for, which is an external if the handle is new here.
func (r *recorder) find(t *autograd.Tensor, reader string) *value {
	if seen, ok := r.tensors[t]; ok {
		if !t.Holds(seen.data) {
			r.refuse("%s uses a tensor that was changed by something other than an op", reader)
		}
		return seen.value
	}
	if !t.Predates(r.epoch) {
		r.refuse("%s uses a tensor that was made during the call, but not by an op in its scope", reader)
	}
	data := t.Value()
	defer data.Release()
	// Nothing tells when the owner of borrowed memory writes to it, so nothing is computed from it ahead.
	v := r.see(t, &value{external: t.Retain(), constant: !data.IsBorrowed()})
	r.externals = append(r.externals, v)
	return v
}

func (r *recorder) add(op *autograd.Op, args []bridge.Arg, results []*autograd.Tensor) *node {
	args = settings.MapArgs(args, func(a bridge.Arg) bridge.Arg {
		switch object := a.Object.(type) {
		case *autograd.Tensor:
			return r.find(object, op.Name).arg()
		case *kvcache.Cache:
			if r.caches[object] == nil {
				r.refuse("%s uses a KVCache that is not an argument of the call", op.Name)
			}
			return r.caches[object].arg()
		case *random.Generator:
			r.generators = append(r.generators, object)
		case bridge.Payload:
			r.refuse("%s is a custom op, whose kernel is not Go's to replay", op.Name)
		}
		return a
	})
	values := make([]*value, len(results))
	for i, t := range results {
		if values[i] = r.see(t, &value{}); t.RequiresGrad() {
			r.refuse("%s is recorded for backward", op.Name)
		}
	}
	n := newNode(op, args, values...)
	// A write under a mask has steps that are shaped by the data, but its result has the shape of its target.
	if n.effects()&autograd.ShapeFromValues != 0 && op != ref.SetItem {
		// A replay would find out too late: after a draw or a write to a cache, or never if only the shape is used.
		r.refuse("the shape of the result of %s depends on the data", op.Name)
	}
	r.nodes = append(r.nodes, n)
	return n
}

func (r *recorder) Applied(op *autograd.Op, args []bridge.Arg, results []*autograd.Tensor) {
	r.lock.Lock()
	defer r.lock.Unlock()
	if r.refusal == "" {
		r.add(op, args, results)
	}
}

func (r *recorder) Wrote(op *autograd.Op, args []bridge.Arg, before *dist.Value) {
	r.lock.Lock()
	defer r.lock.Unlock()
	target := args[0].Object.(*autograd.Tensor)
	seen := r.tensors[target]
	if seen.data != before || seen.node == nil {
		r.refuse("%s writes to a tensor that the call did not compute", op.Name)
	}
	if r.refusal == "" {
		// As an operand, the target still stands for its old value.
		written := target.Value()
		defer written.Release()
		r.tensors[target] = sighting{seen.value, written}
		r.add(op, args, []*autograd.Tensor{target}).inPlace = true
	}
}

func (r *recorder) Aliased(alias, original *autograd.Tensor) {
	r.lock.Lock()
	defer r.lock.Unlock()
	if _, known := r.tensors[original]; r.refusal == "" && (known || original.Predates(r.epoch)) {
		r.find(original, "an alias")
		r.tensors[alias] = r.tensors[original]
	}
}

func (r *recorder) Read(op string) {
	r.lock.Lock()
	defer r.lock.Unlock()
	r.refuse("the call reads a value (%s), and what it does next may depend on that", op)
}

func (r *recorder) Bypassed(name string) {
	r.lock.Lock()
	defer r.lock.Unlock()
	r.refuse("%s uses tensors' data, but not by an op", cmp.Or(name, "the call"))
}

// capture runs fn on handles of its own, so that an argument is never taken for an
// external that happens to be the same tensor. The scope owns the results.
func (r *recorder) capture(s *autograd.Scope, in Inputs, fn autograd.Callback) []*autograd.Tensor {
	recording := s.ForUser()
	defer recording.Close()
	aliases := aliasesOf(recording, in.Tensors)
	shareGrads(in.Tensors, aliases)
	for _, alias := range aliases {
		if _, repeated := r.tensors[alias]; !repeated {
			r.see(alias, &value{})
		}
		r.inputs = append(r.inputs, r.tensors[alias].value)
	}
	for _, cache := range in.Caches {
		if r.caches[cache] == nil {
			r.caches[cache] = &value{isCache: true}
		}
		r.inputs = append(r.inputs, r.caches[cache])
	}
	defer passWritesOn(s, in.Tensors, aliases)()

	recording.Recorder = r
	defer tap.WatchGrads(r.usedGrad)()
	results := s.Own(fn.Call(recording, aliases))
	for _, t := range results {
		r.outputs = append(r.outputs, r.find(t, "the result"))
	}
	if slices.ContainsFunc(r.generators, func(g *random.Generator) bool { return g.StartedAfter(r.began) }) {
		r.refuse("the call makes or seeds a random generator")
	}
	return results
}

// aliasesOf returns new handles in a scope. A tensor that is listed twice gets one, with two holds.
func aliasesOf(s *autograd.Scope, tensors []*autograd.Tensor) []*autograd.Tensor {
	aliases := make([]*autograd.Tensor, len(tensors))
	for i, t := range tensors {
		if first := slices.Index(tensors, t); first < i {
			aliases[i] = aliases[first].Retain()
		} else {
			aliases[i] = s.Alias(t)
			aliases[i].MarkLike(t)
		}
	}
	return aliases
}

// passWritesOn returns the function that gives the caller's tensors whatever was written to their aliases.
func passWritesOn(s *autograd.Scope, originals, aliases []*autograd.Tensor) func() {
	before := make([]*dist.Value, len(aliases))
	for i, alias := range aliases {
		s.Own([]*autograd.Tensor{alias.Retain()})
		before[i] = alias.Value()
		before[i].Release()
	}
	return func() {
		for i, alias := range aliases {
			switch {
			case alias.Holds(before[i]):
			case !alias.Spec().Shape.Equal(originals[i].Spec().Shape):
				tape.TakeShape(s, originals[i], alias)
			default:
				s.ApplyInPlace(ref.Copy, bridge.PackAll([]any{originals[i], alias}))
			}
		}
	}
}
