package weight

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// Blocks are formed on the global weight, and a shard has whole ones. So the weights are the same on every mesh.

var tape = autograd.Internal(friend.Key{})

var codings = map[string]kernel.Coding{"int8": kernel.Int8, "int4": kernel.Int4}

// KindOfTiedTable returns the kind for a table that is also a head, in a model of the given kind.
// Such a weight loses far more at 4 bits than its size saves.
func KindOfTiedTable(kind string) string {
	if kind == "int4" {
		return "int8"
	}
	return kind
}

// coded adds the parameters that say what weight some blocks stand for.
func coded(params ...bridge.Param) []bridge.Param {
	return append(params, bridge.Param{Name: "width", Kind: bridge.KindInt}, bridge.Param{
		Name: "dtype", Kind: bridge.KindDType,
	})
}

// AreBlocksOf reports whether a tensor can be the blocks of a matrix.
func AreBlocksOf(blocks *dist.Spec, rows, width int) bool {
	return blocks.DType == tensor.Uint8 && blocks.NDim() == 3 && setFor(blocks.Shape[2]) != nil &&
		blocks.Shape[:2].Equal(tensor.Shape{rows, parallel.CeilDiv(width, kernel.BlockWidth)})
}

func requireBlocks(d *autograd.Def, operand int) (width int, dtype tensor.DType) {
	blocks, width, dtype := d.In(operand), d.Shape("width")[0], d.DType("dtype", 0)
	if blocks.DType != tensor.Uint8 || !dtype.IsFloat() {
		fault.Raise(fault.Type, "blocks must be uint8 and dtype floating-point, got %v and %v", blocks.DType, dtype)
	}
	if blocks.NDim() == 0 || !AreBlocksOf(blocks, blocks.Shape[0], width) {
		fault.Raise(fault.Value, "blocks of shape %v are not those of a weight that is %d wide", blocks.Shape, width)
	}
	return width, dtype
}

func apply(c *autograd.Call, record *autograd.Op, args ...any) *autograd.Tensor {
	return c.Apply(nil, record, bridge.PackAll(args))[0]
}

// inBlocks cuts the last axis of t into blocks, and pads the last with zeros.
func inBlocks(c *autograd.Call, t *autograd.Tensor) *autograd.Tensor {
	shape, last := t.Spec().Shape, t.Spec().NDim()-1
	blocks := parallel.CeilDiv(shape[last], kernel.BlockWidth)
	if lacking := blocks*kernel.BlockWidth - shape[last]; lacking > 0 {
		zeros := c.Uniform(dist.DenseSpec(t.Spec().DType, shape.With(last, lacking)), 0)
		t = op.Concat(c, []*autograd.Tensor{t, zeros}, op.WithAxis(last))
	}
	return op.Reshape(c, t, append(shape.With(last, blocks), kernel.BlockWidth))
}

// weightsOf returns the weights of blocks with any leading axes.
func weightsOf(c *autograd.Call, blocks *autograd.Tensor, width int, dtype tensor.DType) *autograd.Tensor {
	shape, last := blocks.Spec().Shape, blocks.Spec().NDim()-2
	t := op.Reshape(c, apply(c, decode, blocks, dtype), shape[:last+1].With(last, shape[last]*kernel.BlockWidth))
	if width%kernel.BlockWidth != 0 {
		t = op.Narrow(c, t, last, 0, width)
	}
	return t
}

// Quantize returns the blocks of a weight, sharded along the same axes.
var Quantize = &autograd.Op{
	Name: "quantize", Params: []bridge.Param{{Name: "weight"}, {Name: "kind", Kind: bridge.KindString}},
	Define: func(d *autograd.Def) {
		weight, kind := d.In(0), d.Choice("kind", "int8", "int4")
		if !weight.DType.IsFloat() {
			fault.Raise(fault.Type, "weight must have a floating-point dtype, got %v", weight.DType)
		}
		if weight.NDim() != 2 {
			fault.Raise(fault.Value, "weight must be a matrix, got shape %v", weight.Shape)
		}
		d.Expand(func(c *autograd.Call) *autograd.Tensor {
			t := inBlocks(c, op.Detach(c, c.Tensor(0)))
			return apply(c, encode, c.MoveLike(t, t.Spec().On(weight.Mesh, weight.Placements.Reduced())), kind)
		})
	},
}

