package compile

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

// A pattern matches an argument by the dataflow that makes it, and then tries the
// rest of the match. If that fails it undoes what it bound and tries its other choices.
type pattern func(m *match, a bridge.Arg, rest func() bool) bool

// match is one attempt at one root.
type match struct {
	covered []*node
	// misses has the failure that came furthest, apart for each attention, since a
	// choice that strays into the layer before says nothing about this one.
	misses []miss
}

// miss is the reason for a failure, with the nodes covered by then.
type miss struct {
	reason    string
	reach     []*node
	attention *node
}

// current returns the miss that a failure now would compete with.
func (m *match) current() *miss {
	var attention *node
	if i := slices.IndexFunc(m.covered, (*node).attends); i >= 0 {
		attention = m.covered[i]
	}
	i := slices.IndexFunc(m.misses, func(old miss) bool { return old.attention == attention })
	if i < 0 {
		i = len(m.misses)
		m.misses = append(m.misses, miss{attention: attention})
	}
	return &m.misses[i]
}

func (m *match) fail(format string, args ...any) bool {
	if len(m.covered) > len(m.current().reach) {
		m.refuse(format, args...)
	}
	return false
}

// refuse is fail for a reason that says more than any before it.
func (m *match) refuse(format string, args ...any) bool {
	best := m.current()
	best.reason, best.reach = fmt.Sprintf(format, args...), slices.Clone(m.covered)
	return false
}

// cover counts n as part of the match while rest runs.
func (m *match) cover(n *node, rest func() bool) bool {
	m.covered = append(m.covered, n)
	if rest() {
		return true
	}
	m.covered = m.covered[:len(m.covered)-1]
	return false
}

// onlyMoves reports whether n gives its operand another layout on the same mesh. Patterns look through such nodes.
func (n *node) onlyMoves() bool {
	return n != nil && n.op == ref.Reshard && valueOf(n.args[0]).spec.Mesh.Equal(n.results[0].spec.Mesh)
}

// origin returns the value that an argument is, or nil if it is no tensor.
func origin(a bridge.Arg) *value {
	v := valueOf(a)
	for v != nil && v.node.onlyMoves() {
		v = valueOf(v.node.args[0])
	}
	return v
}

// producer returns the op that makes an argument in each call, or nil.
func producer(a bridge.Arg) *node {
	if v := origin(a); v != nil && !v.constant {
		return v.node
	}
	return nil
}

// is matches the result of an op whose first arguments match the operands.
func is(op *autograd.Op, operands ...pattern) pattern { return isNode(new(*node), op, operands...) }

// isNode is like is, and binds the node.
func isNode(bound **node, op *autograd.Op, operands ...pattern) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		n := producer(a)
		if n == nil {
			return m.fail("an argument or a weight stands where %s should", op.Name)
		}
		if n.op != op {
			return m.fail("%s stands where %s should", n.op.Name, op.Name)
		}
		return assume(bound, n, func() bool { return m.cover(n, func() bool { return m.all(operands, n.args, rest) }) })
	}
}

func (m *match) all(patterns []pattern, args []bridge.Arg, rest func() bool) bool {
	if len(patterns) == 0 {
		return rest()
	}
	return patterns[0](m, args[0], func() bool { return m.all(patterns[1:], args[1:], rest) })
}

// assume sets a variable while rest runs, and leaves it set if that succeeds.
func assume[T any](variable *T, value T, rest func() bool) bool {
	previous := *variable
	*variable = value
	if rest() {
		return true
	}
	*variable = previous
	return false
}

// either tries its choices in order.
func either(choices ...pattern) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		return slices.ContainsFunc(choices, func(choice pattern) bool { return choice(m, a, rest) })
	}
}

// commutes is is for two operands in either order. Either way, a is matched before b.
func commutes(op *autograd.Op, a, b pattern) pattern {
	return func(m *match, arg bridge.Arg, rest func() bool) bool {
		var n *node
		return isNode(&n, op)(m, arg, func() bool {
			return m.all([]pattern{a, b}, n.args, rest) ||
				m.all([]pattern{a, b}, []bridge.Arg{n.args[1], n.args[0]}, rest)
		})
	}
}

// bind matches any tensor the first time, and after that only the same one.
func bind(bound **value) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		v := origin(a)
		if v == nil || (*bound != nil && *bound != v) {
			return m.fail("two operands that should be one tensor are not")
		}
		return assume(bound, v, rest)
	}
}

// optional also matches None.
func optional(p pattern) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		if a.IsNone() {
			return rest()
		}
		return p(m, a, rest)
	}
}

// constantOf is bind for a tensor that is the same in every call.
func constantOf(bound **value) pattern {
	return provided(bind(bound), "a weight or a bias differs from call to call", func() bool {
		return (*bound).constant
	})
}

// number matches a scalar operand, and binds it.
func number(bound *float64) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		if !a.IsScalar() || a.Scalar.DType() == tensor.Bool {
			return m.fail("a tensor stands where a number should")
		}
		return assume(bound, a.Scalar.Float(), rest)
	}
}

// exactly matches one number.
func exactly(want float64) pattern {
	var got float64
	return provided(number(&got), fmt.Sprintf("a number is not %v", want), func() bool { return got == want })
}

// provided adds a condition, which is checked once p has matched. Its absence is reported as the problem.
func provided(p pattern, problem string, holds func() bool) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		return p(m, a, func() bool {
			if !holds() {
				// A condition says more than a wrong op that was met as far in.
				return len(m.covered) >= len(m.current().reach) && m.refuse("%s", problem)
			}
			return rest()
		})
	}
}

// setting assigns to a variable if p matches, to tell which choice that was.
func setting[T any](variable *T, value T, p pattern) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		return assume(variable, value, func() bool { return p(m, a, rest) })
	}
}

// alongLastAxis reports whether n's axis attribute is the last axis of its first operand, and no other.
func alongLastAxis(n *node) bool {
	axis, ndim := n.attr("axis"), valueOf(n.args[0]).spec.NDim()
	return !axis.IsNone() && (slices.Equal(axis.Ints(), []int{-1}) || slices.Equal(axis.Ints(), []int{ndim - 1}))
}

// apply returns a node for an op. A *value among the arguments stands for itself.
func apply(result *value, op *autograd.Op, args ...any) *node {
	return newNode(op, bridge.PackAll(args), result)
}

// cast matches p, cast to another dtype or not. See computesIn.
func cast(p pattern) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		n := producer(a)
		return n != nil && n.op == ref.AsType && is(ref.AsType, p)(m, a, rest) || p(m, a, rest)
	}
}

// computesIn reports whether the covered ops all give a float dtype, or else the float32 in which kernels compute that.
// One op that does their work then differs from them by that dtype's rounding at most.
func (m *match) computesIn(dtype tensor.DType) bool {
	return dtype.IsFloat() && !slices.ContainsFunc(m.covered, func(n *node) bool {
		return n.results[0].spec.DType != dtype && n.results[0].spec.DType != dtype.Compute()
	})
}

// inDTypeOf is p, for ops that compute in the dtype of their result. The other values must have it too, or be nil.
func inDTypeOf(root *value, p pattern, others ...**value) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		differs := func(v **value) bool { return *v != nil && (*v).spec.DType != root.spec.DType }
		return provided(p, "the dtype changes", func() bool {
			return m.computesIn(root.spec.DType) && !slices.ContainsFunc(others, differs)
		})(m, a, rest)
	}
}
