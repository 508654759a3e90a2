package compile

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

// A function sees lengths as plain integers and may branch on them, so nothing can be assumed of a length
// until the function has run at it. If it then applies a program's ops, that program serves the length too.

const (
	// maxVariantBytes bounds a program's variants. The one that ran longest ago makes room.
	maxVariantBytes = 16 << 20
	// These estimate the memory of a node with its results, and of one argument.
	nodeBytes, argBytes = 512, 32
)

// variant has what differs in a program for inputs of other shapes. Nothing differs in a nil one.
type variant struct {
	label  string
	serial uint64
	args   map[*node][]bridge.Arg
	shapes map[*value]tensor.Shape
	// leaves has what stands for some of the externals and constants. It holds the externals.
	leaves map[*value]constant
	bytes  int
	// used is the program's clock when it last ran.
	used uint64
}

func (v *variant) name() uint64 {
	if v == nil {
		return 0
	}
	return v.serial
}

func (v *variant) argsOf(n *node) []bridge.Arg {
	if v != nil && v.args[n] != nil {
		return v.args[n]
	}
	return n.args
}

func (v *variant) shapeOf(result *value) tensor.Shape {
	if v != nil && v.shapes[result] != nil {
		return v.shapes[result]
	}
	return result.spec.Shape
}

func (v *variant) leafFor(c constant) constant {
	if v != nil && v.leaves[c.value].value != nil {
		return v.leaves[c.value]
	}
	return c
}

func (v *variant) externalFor(external *value) *value {
	return v.leafFor(constant{value: external}).value
}

func (v *variant) release() {
	for _, leaf := range v.leaves {
		leaf.external.Release()
	}
}

// hasAttention tells a transformer, which meets many lengths, from a function whose shapes are few.
func (g *graph) hasAttention() bool {
	return slices.ContainsFunc(g.nodes, func(n *node) bool {
		if n.op == ref.MatMul {
			weights := producer(n.args[0])
			return weights != nil && weights.op == ref.Softmax
		}
		return n.op == fused.Transformer || n.attends() && n.op != ref.Softmax
	})
}

// comparison pairs the values of a fresh program with those of a kept one.
type comparison struct {
	*variant
	kept    map[*value]*value
	counted map[*node]bool
}

// variantFor returns what makes p do just as a fresh program does, or nil if their ops, dataflow or layouts differ.
// The variant does not hold its externals yet.
func (p *program) variantFor(fresh *program) *variant {
	if len(p.nodes) != len(fresh.nodes) || len(p.inputs) != len(fresh.inputs) || len(p.ahead) != len(fresh.ahead) ||
		len(p.externals) != len(fresh.externals) || len(p.gradsRead)+len(fresh.gradsRead) > 0 {
		return nil
	}
	c := &comparison{kept: map[*value]*value{}, counted: map[*node]bool{}, variant: &variant{
		label: fresh.label, serial: tape.NewOwner(), bytes: nodeBytes + len(fresh.shapes) + len(fresh.label),
		args: map[*node][]bridge.Arg{}, shapes: map[*value]tensor.Shape{}, leaves: map[*value]constant{},
	}}
	for i, input := range fresh.inputs {
		c.kept[input] = p.inputs[i]
	}
	for i, external := range fresh.externals {
		c.pairExternals(p.externals[i], external)
	}
	for i, ahead := range fresh.ahead {
		if !c.pairConstants(p.ahead[i], ahead) {
			return nil
		}
	}
	for i, n := range fresh.nodes {
		if !c.pairNodes(p.nodes[i], n) {
			return nil
		}
	}
	if !slices.EqualFunc(p.outputs, fresh.outputs, c.arePaired) || c.bytes > maxVariantBytes {
		return nil
	}
	return c.variant
}

func (c *comparison) arePaired(kept, fresh *value) bool { return c.kept[fresh] == kept }

func (c *comparison) pairExternals(kept, fresh *value) {
	c.kept[fresh] = kept
	if kept.external != fresh.external || !kept.spec.Equal(fresh.spec) || kept.device != fresh.device {
		c.leaves[kept] = constant{value: fresh}
		c.bytes += nodeBytes + fresh.spec.Bytes()
	}
}

