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

// Spec makes a value a bridge.Tensor, as which an op's record is asked for its effects.
func (v *value) Spec() *dist.Spec { return v.spec }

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
	varies := func(v *value) bool { return !v.constant }
	const differ = autograd.Draws | autograd.WritesState | autograd.RunsUserCode
	constant := n.effects()&differ == 0 && !slices.ContainsFunc(n.operands(), varies)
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
func (n *node) operands() []*value { return appendValues(nil, n.args) }

func appendValues(found []*value, args []bridge.Arg) []*value {
	for _, a := range args {
		switch object := a.Object.(type) {
		case *value:
			found = append(found, object)
		case bridge.List:
			found = appendValues(found, object)
		case bridge.Slice:
			found = appendValues(found, object[:])
		}
	}
	return found
}

func (n *node) isConstant() bool { return len(n.results) > 0 && n.results[0].constant }

func (n *node) caches() []*value {
	return slices.DeleteFunc(n.operands(), func(v *value) bool { return !v.isCache })
}

func (n *node) usesCache() bool { return len(n.caches()) > 0 }

func (n *node) effects() autograd.Effects { return n.op.EffectsOf(n.args) }

// isNeeded reports whether a replay must run n: for a result, or to draw, write or raise as the eager call does.
func (n *node) isNeeded(isRead func(*value) bool) bool {
	return slices.ContainsFunc(n.results, isRead) || n.effects() != 0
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

// prune removes the nodes that are not needed. It returns how many.
func (g *graph) prune() int {
	read, dead := map[*value]bool{}, map[*node]bool{}
	for _, v := range g.outputs {
		read[v] = true
	}
	for _, n := range slices.Backward(g.nodes) {
		if !n.isNeeded(func(v *value) bool { return read[v] }) {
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