// Dequantize returns the weight that blocks stand for.
var Dequantize = &autograd.Op{
	Name: "dequantize", Params: coded(bridge.Param{Name: "blocks"}),
	Define: func(d *autograd.Def) {
		width, dtype := requireBlocks(d, 0)
		blocks := d.In(0)
		d.Expand(func(c *autograd.Call) *autograd.Tensor {
			t := weightsOf(c, c.Tensor(0), width, dtype)
			return c.MoveLike(t, t.Spec().On(blocks.Mesh, matrixPlacements(blocks.Placements)))
		})
	},
}

func matrixPlacements(ofBlocks dist.Placements) dist.Placements {
	placements := slices.Clone(ofBlocks.Reduced())
	for dim, p := range placements {
		if p == dist.Shard(2) {
			placements[dim] = dist.Replicate()
		}
	}
	return placements
}

// Embedding is the op embedding for a quantised table.
var Embedding = &autograd.Op{
	Name: "quantized_embedding", Params: coded(bridge.Param{Name: "input"}, bridge.Param{Name: "blocks"}),
	Effects: autograd.MayRaise.Always,
	Define: func(d *autograd.Def) {
		width, dtype := requireBlocks(d, 1)
		d.Expand(func(c *autograd.Call) *autograd.Tensor {
			return weightsOf(c, op.EmbeddingCodes(c, c.Tensor(0), c.Tensor(1)), width, dtype)
		})
	},
}

// Linear is the op linear for a quantised weight, which gets no gradient.
var Linear = &autograd.Op{
	Name: "quantized_linear",
	Params: coded(bridge.Param{Name: "input"}, bridge.Param{Name: "blocks"}, bridge.Param{
		Name: "bias", Nullable: true,
	}),
	Define: func(d *autograd.Def) {
		width, dtype := requireBlocks(d, 1)
		x, outputs, bias := d.In(0), d.In(1).Shape[:1], d.In(2)
		if !x.DType.IsFloat() {
			fault.Raise(fault.Type, "input must have a floating-point dtype, got %v; cast it with astype", x.DType)
		}
		if x.NDim() == 0 || x.Shape[x.NDim()-1] != width {
			fault.Raise(fault.Value, "input must have a last axis of %d for the weight, got shape %v", width, x.Shape)
		}
		dtype, _ = tensor.Promote(dtype, x.DType)
		if bias != nil {
			dtype, _ = tensor.Promote(dtype, bias.DType)
			if !bias.Shape.Equal(outputs) {
				fault.Raise(fault.Value, "bias must have shape %v, got %v", outputs, bias.Shape)
			}
		}
		d.Expand(func(c *autograd.Call) *autograd.Tensor {
			x := inBlocks(c, c.Tensor(0))
			y := apply(c, blockProduct, c.MoveLike(x, layoutToMeet(x.Spec(), c.Tensor(1).Spec())), c.Tensor(1), dtype)
			if bias != nil {
				y = op.Add(c, y, c.Tensor(2))
			}
			return op.AsType(c, y, dtype)
		})
	},
}

// layoutToMeet returns the layout of an input in blocks with which the weight stays where it is.
func layoutToMeet(x, blocks *dist.Spec) *dist.Spec {
	placements := slices.Clone(x.Placements.Reduced())
	for dim, p := range placements {
		switch cut := blocks.Placements[dim]; {
		case cut == dist.Shard(1):
			placements[dim] = dist.Shard(x.NDim() - 2)
		case cut.IsShard() || p.IsShard() && p.Axis() >= x.NDim()-2:
			placements[dim] = dist.Replicate()
		}
	}
	return x.On(x.Mesh, placements)
}

