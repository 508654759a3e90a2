// Package autoplan chooses how a model lies on a mesh.
//
// It records the forward ops once.
// A solver then picks layouts for each shape of mesh, by costs that it adds up op by op.
// Those and the usual recipes are replayed as whole steps in dry runs, which chooses the stage and what to recompute.
package autoplan

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/internal/random"
)

var (
	tape     = autograd.Internal(friend.Key{})
	values   = dist.Internal(friend.Key{})
	settings = bridge.Internal(friend.Key{})
)

// Parameter is one of the model's, by the first of its names.
type Parameter struct {
	Name    string
	Tensor  *autograd.Tensor
	Trained bool
}

type role uint8

const (
	computed role = iota
	parameter
	input
	// A constant is any other tensor that the call found, such as a buffer.
	constant
)

type value struct {
	// spec has the layout that the user gave it, if any.
	spec *dist.Spec
	role role
	name string
	// from is the node that computes it.
	from      *node
	needsGrad bool
	// weight is the parameter that it is, or is a view or a cast of. With isFlipped, its two axes are exchanged.
	weight    *value
	isFlipped bool
	// first and last are the nodes that read it.
	first, last int
}

// node is an op that the user called, or with no op, the gate through which a module's first argument passes.
type node struct {
	op *autograd.Op
	// args has an operand in the place of each tensor.
	args              []bridge.Arg
	operands, results []*value
	isOutsideGraph    bool
	// kind is the same for nodes that do the same to tensors of the same shapes.
	kind   int
	module string
}

type operand int

// span is one call of a module.
type span struct {
	name       string
	first, end int
	children   []*span
	// writes says that it changes a tensor which outlives it, and so must not run twice.
	writes bool
}

type graph struct {
	nodes                       []*node
	parameters, inputs, outputs []*value
	constants                   []*value
	root                        *span
	calls                       map[string]int
	// mesh is the one that the user has placed something on.
	mesh     *dist.Mesh
	trains   bool
	payloads []bridge.Payload
	// isImpure says that the call changes its host's state, so that no part of it may run twice.
	isImpure bool
}

func (g *graph) release() {
	for _, p := range g.payloads {
		p.Release()
	}
}

type sighting struct {
	*value
	data *dist.Value
}

// recorder follows values, and also handles, since two may share a value and differ in their gradients.
type recorder struct {
	*graph
	byHandle map[*autograd.Tensor]sighting
	byValue  map[*dist.Value]*value
	// gates has, for each open module, what its argument is called outside it and inside.
	gates [][2]*value
	open  []*span
}

// recorders has the one for each dry run that is a capture.
var recorders sync.Map

// Enter begins a module's call in this thread's dry run. The first tensor that it is given may be nil.
func Enter(name string, first *autograd.Tensor) {
	tape.EnterModule(name)
	if r, isCapture := recorders.Load(dry.Current()); isCapture {
		r.(*recorder).enter(name, first)
	}
}

// Leave ends the innermost call.
func Leave() {
	tape.LeaveModule()
	if r, isCapture := recorders.Load(dry.Current()); isCapture {
		r.(*recorder).leave()
	}
}

// NoteImpure says that the call which is being recorded has changed something other than tensors.
func NoteImpure() {
	if r, isCapture := recorders.Load(dry.Current()); isCapture {
		r.(*recorder).isImpure = true
	}
}

func capture(s *autograd.Scope, p *Problem) *graph {
	g := &graph{root: &span{}, calls: map[string]int{}}
	r := &recorder{
		graph: g, byHandle: map[*autograd.Tensor]sighting{}, byValue: map[*dist.Value]*value{}, open: []*span{g.root},
	}
	tape.DryRun(s, func(s *autograd.Scope, log *dry.Log) {
		recorders.Store(log, r)
		defer recorders.Delete(log)
		for _, each := range p.Parameters {
			v := r.see(each.Tensor, &value{role: parameter, name: each.Name, needsGrad: each.Trained})
			v.weight, v.spec, g.parameters = v, each.Tensor.SeenSpec(), append(g.parameters, v)
		}
		for _, t := range p.Batch {
			g.inputs = append(g.inputs, r.see(t, &value{role: input}))
		}
		tape.Watch(r.applied)
		results := p.Forward(s)
		tape.Watch(nil)
		defer autograd.ReleaseAll(results)
		for _, t := range results {
			g.outputs = append(g.outputs, r.find(t))
		}
	})
	g.root.end = len(g.nodes)
	g.finish(p.Mode)
	return g
}