// pairConstants refuses other weights, since a variant's constants are computed again when it takes its turn.
func (c *comparison) pairConstants(kept, fresh constant) bool {
	c.kept[fresh.value] = kept.value
	if kept.digest == fresh.digest {
		return true
	}
	c.leaves[kept.value] = fresh
	c.countRecipe(fresh.node)
	return !fresh.isWeight()
}

func (c *comparison) countRecipe(n *node) {
	if n == nil || c.counted[n] {
		return
	}
	c.counted[n] = true
	c.bytes += nodeBytes + bytesOfArgs(n.args)
	for _, operand := range n.operands() {
		c.countRecipe(operand.node)
	}
}

func (c *comparison) pairNodes(kept, fresh *node) bool {
	if kept.op != fresh.op || kept.inPlace != fresh.inPlace ||
		!slices.EqualFunc(kept.results, fresh.results, areAlike) ||
		!slices.EqualFunc(kept.operands(), fresh.operands(), c.arePaired) {
		return false
	}
	args := settings.MapArgs(fresh.args, func(a bridge.Arg) bridge.Arg {
		if operand := valueOf(a); operand != nil {
			return c.kept[operand].arg()
		}
		return a
	})
	if !slices.EqualFunc(kept.args, args, isSameArg) {
		c.args[kept] = args
		c.bytes += bytesOfArgs(args) + len(fresh.layers)*nodeBytes
	}
	for i, result := range fresh.results {
		old := kept.results[i]
		c.kept[result] = old
		if result.spec != nil && !result.spec.Shape.Equal(old.spec.Shape) {
			c.shapes[old] = result.spec.Shape
			c.bytes += 3 * argBytes
		}
	}
	return true
}

// areAlike reports whether two results differ in their lengths at most.
func areAlike(a, b *value) bool {
	if a.spec == nil || b.spec == nil {
		return a.spec == b.spec
	}
	return a.device == b.device && a.spec.DType == b.spec.DType && a.spec.NDim() == b.spec.NDim() &&
		a.spec.SameLayout(b.spec)
}

func isSameArg(a, b bridge.Arg) bool {
	switch object := a.Object.(type) {
	case bridge.List:
		other, ok := b.Object.(bridge.List)
		return ok && slices.EqualFunc(object, other, isSameArg)
	case bridge.Dict:
		other, ok := b.Object.(bridge.Dict)
		return ok && slices.EqualFunc(object, other, isSameArg)
	case *fused.Stack:
		// A layer may have a NaN, which is not equal to itself.
		other, ok := b.Object.(*fused.Stack)
		return ok && fmt.Sprint(object.Layers) == fmt.Sprint(other.Layers)
	default:
		return a == b
	}
}

func bytesOfArgs(args []bridge.Arg) (bytes int) {
	for _, a := range args {
		items, _ := a.Object.(bridge.List)
		bytes += argBytes + bytesOfArgs(items)
	}
	return bytes
}

// add has p serve inputs of other shapes.
func (p *program) add(shapes string, v *variant) {
	if p.variants == nil {
		p.variants = map[string]*variant{}
	}
	for _, leaf := range v.leaves {
		if leaf.external != nil {
			leaf.external.Retain()
		}
	}
	for p.variantBytes+v.bytes > maxVariantBytes {
		p.drop(p.oldestVariant())
	}
	p.variants[shapes], p.variantBytes = v, p.variantBytes+v.bytes
}

func (p *program) oldestVariant() (oldest string) {
	for shapes, v := range p.variants {
		if other := p.variants[oldest]; other == nil || v.used < other.used {
			oldest = shapes
		}
	}
	return oldest
}

// drop removes the variant for some shapes, if there is one.
func (p *program) drop(shapes string) {
	v := p.variants[shapes]
	if v == nil {
		return
	}
	v.release()
	delete(p.variants, shapes)
	p.variantBytes -= v.bytes
	if p.last == v {
		p.last = nil
	}
}
