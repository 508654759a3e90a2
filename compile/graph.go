package compile

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

var (
	values   = dist.Internal(friend.Key{})
	settings = bridge.Internal(friend.Key{})
	tape     = autograd.Internal(friend.Key{})
)

// value is a tensor or a KVCache in a graph. It stands in a node's arguments as an Arg's Object.
type value struct {
	// spec is what the capture saw. It is nil for a cache, and for what a pass added.
	spec   *dist.Spec
	device tensor.Device
	// node is nil for an argument and for an external.
	node     *node
	external *autograd.Tensor
	// constant values depend on externals alone.
	constant, isCache bool
	// isSource marks the first value of a tensor that a training step finds.
	isSource bool
}

func (v *value) arg() bridge.Arg {
	if v == nil {
		return bridge.Arg{}
	}
	return bridge.Arg{Object: v}
}

func valueOf(a bridge.Arg) *value {
	v, _ := a.Object.(*value)
	return v
}

// node is one op. Its args have one entry for each parameter.
type node struct {
	op      *autograd.Op
	args    []bridge.Arg
	results []*value
	inPlace bool
	// layers describes a fused transformer.
	layers []layer
	// call is set in a training step, whose nodes are the ops that ran kernels, and inForward before its backward pass.
	call      *tap.Call
	inForward bool
}

// newNode fills in defaults, and makes n the producer of its results.
func newNode(op *autograd.Op, args []bridge.Arg, results ...*value) *node {
	n := &node{op: op, args: args, results: results}
	for i, p := range op.Params {
		if i == len(n.args) {
			n.args = append(n.args, p.Default)
		} else if _, unset := n.args[i].Object.(bridge.Default); unset {
			n.args[i] = p.Default
		}
	}
	constant := !n.hasEffects() && !slices.ContainsFunc(n.operands(), func(v *value) bool { return !v.constant })
	for _, v := range results {
		v.node, v.constant = n, constant
	}
	return n
}

func (n *node) attr(name string) bridge.Arg {
	signature := n.op.Signature()
	return n.args[signature.Find(name)]
}

// operands returns the values in n's arguments.
func (n *node) operands() (found []*value) {
	settings.MapArgs(n.args, func(a bridge.Arg) bridge.Arg {
		if v := valueOf(a); v != nil {
			found = append(found, v)
		}
		return a
	})
	return found
}

func (n *node) effects() autograd.Effects { return n.op.EffectsOf(n.args) }

// hasEffects reports whether n draws random numbers or uses a cache.
func (n *node) hasEffects() bool {
	switch n.op.Name {
	case "scaled_dot_product_attention":
		return n.attr("dropout_p").Scalar.Float() != 0
	case "dropout":
		return n.attr("training").Scalar.Bits() != 0 && n.attr("p").Scalar.Float() != 0
	}
	return slices.ContainsFunc(n.op.Params, func(p bridge.Param) bool { return p.Kind == bridge.KindGenerator }) ||
		slices.ContainsFunc(n.operands(), func(v *value) bool { return v.isCache })
}

// isShapedByData reports whether the elements of n's operands decide the shape of a result.
func (n *node) isShapedByData() bool {
	switch n.op.Name {
	case "nonzero", "unique_values", "unique_counts", "unique_inverse", "unique_all":
		return true
	case "repeat":
		return valueOf(n.attr("repeats")) != nil
	case "getitem":
		return slices.ContainsFunc(n.operands()[1:], func(v *value) bool { return v.spec.DType == tensor.Bool })
	}
	return false
}

// graph is a program in the order that it runs.
type graph struct {
	inputs, outputs []*value
	nodes           []*node
	externals       []*value
}

// users returns the nodes that read each value. A nil node stands for the caller.
func (g *graph) users() map[*value][]*node {
	users := map[*value][]*node{}
	for _, n := range g.nodes {
		for _, v := range n.operands() {
			users[v] = append(users[v], n)
		}
	}
	for _, v := range g.outputs {
		users[v] = append(users[v], nil)
	}
	return users
}

// substitute makes every reader of old read replacement.
func (g *graph) substitute(old, replacement *value) {
	for _, n := range g.nodes {
		if slices.Contains(n.operands(), old) {
			n.args = settings.MapArgs(n.args, func(a bridge.Arg) bridge.Arg {
				if valueOf(a) == old {
					return replacement.arg()
				}
				return a
			})
		}
	}
	for i, v := range g.outputs {
		if v == old {
			g.outputs[i] = replacement
		}
	}
}

// prune removes the nodes that have no effects and whose results nobody reads. It returns how many.
func (g *graph) prune() int {
	read, dead := map[*value]bool{}, map[*node]bool{}
	for _, v := range g.outputs {
		read[v] = true
	}
	for _, n := range slices.Backward(g.nodes) {
		if !n.hasEffects() && (n.call == nil || n.effects() == 0) && !slices.ContainsFunc(n.results, func(v *value) bool { return read[v] }) {
			dead[n] = true
			continue
		}
		for _, v := range n.operands() {
			read[v] = true
		}
	}
	g.nodes = slices.DeleteFunc(g.nodes, func(n *node) bool { return dead[n] })
	return len(dead)
}
