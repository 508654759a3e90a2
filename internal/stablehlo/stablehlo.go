// Package stablehlo writes a local program as StableHLO text. Nothing that a user wrote gets into it.
package stablehlo

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/internal/prim"
)

var elementTypes = [prim.DTypeCount]string{
	prim.Bool: "i1", prim.Int8: "i8", prim.Int16: "i16", prim.Int32: "i32", prim.Int64: "i64",
	prim.Uint8: "ui8", prim.Uint16: "ui16", prim.Uint32: "ui32", prim.Uint64: "ui64",
	prim.Float16: "f16", prim.BFloat16: "bf16", prim.Float32: "f32", prim.Float64: "f64",
}

// plainOps have no attributes.
var plainOps = [prim.OpCount]string{
	prim.Negate: "negate", prim.Abs: "abs", prim.Sign: "sign", prim.Not: "not",
	prim.Floor: "floor", prim.Ceil: "ceil", prim.Round: "round_nearest_even", prim.Sqrt: "sqrt",
	prim.Exp: "exponential", prim.Expm1: "exponential_minus_one", prim.Log: "log", prim.Log1p: "log_plus_one",
	prim.Sin: "sine", prim.Cos: "cosine", prim.Tan: "tan", prim.Tanh: "tanh", prim.Atan2: "atan2",
	prim.Erf: "chlo.erf", prim.Erfc: "chlo.erfc",
	prim.Add: "add", prim.Subtract: "subtract", prim.Multiply: "multiply", prim.Divide: "divide", prim.Power: "power",
	prim.Maximum: "maximum", prim.Minimum: "minimum", prim.And: "and", prim.Or: "or", prim.Xor: "xor",
	prim.ShiftLeft: "shift_left", prim.ShiftRight: "shift_right_logical",
	prim.Select: "select", prim.Convert: "convert", prim.Bitcast: "bitcast_convert",
	prim.Reshape: "reshape", prim.Remainder: "remainder",
}

var directions = map[prim.Op]string{prim.Equal: "EQ", prim.NotEqual: "NE", prim.Less: "LT", prim.LessEqual: "LE"}

// value is a named array in the text.
type value struct{ name, spelled string }

type writer struct {
	strings.Builder
	values map[*prim.Node]value
	count  int
	gpu    bool
	// shared names the ops that several nodes take their results from, by their text.
	shared map[string]string
}

// Module returns the text of a module whose main function is the program. Only a GPU's may call cuDNN.
func Module(p *prim.Program, gpu bool) string {
	w := &writer{values: make(map[*prim.Node]value, len(p.Steps)), gpu: gpu, shared: map[string]string{}}
	var parameters []string
	for _, n := range p.Inputs {
		w.values[n] = w.fresh(n.Type)
		parameter := w.values[n].name + ": " + w.values[n].spelled
		if output, donated := p.Donated[n]; donated {
			parameter += fmt.Sprintf(" {tf.aliasing_output = %d : i32}", output)
		}
		parameters = append(parameters, parameter)
	}
	for dtype, hosts := range p.Hosts {
		if hosts != nil {
			vector := w.fresh(p.HostType(prim.DType(dtype)))
			parameters = append(parameters, vector.name+": "+vector.spelled)
			w.unpack(vector, hosts)
		}
	}
	for i, n := range p.Steps {
		if op := p.Kind(i); op.IsCollective() {
			w.values[n] = w.collective(n)
		} else if op != prim.Input && op != prim.Host {
			w.values[n] = w.step(n)
		}
	}
	names, types := columns(w.valuesOf(p.Outputs))
	return fmt.Sprintf("module @meshcast attributes {mhlo.num_replicas = %d : i32} {\n"+
		"func.func public @main(%s) -> (%s) {\n%sreturn %s : %[3]s\n}\n}\n",
		max(len(p.Members()), 1), strings.Join(parameters, ", "), types, w.String(), names)
}

func spell(t prim.Type) string {
	text := []byte("tensor<")
	for _, n := range t.Shape {
		text = append(strconv.AppendInt(text, int64(n), 10), 'x')
	}
	return string(text) + elementTypes[t.DType] + ">"
}

func (w *writer) fresh(t prim.Type) value {
	w.count++
	return value{"%" + strconv.Itoa(w.count), spell(t)}
}

func (w *writer) valuesOf(nodes []*prim.Node) []value {
	values := make([]value, len(nodes))
	for i, n := range nodes {
		values[i] = w.values[n]
	}
	return values
}

func columns(values []value) (names, types string) {
	var left, right []string
	for _, v := range values {
		left = append(left, v.name)
		right = append(right, v.spelled)
	}
	return strings.Join(left, ", "), strings.Join(right, ", ")
}

// emit writes an op in MLIR's generic form, which changes least between versions.
func (w *writer) emit(op string, t prim.Type, details string, operands ...value) value {
	if !strings.Contains(op, ".") {
		op = "stablehlo." + op
	}
	result := w.fresh(t)
	names, types := columns(operands)
	fmt.Fprintf(&w.Builder, "%s = %q(%s) %s : (%s) -> %s\n", result.name, op, names, details, types, result.spelled)
	return result
}

func list(numbers []int) string {
	texts := make([]string, len(numbers))
	for i, n := range numbers {
		texts[i] = strconv.Itoa(n)
	}
	return strings.Join(texts, ", ")
}

func array(numbers []int) string {
	if len(numbers) == 0 {
		return "array<i64>"
	}
	return "array<i64: " + list(numbers) + ">"
}

func (w *writer) unpack(vector value, hosts []*prim.Node) {
	start := 0
	for _, n := range hosts {
		part := w.slice(vector, prim.Type{DType: n.DType, Shape: []int{n.Size()}}, []int{start})
		w.values[n] = w.emit("reshape", n.Type, "", part)
		start += n.Size()
	}
}