func (r *recorder) see(t *autograd.Tensor, v *value) *value {
	data := t.Value()
	defer data.Release()
	v.spec, r.byHandle[t], r.byValue[data] = data.Spec, sighting{v, data}, v
	if mesh := data.Spec.Mesh; mesh != nil && data.Spec.NDim() > 0 {
		if r.mesh != nil && !r.mesh.Equal(mesh) {
			fault.Raise(fault.Mesh, "a plan has one mesh, but tensors are on %v and on %v", r.mesh, mesh)
		}
		r.mesh = mesh
	}
	return v
}

func (r *recorder) find(t *autograd.Tensor) *value {
	data := t.Value()
	defer data.Release()
	v := r.byValue[data]
	if seen := r.byHandle[t]; seen.data == data {
		v = seen.value
	} else if v == nil {
		v = r.see(t, &value{role: constant})
		r.constants = append(r.constants, v)
	}
	if t.RequiresGrad() {
		differentiate(v)
	}
	for _, gate := range r.gates {
		if v == gate[0] {
			v = gate[1]
		}
	}
	return v
}

// differentiate takes the ops inside a Function's forward to be differentiated as they stand.
func differentiate(v *value) {
	if n := v.from; n != nil && n.isOutsideGraph {
		n.isOutsideGraph = false
		for _, each := range n.operands {
			differentiate(each)
		}
	}
}

func (r *recorder) applied(op *autograd.Op, args []bridge.Arg, results []*autograd.Tensor, target *autograd.Tensor) {
	n, isTracked := &node{op: op}, false
	var given []*autograd.Tensor
	n.args = settings.MapArgs(args, func(a bridge.Arg) bridge.Arg {
		switch object := a.Object.(type) {
		case *autograd.Tensor:
			if object == nil {
				return bridge.Arg{}
			}
			a.Object, given, n.operands = operand(len(given)), append(given, object), append(n.operands, r.find(object))
			isTracked = isTracked || object.RequiresGrad()
		case *random.Generator:
		case bridge.Payload:
			object.Retain()
			r.payloads = append(r.payloads, object)
		}
		return a
	})
	n.isOutsideGraph = isTracked && !slices.ContainsFunc(results, (*autograd.Tensor).RequiresGrad)
	if target != nil && n.operands[0].role != computed {
		for _, open := range r.open {
			open.writes = true
		}
	}
	if len(results) == 1 && len(given) == 1 {
		if data := results[0].Value(); given[0].Holds(data) {
			r.passed(n, results[0], data)
			return
		} else {
			data.Release()
		}
	}
	for _, t := range results {
		n.results = append(n.results, r.see(t, &value{from: n}))
	}
	r.nodes = append(r.nodes, n)
}

// passed notes an op that gave back its operand's value. Only if it cut the graph is it a node.
func (r *recorder) passed(n *node, result *autograd.Tensor, data *dist.Value) {
	defer data.Release()
	v := n.operands[0]
	if n.isOutsideGraph {
		v = &value{from: n, spec: data.Spec}
		n.results = []*value{v}
		r.nodes = append(r.nodes, n)
	}
	r.byHandle[result] = sighting{v, data}
}

func (r *recorder) enter(name string, first *autograd.Tensor) {
	call, parent := &span{name: name, first: len(r.nodes)}, r.open[len(r.open)-1]
	parent.children = append(parent.children, call)
	r.open = append(r.open, call)
	r.calls[name]++
	var gate [2]*value
	if first != nil && first.Spec().DType.IsFloat() && first.Spec().NDim() >= 2 {
		n := &node{module: name, operands: []*value{r.find(first)}}
		n.results = []*value{{from: n, spec: first.Spec()}}
		r.nodes = append(r.nodes, n)
		gate = [2]*value{n.operands[0], n.results[0]}
	}
	r.gates = append(r.gates, gate)
}

func (r *recorder) leave() {
	if len(r.gates) == 0 {
		return
	}
	call := r.open[len(r.open)-1]
	call.end, r.open, r.gates = len(r.nodes), r.open[:len(r.open)-1], r.gates[:len(r.gates)-1]
	// Around a single op, the planner moves the operands as well as a gate could.
	if call.end-call.first <= 2 && call.end > call.first {
		if gate := r.nodes[call.first]; gate.op == nil && gate.module == call.name {
			gate.module = ""
		}
	}
}

