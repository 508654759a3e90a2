package compile

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/ops"
	"github.com/meshcast/meshcast/tensor"
)

var (
	classSums, classSumsGrad = ops.Internal(friend.Key{}).ClassSums()
	headSums, scaleHeadGrad  = ops.Internal(friend.Key{}).HeadLoss()
)

// Smaller logits are left as they are, since fusing them would change rounding and save little.
const leastFusedLogits = 1 << 20

// headLoss is a linear layer, the cross entropy of its result, and the gradients of both.
type headLoss struct{ head, sums, grad, ofInput, ofWeight *node }

// fuseHeads has each large head compute its gradients with its loss, before backward, which then only scales them.
func fuseHeads(g *graph) (count int) {
	users := g.users()
	for _, n := range slices.Clone(g.nodes) {
		if h, found := findHeadLoss(n, users); found && h.staysLocal() {
			h.fuse(g)
			count++
		}
	}
	g.prune()
	return count
}

// pastReshape returns the result of a reshape that is v's only user, or else v.
func pastReshape(v *value, users map[*value][]*node) *value {
	if all := users[v]; len(all) == 1 && all[0] != nil && all[0].op == ref.Reshape {
		return all[0].results[0]
	}
	return v
}

// twoUsers returns v's users, if they are just two such ops that take it first.
func twoUsers(v *value, users map[*value][]*node, first, second *autograd.Op) (a, b *node) {
	find := func(op *autograd.Op) *node {
		i := slices.IndexFunc(users[v], func(n *node) bool { return n != nil && n.op == op && valueOf(n.args[0]) == v })
		if i < 0 || len(users[v]) != 2 {
			return nil
		}
		return users[v][i]
	}
	return find(first), find(second)
}

func findHeadLoss(n *node, users map[*value][]*node) (h headLoss, found bool) {
	if h.head = n; n.op != ref.Linear || valueOf(n.attr("bias")) != nil {
		return h, false
	}
	h.sums, h.grad = twoUsers(pastReshape(n.results[0], users), users, classSums, classSumsGrad)
	if h.sums == nil || h.grad == nil || valueOf(h.sums.attr("peak")) != nil || h.sums.attr("summed").Scalar.Bits() == 0 {
		return h, false
	}
	h.ofInput, h.ofWeight = twoUsers(pastReshape(h.grad.results[0], users), users, ref.Linear, ref.ContractRows)
	if h.ofInput == nil || h.ofWeight == nil || valueOf(h.ofWeight.args[1]) != valueOf(n.args[0]) {
		return h, false
	}
	transpose := valueOf(h.ofInput.args[1]).node
	return h, transpose != nil && transpose.op == ref.MatrixTranspose && valueOf(transpose.args[0]) == valueOf(n.args[1])
}

// staysLocal reports whether the head is large, on the CPU and in float32, and whether a rank has whole rows and all the weight.
func (h headLoss) staysLocal() bool {
	x, weight, logits := valueOf(h.head.args[0]), valueOf(h.head.args[1]), h.head.results[0]
	target, classWeight := valueOf(h.sums.attr("target")), valueOf(h.sums.attr("weight"))
	isCut := func(p dist.Placement) bool { return !p.IsReplicate() }
	for _, v := range []*value{x, weight, classWeight} {
		if v != nil && (v.device != tensor.CPU || v.spec.DType != tensor.Float32 || v != x && slices.ContainsFunc(v.spec.Placements, isCut)) {
			return false
		}
	}
	rows := x.spec.Shape[:x.spec.NDim()-1]
	if logits.spec.Shape.Size() < leastFusedLogits || x.spec.Shape.Size() == 0 || rows.Size() != target.spec.Shape.Size() || target.device != tensor.CPU ||
		!x.spec.Mesh.Equal(logits.spec.Mesh) || !slices.Equal(x.spec.Placements, target.spec.Placements) || !x.spec.SameLayout(h.ofInput.results[0].spec) {
		return false
	}
	// Any rank that has rows must be able to read the factor from its part of the sums' gradient.
	for dim, p := range valueOf(h.grad.attr("grad")).spec.Placements {
		if isCut(p) && p != h.sums.results[0].spec.Placements[dim] {
			return false
		}
	}
	// Where the logits were reshaped, only even cuts of the first axis keep each row on its rank.
	for _, p := range x.spec.Placements {
		if p.IsPartial() || p.IsShard() && !rows.Equal(target.spec.Shape) && (p.Axis() > 0 || !cutsEvenly(x.spec) || !cutsEvenly(target.spec)) {
			return false
		}
	}
	return true
}

func cutsEvenly(spec *dist.Spec) bool {
	pieces := 1
	for dim, p := range spec.Placements {
		if p.IsShard() {
			pieces *= spec.Mesh.Shape()[dim]
		}
	}
	return spec.Shape[0]%pieces == 0
}

func (h headLoss) fuse(g *graph) {
	replace := func(old, with *node) {
		with.inForward, with.call = old.inForward, &tap.Call{
			Op: with.op, Within: old.call.Within, Pins: make([]uint8, len(with.operands())), OnePass: with.op == scaleHeadGrad,
		}
		g.nodes[slices.Index(g.nodes, old)] = with
	}
	results := []*value{h.sums.results[0]}
	for _, n := range []*node{h.ofInput, h.ofWeight} {
		unscaled := &value{spec: n.results[0].spec}
		replace(n, newNode(scaleHeadGrad, []bridge.Arg{unscaled.arg(), h.grad.attr("grad")}, n.results[0]))
		results = append(results, unscaled)
	}
	sums := h.sums.attr
	args := []bridge.Arg{h.head.args[0], sums("target"), sums("weight"), h.head.args[1], sums("ignore_index"), sums("label_smoothing")}
	replace(h.sums, newNode(headSums, args, results...))
	g.nodes = slices.DeleteFunc(g.nodes, func(n *node) bool { return n == h.grad })
}
