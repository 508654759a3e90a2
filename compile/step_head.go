package compile

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/ops"
	"github.com/meshcast/meshcast/tensor"
)

var head = ops.Internal(friend.Key{}).HeadOps()

// Smaller logits are left as they are, since fusing them would change rounding and save little.
// A device's compiler does more with a few large products than with many blocks.
const leastFusedLogits, leastFusedLogitsOnADevice = 1 << 20, 1 << 28

// headLoss is a linear layer, the cross entropy of its result, and the gradients of both.
type headLoss struct {
	layer, sums, grad *node
	// grads has the nodes that give the gradients of the input, the weight and the bias,
	// by their places among HeadSums' operands.
	grads [4]*node
}

// fuseHeads has each large head compute its gradients with its loss, before backward, which then only scales them.
func fuseHeads(g *graph) (count int) {
	users := g.users()
	for _, n := range slices.Clone(g.nodes) {
		if h, found := findHeadLoss(n, users); found {
			h.fuse(g)
			count++
		}
	}
	g.prune()
	return count
}

// usersPastReshape returns the users of v, or of a reshape that is its only one, if they all take it first.
func usersPastReshape(v *value, users map[*value][]*node) []*node {
	if all := users[v]; len(all) == 1 && all[0] != nil && all[0].op == ref.Reshape {
		v = all[0].results[0]
	}
	if slices.ContainsFunc(users[v], func(n *node) bool { return n == nil || valueOf(n.args[0]) != v }) {
		return nil
	}
	return slices.Clone(users[v])
}

// take removes the first node with one of some ops from a list, and returns it or nil.
func take(nodes *[]*node, ops ...*autograd.Op) *node {
	i := slices.IndexFunc(*nodes, func(n *node) bool { return slices.Contains(ops, n.op) })
	if i < 0 {
		return nil
	}
	found := (*nodes)[i]
	*nodes = slices.Delete(*nodes, i, i+1)
	return found
}

func isLarge(logits *value) bool {
	if logits.device == tensor.CPU {
		return logits.spec.Shape.Size() >= leastFusedLogits
	}
	return logits.spec.Shape.Size() >= leastFusedLogitsOnADevice
}

func findHeadLoss(n *node, users map[*value][]*node) (h headLoss, found bool) {
	h.layer = n
	if n.op != ref.Linear && n.op != head.LinearIn || !isLarge(n.results[0]) {
		return h, false
	}
	x, weight, logits := valueOf(n.args[0]), valueOf(n.args[1]), n.results[0].spec
	readers := usersPastReshape(n.results[0], users)
	h.sums, h.grad = take(&readers, head.ClassSums), take(&readers, head.ClassSumsGrad)
	peak := take(&readers, ref.Max)
	if h.sums == nil || h.grad == nil || len(readers) > 0 ||
		h.sums.attr("summed").Scalar.Bits() == 0 || x.spec.DType != logits.DType ||
		valueOf(h.sums.args[0]).spec.Shape[valueOf(h.sums.args[0]).spec.NDim()-1] != weight.spec.Shape[0] {
		return h, false
	}
	if peak != nil &&
		slices.ContainsFunc(users[peak.results[0]], func(user *node) bool { return user != h.sums && user != h.grad }) {
		return h, false
	}
	readers = usersPastReshape(h.grad.results[0], users)
	ofInput := take(&readers, ref.Linear, head.LinearIn)
	ofWeight := take(&readers, ref.ContractRows, head.WideContractRows)
	ofBias := take(&readers, ref.SumTo)
	h.grads = [4]*node{0: ofInput, 1: ofWeight, 3: ofBias}
	if h.grads == [4]*node{} || len(readers) > 0 ||
		ofWeight != nil && valueOf(ofWeight.args[1]) != x ||
		ofBias != nil && (n.attr("bias").IsNone() || ofBias.results[0].spec.NDim() != 1) {
		return h, false
	}
	if ofInput == nil {
		return h, true
	}
	transpose := valueOf(ofInput.args[1]).node
	return h, transpose != nil && transpose.op == ref.MatrixTranspose && valueOf(transpose.args[0]) == weight
}

func (h headLoss) fuse(g *graph) {
	replace := func(old *node, with ...*node) {
		for _, n := range with {
			n.inForward = old.inForward
			n.call = &tap.Call{
				Op: n.op, Within: old.call.Within, Pins: make([]uint8, len(n.operands())),
				Consumes: n.op == head.Scale, Confined: old.call.Confined,
			}
		}
		at := slices.Index(g.nodes, old)
		g.nodes = slices.Replace(g.nodes, at, at+1, with...)
	}
	results, factor, wanted := []*value{h.sums.results[0]}, &value{}, []int{}
	for operand, n := range h.grads {
		if n == nil {
			continue
		}
		unscaled, scaled, result := &value{}, &value{}, n.results[0]
		results = append(results, unscaled)
		wanted = append(wanted, operand)
		if dtype := result.spec.DType; dtype.IsHalf() {
			replace(n, apply(scaled, head.Scale, unscaled, factor), apply(result, ref.CastGradient, scaled, dtype))
		} else {
			replace(n, apply(result, head.Scale, unscaled, factor))
		}
	}
	replace(h.grad, apply(factor, head.Factor, h.grad.attr("grad")))
	sums, layer := h.sums.attr, h.layer.attr
	fused := newNode(head.HeadSums, bridge.PackAll([]any{
		layer("input"), layer("weight"), sums("target"), layer("bias"), sums("weight"),
		sums("ignore_index"), sums("label_smoothing"), h.layer.results[0].spec.DType, wanted,
	}), results...)
	replace(h.sums, fused)
	// A weight that is sharded only to save memory must still look whole.
	copy(fused.call.Pins, h.layer.call.Pins[:2])
	if !layer("bias").IsNone() {
		fused.call.Pins[3] = h.layer.call.Pins[2]
	}
}
