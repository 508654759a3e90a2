package compile

import (
	"regexp"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/op/ref"
)

var twoTerms = regexp.MustCompile(`^([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)$`)

// term is a tensor with a letter for each axis.
type term struct {
	*value
	letters string
}

// matrixProduct is an einsum that sums one letter, with each term's letters in the order that matmul has them.
type matrixProduct struct {
	left, right, result                term
	leftOrder, rightOrder, resultOrder string
}

// einsumAsMatMul spells an einsum as a matrix product among views, which is how the other patterns know it.
func einsumAsMatMul(root *value) (pattern, func() []*node) {
	var n *node
	var p matrixProduct
	found := provided(isNode(&n, ref.Einsum), "it is no matrix product", func() bool { return p.read(n) })
	return found, func() (nodes []*node) {
		arranged := func(t term, order string) *value {
			if t.letters == order {
				return t.value
			}
			v := &value{spec: t.specAs(order), device: t.device}
			nodes = append(nodes, apply(v, ref.PermuteDims, t.value, t.axes(order)))
			return v
		}
		left, right := arranged(p.left, p.leftOrder), arranged(p.right, p.rightOrder)
		if p.result.letters == p.resultOrder {
			return append(nodes, apply(root, ref.MatMul, left, right))
		}
		product := term{&value{spec: p.result.specAs(p.resultOrder), device: root.device}, p.resultOrder}
		return append(nodes, apply(product.value, ref.MatMul, left, right),
			apply(root, ref.PermuteDims, product.value, product.axes(p.result.letters)))
	}
}

// read reports whether n is a batch of matrix products, or rows times one matrix, and if so describes it.
func (p *matrixProduct) read(n *node) bool {
	letters := twoTerms.FindStringSubmatch(strings.Join(strings.Fields(n.attr("subscripts").Object.(string)), ""))
	operands, _ := n.attr("operands").Object.(bridge.List)
	if letters == nil || len(n.operands()) != 2 {
		return false
	}
	a, b := term{valueOf(operands[0]), letters[1]}, term{valueOf(operands[1]), letters[2]}
	result := term{n.results[0], letters[3]}
	shared := a.among(b.letters)
	for _, letter := range strings.Split(shared, "") {
		if a.spec.Shape[a.axes(letter)[0]] != b.spec.Shape[b.axes(letter)[0]] {
			return false
		}
	}
	batch, summed := result.among(shared), without(shared, result.letters)
	rows, columns := without(result.among(a.letters), batch), without(result.among(b.letters), batch)
	if strings.Index(result.letters, columns) < strings.Index(result.letters, rows) {
		a, b, rows, columns = b, a, columns, rows
	}
	*p = matrixProduct{a, b, result, batch + rows + summed, batch + summed + columns, batch + rows + columns}
	// A letter that is repeated, or that one term sums alone, makes a length differ.
	dtype := result.spec.DType
	return dtype.IsFloat() && a.spec.DType == dtype && b.spec.DType == dtype && len(summed) == 1 && len(columns) == 1 &&
		(len(rows) == 1 || len(rows) > 1 && batch == "") &&
		len(p.leftOrder) == len(a.letters) && len(p.rightOrder) == len(b.letters)
}

// among returns those of t's letters that are among others.
func (t term) among(others string) string { return without(t.letters, without(t.letters, others)) }

func without(letters, others string) string {
	isOther := func(letter byte) bool { return strings.IndexByte(others, letter) >= 0 }
	return string(slices.DeleteFunc([]byte(letters), isOther))
}

func (t term) axes(letters string) (axes []int) {
	for _, letter := range letters {
		axes = append(axes, strings.IndexRune(t.letters, letter))
	}
	return axes
}

// specAs returns t's spec with its axes in another order.
func (t term) specAs(order string) *dist.Spec {
	axes, shape, placements := t.axes(order), slices.Clone(t.spec.Shape), slices.Clone(t.spec.Placements)
	for i, axis := range axes {
		shape[i] = t.spec.Shape[axis]
	}
	for dim, p := range placements {
		if p.IsShard() {
			placements[dim] = dist.Shard(slices.Index(axes, p.Axis()))
		}
	}
	return dist.DenseSpec(t.spec.DType, shape).On(t.spec.Mesh, placements)
}