// finish works out what follows from the whole graph.
func (g *graph) finish(mode Mode) {
	kinds := map[string]int{}
	for _, v := range slices.Concat(g.parameters, g.inputs, g.constants) {
		v.first = -1
	}
	for i, n := range g.nodes {
		if g.calls[n.module] != 1 {
			n.module = ""
		}
		for _, v := range n.operands {
			v.last = i
			if v.first < 0 {
				v.first = i
			}
		}
		for _, v := range n.results {
			v.last = i
			v.needsGrad = !n.isOutsideGraph && v.spec.DType.IsFloat() &&
				slices.ContainsFunc(n.operands, func(in *value) bool { return in.needsGrad })
			if len(n.operands) == 1 && n.op != nil && v.spec.Shape.Size() == n.operands[0].spec.Shape.Size() {
				flips := v.spec.NDim() == 2 && n.op.View && !strings.Contains(n.op.Name, "reshape") && !n.isOutsideGraph
				v.weight, v.isFlipped = n.operands[0].weight, n.operands[0].isFlipped != flips
			}
		}
		key := n.describe()
		if _, isKnown := kinds[key]; !isKnown {
			kinds[key] = len(kinds)
		}
		n.kind = kinds[key]
	}
	for _, v := range g.outputs {
		v.last = len(g.nodes)
	}
	isLoss := len(g.outputs) == 1 && g.outputs[0].needsGrad && g.outputs[0].spec.Shape.Size() == 1
	g.trains = isLoss && mode != Inference
	if mode == Training && !isLoss {
		fault.Raise(fault.Value, "loss_fn must return one number that depends on a parameter which requires a gradient")
	}
}

func (n *node) describe() string {
	key := fmt.Appendf(nil, "%p %v %v", n.op, n.isOutsideGraph, n.module != "")
	for _, v := range n.operands {
		key = fmt.Append(key, v.spec.DType, v.spec.Shape, v.needsGrad, v.weight != nil, slices.Index(n.operands, v))
	}
	settings.MapArgs(n.args, func(a bridge.Arg) bridge.Arg {
		switch object := a.Object.(type) {
		case operand:
			key = append(key, 't')
		case bridge.Payload:
			key = fmt.Appendf(key, "%p", object)
		default:
			key = fmt.Append(key, a, ";")
		}
		return a
	})
	return string(key)
}

// matrix returns the operand that is a layer's weights, and its axis that the result's features follow.
func (n *node) matrix() (weights *value, features int) {
	for _, v := range n.operands {
		if len(n.operands) > 1 && v.weight != nil && v.spec.NDim() >= 2 &&
			(weights == nil || v.spec.Bytes() > weights.spec.Bytes()) {
			weights = v
		}
	}
	switch {
	case weights == nil:
		return nil, -1
	case strings.HasPrefix(n.op.Name, "conv_transpose"):
		return weights, 1
	case strings.HasPrefix(n.op.Name, "linear") || strings.HasPrefix(n.op.Name, "conv"):
		return weights, 0
	case n.op == ref.MatMul:
		return weights, weights.spec.NDim() - 1
	}
	return weights, -1
}

// blocks returns the layers that have more than one op.
func (g *graph) blocks() []*span { return g.layers(3) }

// layers returns, of the calls with so many nodes, the outermost members of lists, or if there are none,
// the model's own children.
func (g *graph) layers(nodes int) (found []*span) {
	isBlock := func(s *span) bool { return s.end-s.first >= nodes && g.calls[s.name] == 1 && !s.writes && s.name != "" }
	var walk func(s *span)
	walk = func(s *span) {
		last := s.name[strings.LastIndex(s.name, ".")+1:]
		if isBlock(s) && strings.Trim(last, "0123456789") == "" {
			found = append(found, s)
			return
		}
		for _, child := range s.children {
			walk(child)
		}
	}
	walk(g.root)
	if found != nil {
		return found
	}
	top := g.root
	for len(top.children) == 1 {
		top = top.children[0]
	}
	return slices.DeleteFunc(slices.Clone(top.children), func(s *span) bool { return !isBlock(s) })
}

// repeats returns the runs of four or more blocks that are alike, and follow each other.
func (g *graph) repeats() (runs [][]*span) {
	var run []*span
	sameKind := func(a, b *node) bool { return a.kind == b.kind }
	for _, block := range append(g.blocks(), nil) {
		if last := len(run) - 1; block == nil || last < 0 || run[last].end != block.first ||
			!slices.EqualFunc(g.nodes[run[last].first:run[last].end], g.nodes[block.first:block.end], sameKind) {
			if len(run) >= 4 {
				runs = append(runs, run)
			}
			run = nil
		}
		run = append(run, block)
	}
	return runs
}