// blockProduct takes its input in blocks, and gives float32. A device multiplies in the dtype.
var blockProduct = &autograd.Op{
	Name:   "block_product",
	Params: []bridge.Param{{Name: "input"}, {Name: "blocks"}, {Name: "dtype", Kind: bridge.KindDType}},
	Define: func(d *autograd.Def) {
		x, blocks, dtype := d.In(0), d.In(1).Shape, d.DType("dtype", 0)
		last := x.NDim() - 2
		shape, depth := x.Shape[:last+1].With(last, blocks[0]), x.Shape[last:].Size()
		d.Out(tensor.Float32, shape)
		in := [][]int{append(autograd.Sequence(last), last+1, dist.Whole), {last, last + 1, dist.Whole}}
		d.Labels(in, autograd.Sequence(last+1))
		d.Work(shape.Size()*(depth/16) + blocks.Size())
		tape.SetFLOPs(d, 2*float64(shape.Size())*float64(depth))
		asRows := func(shape tensor.Shape) tensor.Shape {
			return tensor.Shape{shape[:last].Size(), shape[last:].Size()}
		}
		d.Kernel(func(l *dist.Local) {
			rows := l.Reshape(l.Cast(l.In[0], tensor.Float32), asRows(l.In[0].Shape()))
			l.Out[0] = l.Reshape(Products(l.Stream, rows, Term{Weight: l.In[1]})[0], l.OutBox(0).Shape())
		})
		form.SetOne(d, func(l form.Local) *prim.Node {
			rows := l.Node(0).Reshape(asRows(l.In[0].Shape())...)
			return ProductForm(rows, l.Node(1), nil, prim.DType(dtype)).Reshape(l.OutBox(0).Shape()...)
		})
		d.Grad(0, autograd.UsesIn(1), func(c *autograd.Call) *autograd.Tensor {
			weights := weightsOf(c, c.Tensor(1), depth, tensor.Float32)
			return op.Reshape(c, op.Linear(c, c.Grad, op.MatrixTranspose(c, weights)), x.Shape)
		})
	},
}

// encode has no form: the search for each scale gives the same bits everywhere only on the host.
var encode = &autograd.Op{
	Name: "encode_blocks", Params: []bridge.Param{{Name: "weights"}, {Name: "kind", Kind: bridge.KindString}},
	Define: func(d *autograd.Def) {
		size, labels := codings[d.Choice("kind", "int8", "int4")].Bytes(), []int{0, 1, dist.Whole}
		d.Out(tensor.Uint8, d.In(0).Shape.With(2, size))
		d.Labels([][]int{labels}, labels)
		d.Work(8 * d.In(0).Shape.Size())
		d.Kernel(func(l *dist.Local) {
			out, width := l.NewOut(0), l.In[0].Shape()[1:].Size()
			l.ForRange(out.Shape()[0], width/2, func(first, stop int) {
				own := l.Fork()
				defer own.Close()
				rows := own.Reshape(l.In[0].Slice(0, first, stop-first, 1), tensor.Shape{stop - first, width})
				Encode(own, out.Slice(0, first, stop-first, 1), rows)
			})
		})
	},
}

// Encode fills contiguous blocks from a matrix.
func Encode(s *tensor.Stream, blocks, matrix tensor.Dense) {
	const step = kernel.FitBlocks * kernel.BlockWidth
	shape := tensor.Shape{blocks.Shape()[0], blocks.Shape()[1] * kernel.BlockWidth}
	if !matrix.Shape().Equal(shape) {
		padded := s.Zeros(tensor.Float32, shape)
		s.Copy(padded.Slice(1, 0, matrix.Shape()[1], 1), matrix)
		matrix = padded
	}
	var q kernel.Quantizer
	set := setFor(blocks.Shape()[2])
	out := tensor.Data[byte](blocks)
	weights := tensor.Data[float32](s.Contiguous(s.Cast(matrix, tensor.Float32)))
	for i := 0; i < len(weights); i += step {
		q.Quantize(set, out[i/kernel.BlockWidth*set.Bytes():], weights[i:min(i+step, len(weights))])
	}
}

var decode = &autograd.Op{
	Name: "decode_blocks", Params: []bridge.Param{{Name: "blocks"}, {Name: "dtype", Kind: bridge.KindDType}},
	Define: func(d *autograd.Def) {
		shape, dtype := d.In(0).Shape, d.DType("dtype", 0)
		last := len(shape) - 1
		labels, size := append(autograd.Sequence(last), dist.Whole), shape[last]
		d.Out(dtype, shape.With(last, kernel.BlockWidth))
		d.Labels([][]int{labels}, labels)
		d.Kernel(func(l *dist.Local) {
			out, blocks := l.New(tensor.Float32, l.OutBox(0).Shape()), tensor.Data[byte](l.Contiguous(l.In[0]))
			l.ForRange(len(blocks)/size, kernel.BlockWidth, func(first, stop int) {
				setFor(size).
					Dequantize(tensor.Data[float32](out)[first*kernel.BlockWidth:], blocks[first*size:stop*size])
			})
			l.Out[0] = l.Cast(out, dtype)
		})
		form.SetOne(d, func(l form.Local) *prim.Node { return decoded(l.Node(0)) })
	},
}
