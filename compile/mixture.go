package compile

import (
	"fmt"
	"math"
	"slices"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

// There are many ways to spell the split into heads, their rotation and their repetition. So a pattern takes any
// ops that are linear in one source, and finds out what they do by running them on element numbers.

// mostMixed bounds the ops of a mixture.
const mostMixed = 96

// mixture leads from a source to a result, through ops that rearrange, cast, scale, add, or multiply by tables.
type mixture struct {
	source, result *value
	// nodes has each op after those that it reads.
	nodes  []*node
	tables []*value
	norm   *node
	// computes says that the source is a projection, and that more than views and casts may follow it.
	computes bool
	leads    map[*value]bool
}

func (n *node) onlyRearranges() bool {
	copies := n.op == ref.Clone || n.op == ref.AsType || n.op == ref.Repeat || n.op == ref.Tile || n.op == ref.Roll
	return (n.op.View || copies) && len(n.operands()) == 1 && valueOf(n.args[0]) != nil
}

func (n *node) isNorm() bool { return n.op == ref.RMSNorm || n.op == ref.LayerNorm }

// mixed returns the operands of n that come from the source, or nil if n is no part of a mixture.
func (x *mixture) mixed(n *node) []*value {
	if n == nil || n.inPlace {
		return nil
	}
	if n.onlyRearranges() {
		return n.operands()
	}
	if !x.computes {
		return nil
	}
	if _, _, scales := scaling(n); scales || n.op == ref.Negative {
		return n.operands()
	}
	joins := n.op == ref.Concat || n.op == ref.Stack ||
		(n.op == ref.Add || n.op == ref.Subtract) && len(n.operands()) == 2
	if !joins && n.op != ref.Multiply && !n.isNorm() {
		return nil
	}
	switch mixed := slices.DeleteFunc(n.operands(), func(v *value) bool { return !x.leadsToProjection(v) }); {
	case joins && len(mixed) == len(n.operands()), n.op == ref.Multiply && len(mixed) == 1 && len(n.operands()) == 2,
		n.isNorm() && len(mixed) == 1 && mixed[0] == valueOf(n.args[0]):
		return mixed
	}
	return nil
}

func (x *mixture) leadsToProjection(v *value) bool {
	leads, isKnown := x.leads[v]
	if n := producer(v.arg()); !isKnown && n != nil && len(x.leads) < 4*mostMixed {
		x.leads[v] = false
		isProduct := func(v *value) bool { return producer(v.arg()) != nil && producer(v.arg()).projects() }
		leads = n.projects() || n.op == ref.Add && slices.ContainsFunc(n.operands(), isProduct) ||
			slices.ContainsFunc(x.mixed(n), x.leadsToProjection)
		x.leads[v] = leads
	}
	return leads
}

// collect adds the nodes that make v. It reports whether they have one source, and one norm at most.
func (x *mixture) collect(v *value, depth int) bool {
	v = origin(v.arg())
	n := producer(v.arg())
	mixed := x.mixed(n)
	switch {
	case mixed == nil || v == x.source:
		isFirst := x.source == nil || x.source == v
		x.source = v
		return isFirst
	case slices.Contains(x.nodes, n):
		return true
	case len(x.nodes)+depth > mostMixed ||
		slices.ContainsFunc(mixed, func(v *value) bool { return !x.collect(v, depth+1) }):
		return false
	case n.isNorm():
		if x.norm != nil {
			return false
		}
		x.norm = n
	case n.op == ref.Multiply && len(n.operands()) == 2:
		if table := n.operands()[1-slices.Index(n.operands(), mixed[0])]; !slices.Contains(x.tables, table) {
			x.tables = append(x.tables, table)
		}
	}
	x.nodes = append(x.nodes, n)
	return true
}

// rearranged matches views and casts of p, and binds them.
func rearranged(bound *mixture, p pattern) pattern { return mixtureOf(bound, false, p) }

func mixtureOf(bound *mixture, computes bool, p pattern) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		x, before := mixture{result: valueOf(a), computes: computes, leads: map[*value]bool{}}, len(m.covered)
		if x.result == nil || !x.collect(x.result, 0) {
			return m.fail("the heads are not made from one projection")
		}
		for _, n := range slices.Backward(x.nodes) {
			m.covered = append(m.covered, n)
		}
		if assume(bound, x, func() bool { return p(m, x.source.arg(), rest) }) {
			return true
		}
		m.covered = m.covered[:before]
		return false
	}
}

// key is the same for two mixtures that do the same, as those of a model's layers do.
func (x *mixture) key() []byte {
	names := map[*value]string{x.source: "source"}
	key := fmt.Append(nil, x.source.spec.Shape)
	for i, table := range x.tables {
		names[table] = fmt.Sprint(i, table.spec.Shape)
	}
	name := func(v *value) string { return names[v] + names[origin(v.arg())] }
	for i, n := range x.nodes {
		key = appendRecipe(key, n, nil, name)
		for j, v := range n.results {
			names[v] = fmt.Sprint(i, j)
		}
	}
	return append(key, name(x.result)...)
}

// An addend is an element of the source, perhaps times one of the tables and perhaps negated.
// Both are numbered from 1, the tables end to end, and the table's number is in the high bits.
type addend int64

