package stablehlo

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/meshcast/meshcast/internal/prim"
)

// step writes one primitive.
func (w *writer) step(n *prim.Node) value {
	in := w.valuesOf(n.Operands)
	with := func(op, format string, args ...any) value {
		return w.emit(op, n.Type, "{"+fmt.Sprintf(format, args...)+"}", in...)
	}
	switch n.Op {
	case prim.Constant:
		return w.constant(n.DType, n.Attributes[0])
	case prim.Iota:
		return with("iota", "iota_dimension = %d : i64", n.Attributes[0])
	case prim.Equal, prim.NotEqual, prim.Less, prim.LessEqual:
		return with("compare", "comparison_direction = #stablehlo<comparison_direction %s>, "+
			"compare_type = #stablehlo<comparison_type %s>", directions[n.Op], comparisonType(n.Operands[0].DType))
	case prim.Transpose:
		return with("transpose", "permutation = %s", array(n.Attributes))
	case prim.Broadcast:
		return with("broadcast_in_dim", "broadcast_dimensions = %s", array(n.Attributes))
	case prim.Reverse:
		return with("reverse", "dimensions = %s", array(n.Attributes))
	case prim.Concat:
		return with("concatenate", "dimension = %d : i64", n.Attributes[0])
	case prim.Slice:
		if len(in) == 1 {
			return w.slice(in[0], n.Type, n.Attributes)
		}
		in = append(in[:1], w.corner(n)...)
		return with("dynamic_slice", "slice_sizes = %s", array(n.Shape))
	case prim.Update:
		return w.emit("dynamic_update_slice", n.Type, "", append(in[:2], w.corner(n)...)...)
	case prim.Reduce:
		body := combiner(plainName(prim.Op(n.Attributes[0]), n.DType), n.DType)
		return w.emit("reduce", n.Type, fmt.Sprintf("%s {dimensions = %s}", body, array(n.Attributes[1:])), in...)
	case prim.Product:
		last, precision := len(n.Shape)-1, precisions[n.Attributes[0]]
		return with("dot_general", "dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [%s], "+
			"rhs_batching_dimensions = [%[1]s], lhs_contracting_dimensions = [%d], rhs_contracting_dimensions = [%d]>, "+
			"precision_config = [#stablehlo<precision %s>, #stablehlo<precision %[4]s>]",
			axes(0, last-1), last, last-1, precision)
	case prim.Convolution:
		a := n.Attributes
		return with("convolution", "dimension_numbers = #stablehlo.conv<[b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1]>, "+
			"precision_config = [#stablehlo<precision %s>, #stablehlo<precision %[1]s>], "+
			"batch_group_count = 1 : i64, feature_group_count = %d : i64, window_strides = %s, lhs_dilation = %s, "+
			"rhs_dilation = %s, padding = dense<[[%s], [%s]]> : tensor<2x2xi64>",
			precisions[a[0]], a[1], array(a[2:4]), array(a[4:6]), array(a[6:8]), list(a[8:10]), list(a[10:]))
	case prim.Flash:
		return w.flash(n)
	case prim.Take:
		return with("gather", "dimension_numbers = #stablehlo.gather<offset_dims = [%s], collapsed_slice_dims = [0], "+
			"start_index_map = [0], index_vector_dim = 1>, slice_sizes = %s",
			axes(1, len(n.Shape)), array(slices.Concat([]int{1}, n.Shape[1:])))
	case prim.Put, prim.AddAt:
		return w.scatter(n, in)
	case prim.ArgSort:
		return w.argSort(n, in)
	case prim.Checked, prim.Placed:
		return in[0]
	default:
		return w.emit(plainName(n.Op, n.DType), n.Type, "", in...)
	}
}

// By default, a GPU rounds float32 operands to TF32.
var precisions = [...]string{"HIGHEST", "DEFAULT"}

// comparisonType is optional, but without it XLA compares two constants as unsigned.
func comparisonType(dtype prim.DType) string {
	switch {
	case dtype.IsFloat():
		return "FLOAT"
	case dtype.IsSigned():
		return "SIGNED"
	default:
		return "UNSIGNED"
	}
}

