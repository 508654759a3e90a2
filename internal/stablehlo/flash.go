package stablehlo

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/internal/prim"
)

// flash writes a Flash node: as a call of cuDNN for a GPU, and for any other target as what that means.
func (w *writer) flash(n *prim.Node) value {
	if !w.gpu {
		return w.derived(n.WithoutFlash())
	}
	query, key := n.Operands[0].Type, n.Operands[1].Type
	in := make([]value, len(n.Operands))
	for i, operand := range n.Operands {
		in[i] = w.byToken(w.values[operand], operand.Type)
	}
	// The gradient repeats the forward call for its row statistics. Within one program, XLA makes that call once.
	statistics := prim.Type{DType: prim.Float32, Shape: query.Shape[:3]}
	forward := w.cudnn("Softmax", flashConfig(n, forwardProducts), in[:3], query, statistics)
	if len(in) == 3 {
		return forward[0]
	}
	in = slices.Concat(in[:3], []value{forward[1], in[3], w.byToken(forward[0], query)})
	return w.cudnn("SoftmaxBackward", flashConfig(n, backwardProducts), in, query, key, key)[n.FlashCall().Result]
}

// derived writes a node that is not in the program, after all that it needs.
func (w *writer) derived(n *prim.Node) value {
	if _, written := w.values[n]; !written {
		for _, operand := range n.Operands {
			w.derived(operand)
		}
		w.values[n] = w.step(n)
	}
	return w.values[n]
}

// once writes an op with any number of results, unless the module has that very op already.
func (w *writer) once(op, details string, operands []value, types ...prim.Type) []value {
	results := make([]value, len(types))
	for i, t := range types {
		results[i].spelled = spell(t)
	}
	names, from := columns(operands)
	_, to := columns(results)
	text := fmt.Sprintf("\"stablehlo.%s\"(%s) {%s} : (%s) -> (%s)", op, names, details, from, to)
	if w.shared[text] == "" {
		w.shared[text] = w.fresh(types[0]).name
		fmt.Fprintf(&w.Builder, "%s:%d = %s\n", w.shared[text], len(types), text)
	}
	for i := range results {
		results[i].name = w.shared[text] + "#" + strconv.Itoa(i)
	}
	return results
}

// byToken puts the tokens before the heads. That is how a projection leaves them, so XLA usually copies nothing.
func (w *writer) byToken(v value, t prim.Type) value {
	t.Shape = []int{t.Shape[0], t.Shape[2], t.Shape[1], t.Shape[3]}
	return w.once("transpose", "permutation = "+array([]int{0, 2, 1, 3}), []value{v}, t)[0]
}

// cudnn writes a call whose results with four axes are by head, but lie in memory by token. XLA sizes the workspace.
func (w *writer) cudnn(name, config string, operands []value, results ...prim.Type) []value {
	layout := func(minorToMajor []int) string {
		return fmt.Sprintf("dense<[%s]> : tensor<%dxindex>", list(minorToMajor), len(minorToMajor))
	}
	rowMajor := func(axes int) string { return layout([]int{3, 2, 1, 0}[4-axes:]) }
	var in, out []string
	for _, v := range operands {
		in = append(in, rowMajor(strings.Count(v.spelled, "x")))
	}
	results = append(results, prim.Type{DType: prim.Uint8, Shape: []int{0}})
	for _, t := range results {
		if len(t.Shape) == 4 {
			out = append(out, layout([]int{3, 1, 2, 0}))
		} else {
			out = append(out, rowMajor(len(t.Shape)))
		}
	}
	details := fmt.Sprintf("call_target_name = %q, api_version = 2 : i32, backend_config = %q, "+
		"operand_layouts = [%s], result_layouts = [%s]",
		"__cudnn$fmha"+name, config, strings.Join(in, ", "), strings.Join(out, ", "))
	return w.once("custom_call", details, operands, results...)
}

// contraction has a product's summed axis and its head axis, in the left operand and then in the right.
// Scores are (batch, heads, queries, keys), and all else is by token.
type contraction struct{ leftSum, leftHead, rightSum, rightHead int }

var (
	overWidth   = contraction{3, 2, 3, 2}
	overKeys    = contraction{3, 1, 1, 2}
	overQueries = contraction{2, 1, 1, 2}

	forwardProducts  = map[string]contraction{"bmm1": overWidth, "bmm2": overKeys}
	backwardProducts = map[string]contraction{
		"bmm1_grad_gemm1": overQueries, "bmm1_grad_gemm2": overKeys,
		"bmm2_grad_gemm1": overQueries, "bmm2_grad_gemm2": overWidth,
	}
)

// flashConfig returns XLA's GpuBackendConfig for a call, as JSON.
func flashConfig(n *prim.Node, products map[string]contraction) string {
	type object = map[string]any
	call, mask := n.FlashCall(), "NO_MASK"
	if call.Causal {
		mask = "CAUSAL"
	}
	config := object{
		"algorithm": object{
			"algo_id": 0, "math_type": "TENSOR_OP_MATH", "tuning_knobs": object{"17": 1, "24": 0},
			"is_cudnn_frontend": true, "workspace_size": 0,
		},
		"intermediate_tensor_shape": object{
			"element_type":         strings.ToUpper(elementTypes[n.DType]),
			"dimensions":           slices.Concat(n.Operands[0].Shape[:3], n.Operands[1].Shape[2:3]),
			"layout":               object{"minor_to_major": []int{3, 2, 1, 0}},
			"is_dynamic_dimension": make([]bool, 4),
		},
		"is_flash_attention": true, "fmha_scale": call.Scale, "mask_type": mask,
		"dropout_rate": 0, "seed": 0, "sliding_window_length": 0, "max_seg_per_batch": 1, "is_paged_attention": false,
	}
	for name, c := range products {
		config[name+"_dot_dimension_numbers"] = map[string][]int{
			"lhs_contracting_dimensions": {c.leftSum}, "lhs_batch_dimensions": {0, c.leftHead},
			"rhs_contracting_dimensions": {c.rightSum}, "rhs_batch_dimensions": {0, c.rightHead},
		}
	}
	text, err := json.Marshal(object{"operation_queue_id": 0, "cudnn_fmha_backend_config": config})
	if err != nil {
		panic(err)
	}
	return string(text)
}