const tableShift = 32

func (t addend) parts() (source, table, sign int) {
	sign = 1
	if t < 0 {
		t, sign = -t, -1
	}
	return int(t&(1<<tableShift-1)) - 1, int(t>>tableShift) - 1, sign
}

// symbols says that each element of a value is the sum of its addends, times a positive factor.
type symbols struct {
	addends []*autograd.Tensor
	factor  float64
	// isNormed says that the addends name the source's elements as the norm left them.
	isNormed, hasTables bool
}

// meaning is the symbols of a mixture's result, and the operand of its norm, on the host.
type meaning struct {
	addends   [][]addend
	factor    float64
	hasTables bool
	normed    []addend
}

// evaluate returns nil if the result is not one addend, or two that each have a table.
func (x *mixture) evaluate() *meaning {
	s := autograd.Default.Nest()
	s.Owning, s.Device = true, tensor.CPU
	defer s.Close()
	numbered := func(v *value, first int) *autograd.Tensor {
		return op.Reshape(s, op.Add(s, op.Arange(s, v.spec.Shape.Size()), first), v.spec.Shape)
	}
	read := func(t *autograd.Tensor) []addend {
		numbers := s.Read("compile", t)
		defer numbers.Release()
		return asAddends(tensor.ToSlice[int64](numbers))
	}
	tables, first := map[*value]*autograd.Tensor{}, 1
	for _, table := range x.tables {
		tables[table], first = op.Multiply(s, numbered(table, first), 1<<tableShift), first+table.spec.Shape.Size()
	}
	if max(first, x.source.spec.Shape.Size()) >= math.MaxInt32 {
		return nil
	}
	known := map[*value]symbols{x.source: {addends: []*autograd.Tensor{numbered(x.source, 1)}, factor: 1}}
	for _, n := range x.nodes {
		if !x.step(s, n, known, tables) {
			return nil
		}
	}
	result := known[origin(x.result.arg())]
	if result.hasTables != (len(result.addends) == 2) || result.isNormed != (x.norm != nil) {
		return nil
	}
	found := &meaning{factor: result.factor, hasTables: result.hasTables}
	for _, t := range result.addends {
		found.addends = append(found.addends, read(t))
	}
	if x.norm != nil {
		found.normed = read(known[origin(x.norm.args[0])].addends[0])
	}
	return found
}

func asAddends(numbers []int64) []addend {
	return unsafe.Slice((*addend)(unsafe.SliceData(numbers)), len(numbers))
}

// step finds the symbols of a node's results, if they have any.
func (x *mixture) step(s *autograd.Scope, n *node, known map[*value]symbols, tables map[*value]*autograd.Tensor) bool {
	mixed := x.mixed(n)
	of := func(v *value) symbols { return known[origin(v.arg())] }
	out := of(mixed[0])
	for _, v := range mixed {
		if other := of(v); other.factor != out.factor || other.isNormed != out.isNormed ||
			other.hasTables != out.hasTables || len(other.addends) != len(out.addends) {
			return false
		}
	}
	each := func(addends []*autograd.Tensor, change func(t *autograd.Tensor) *autograd.Tensor) (changed []*autograd.Tensor) {
		for _, t := range addends {
			changed = append(changed, op.BroadcastTo(s, change(t), n.results[0].spec.Shape))
		}
		return changed
	}
	times := func(sign float64) func(t *autograd.Tensor) *autograd.Tensor {
		return func(t *autograd.Tensor) *autograd.Tensor { return op.Multiply(s, t, int(math.Copysign(1, sign))) }
	}
	switch _, by, scales := scaling(n); {
	case n.op == ref.AsType:
	case scales:
		out.addends, out.factor = each(out.addends, times(by)), out.factor*math.Abs(by)
	case n.op == ref.Negative:
		out.addends = each(out.addends, times(-1))
	case n.isNorm():
		if out.factor != 1 || out.hasTables || len(out.addends) > 1 || len(n.attr("normalized_shape").Ints()) != 1 {
			return false
		}
		out.isNormed = true
	case n.op == ref.Multiply:
		if out.hasTables {
			return false
		}
		table := tables[n.operands()[1-slices.Index(n.operands(), mixed[0])]]
		out.hasTables, out.addends = true, each(out.addends, func(t *autograd.Tensor) *autograd.Tensor {
			return op.Add(s, t, op.Multiply(s, op.Sign(s, t), table))
		})
	case n.op == ref.Add || n.op == ref.Subtract:
		sign := map[bool]float64{true: 1, false: -1}[n.op == ref.Add]
		out.addends = append(each(out.addends, times(1)), each(of(mixed[1]).addends, times(sign))...)
		if len(out.addends) > 2 {
			return false
		}
	default:
		results := make([][]*autograd.Tensor, len(n.results))
		for i := range out.addends {
			operands := map[*value]any{}
			for _, v := range mixed {
				operands[v] = of(v).addends[i]
			}
			for j, t := range n.run(s, operands) {
				results[j] = append(results[j], t)
			}
		}
		for j, v := range n.results {
			out.addends = results[j]
			known[v] = out
		}
		return true
	}
	known[n.results[0]] = out
	return true
}