func plainName(op prim.Op, dtype prim.DType) string {
	switch {
	case op == prim.ShiftRight && dtype.IsSigned():
		return "shift_right_arithmetic"
	case dtype == prim.Bool && (op == prim.Add || op == prim.Maximum):
		return "or"
	case dtype == prim.Bool && (op == prim.Multiply || op == prim.Minimum):
		return "and"
	default:
		return plainOps[op]
	}
}

func axes(first, stop int) string {
	var all []int
	for axis := first; axis < stop; axis++ {
		all = append(all, axis)
	}
	return list(all)
}

// constant spells floats by their bits, so that nothing is rounded and NaN needs no name.
func (w *writer) constant(dtype prim.DType, bits int) value {
	literal, t := strconv.FormatUint(uint64(bits), 10), prim.Type{DType: dtype}
	switch spare := 64 - 8*dtype.Size(); {
	case dtype == prim.Bool:
		literal = strconv.FormatBool(bits != 0)
	case dtype.IsFloat():
		literal = fmt.Sprintf("0x%0*X", 2*dtype.Size(), uint64(bits))
	case dtype.IsSigned():
		literal = strconv.Itoa(bits << spare >> spare)
	}
	return w.emit("constant", t, fmt.Sprintf("{value = dense<%s> : %s}", literal, spell(t)))
}

// corner returns where the block of a Slice or an Update starts on each axis.
func (w *writer) corner(n *prim.Node) (starts []value) {
	for _, start := range n.Attributes {
		if start == prim.RunTime {
			starts = append(starts, w.values[n.Operands[len(n.Operands)-1]])
		} else {
			starts = append(starts, w.constant(prim.Int64, start))
		}
	}
	return starts
}

func (w *writer) slice(whole value, t prim.Type, corner []int) value {
	limits := slices.Clone(corner)
	for axis, n := range t.Shape {
		limits[axis] += n
	}
	strides := slices.Repeat([]int{1}, len(corner))
	details := fmt.Sprintf("{start_indices = %s, limit_indices = %s, strides = %s}",
		array(corner), array(limits), array(strides))
	return w.emit("slice", t, details, whole)
}

// combiner returns a region that combines two elements with an op, or with none, keeps the second.
func combiner(op string, dtype prim.DType) string {
	element := spell(prim.Type{DType: dtype})
	body := fmt.Sprintf("stablehlo.return %%b : %s", element)
	if op != "" {
		body = fmt.Sprintf("%%c = stablehlo.%s %%a, %%b : %s\nstablehlo.return %%c : %[2]s", op, element)
	}
	return fmt.Sprintf("({\n^bb0(%%a: %s, %%b: %[1]s):\n%s\n})", element, body)
}

func (w *writer) scatter(n *prim.Node, in []value) value {
	body := combiner("", n.DType)
	if n.Op == prim.AddAt {
		body = combiner("add", n.DType)
	}
	details := fmt.Sprintf("%s {scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [%s], "+
		"inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}",
		body, axes(1, len(n.Shape)))
	return w.emit("scatter", n.Type, details, in...)
}

// argSort sorts the keys with their positions, and returns the second of the two results.
func (w *writer) argSort(n *prim.Node, in []value) value {
	key, both := spell(prim.Type{DType: n.Operands[0].DType}), w.fresh(n.Type)
	names, types := columns(in)
	fmt.Fprintf(&w.Builder,
		"%s:2 = \"stablehlo.sort\"(%s) ({\n^bb0(%%a: %s, %%b: %[3]s, %%i: tensor<i64>, %%j: tensor<i64>):\n"+
			"%%c = stablehlo.compare LT, %%a, %%b : (%[3]s, %[3]s) -> tensor<i1>\nstablehlo.return %%c : tensor<i1>\n"+
			"}) {dimension = %d : i64, is_stable = true} : (%s) -> (%[5]s)\n",
		both.name, names, key, n.Attributes[0], types)
	return value{both.name + "#1", both.spelled}
}
