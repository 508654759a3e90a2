package main

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/spelling"
	"github.com/meshcast/meshcast/tensor"
)

// The generated modules define functions such as sum and bool, so types come from the _types module.
var pythonTypes = map[bridge.Kind]string{
	bridge.KindTensor: "_t.TensorLike", bridge.KindOperand: "_t.Operand", bridge.KindTensorList: "_t.TensorList",
	bridge.KindBool: "bool", bridge.KindInt: "int", bridge.KindInts: "_t.Ints", bridge.KindFloat: "float",
	bridge.KindScalar: "_t.Scalar", bridge.KindString: "str",
	bridge.KindDType: "_t.DType", bridge.KindMesh: "_t.ProcessMesh",
	bridge.KindPlacements: "_t.Placements", bridge.KindGenerator: "_t.Generator",
	bridge.KindIntPairs: "_t.IntPairs", bridge.KindFloats: "_t.Floats", bridge.KindPadding: "_t.Ints | str",
}

// pythonModules maps each place where a function can appear to its generated module.
var pythonModules = map[string]string{
	"mc": "main", "F": "functional", "linalg": "linalg", "dist": "dist", "Tensor": "methods",
}

func pythonSources(ops []*autograd.Op) map[string]string {
	files := map[string]string{}
	for place, module := range pythonModules {
		members := slices.DeleteFunc(slices.Clone(ops), func(op *autograd.Op) bool {
			return !slices.Contains(op.Python, place) || place == op.Python[0] && op.Handwritten != ""
		})
		if len(members) > 0 {
			files["python/meshcast/_generated/"+module+".py"] = pythonModule(members, place == "Tensor")
		}
	}
	return files
}

// pythonModule writes functions, or with methods, a base of Tensor.
// That cannot import the class, so it is generic in it.
func pythonModule(ops []*autograd.Op, methods bool) string {
	var names, bindings, results, functions strings.Builder
	imports := "from .._tensor import tensor_op as _op\n"
	if methods {
		imports = "from .. import _c\nfrom .. import _generic as _t\nfrom .._operators import Operators\n"
	} else if slices.ContainsFunc(ops, func(op *autograd.Op) bool { return op.Results != 0 }) {
		imports += "from .._tensor import tuple_op as _tuple_op\n"
	}
	for _, op := range ops {
		binder := "_op"
		if op.Results != 0 {
			binder = "_tuple_op"
		}
		if methods {
			binder = "_c." + binder[1:]
		}
		fmt.Fprintf(&names, "    %q,\n", pythonName(op))
		fmt.Fprintf(&bindings, "_%s = %s(%q)\n", op.Name, binder, op.Name)
		switch {
		case op.Fields == nil:
		case methods:
			results.WriteString(resultSource(op, "NamedTuple, Generic[_t.Tensor]"))
		case isMethod(op):
			imports += "from .methods import " + resultClass(op) + "\n"
		default:
			results.WriteString(resultSource(op, "NamedTuple"))
		}
		functions.WriteString(pythonFunction(op, methods))
	}
	if slices.ContainsFunc(ops, func(op *autograd.Op) bool { return op.Creates }) {
		imports += "from .._device import create as _create\n"
	}
	if slices.ContainsFunc(ops, takesAxes) {
		imports += "from .._foreign import explains_keywords as _explains_keywords\n"
	}
	if slices.ContainsFunc(ops, func(op *autograd.Op) bool { return op.TakesDim }) {
		imports += "from .._foreign import takes_dim as _takes_dim\n"
	}
	if methods {
		return "# " + notice +
			"\n# mypy: disable-error-code=\"no-any-return\"\nfrom __future__ import annotations\n\n" +
			"from typing import Generic, NamedTuple\n\n" + imports + "\n" + bindings.String() + results.String() +
			"\n\nclass Methods(Operators[_t.Tensor]):\n    \"\"\"The ops that are also methods of a tensor.\"\"\"\n\n    __slots__ = ()\n" +
			genericAliases.ReplaceAllString(functions.String(), "$0[_t.Tensor]")
	}
	typing := "TYPE_CHECKING"
	if results.Len() > 0 {
		typing += ", NamedTuple"
	}
	return "# " + notice + "\nfrom __future__ import annotations\n\nfrom typing import " + typing + "\n\n" + imports +
		"\nif TYPE_CHECKING:\n    from .. import _types as _t\n\n__all__ = [\n" + names.String() + "]\n\n" +
		bindings.String() + results.String() + functions.String()
}

var genericAliases = regexp.MustCompile(`_t\.(TensorLike|Operand)\b`)

func isMethod(op *autograd.Op) bool { return slices.Contains(op.Python, "Tensor") }

func resultSource(op *autograd.Op, bases string) string {
	return fmt.Sprintf("\n\nclass %s(%s):\n    \"\"\"What %s returns.\"\"\"\n\n    %s: _t.Tensor\n",
		resultClass(op), bases, op.Name, strings.Join(op.Fields, ": _t.Tensor\n    "))
}

func takesAxes(op *autograd.Op) bool {
	return !op.TakesDim &&
		slices.ContainsFunc(op.Params, func(p bridge.Param) bool {
			return strings.Contains(p.Name, "axis") || p.Name == "axes"
		})
}

func pythonName(op *autograd.Op) string { return cmp.Or(op.Called, op.Name) }

func resultClass(op *autograd.Op) string { return spelling.Exported(op.Name) + "Result" }

func pythonLiteral(a bridge.Arg) string {
	if a.Scalar.DType() == tensor.Bool {
		return []string{"False", "True"}[a.Scalar.Int()]
	}
	if _, isList := a.Object.(bridge.List); isList {
		return tensor.Shape(a.Ints()).String()
	}
	return a.String()
}

// pythonParams returns the declarations, with or without types.
func pythonParams(op *autograd.Op, typed bool) (declared []string) {
	add := func(name, annotation, value string, keywordOnly bool) {
		if keywordOnly && !slices.Contains(declared, "*") {
			declared = append(declared, "*")
		}
		equals := "="
		if typed {
			name, equals = name+": "+annotation, " = "
		}
		if value != "" {
			name += equals + value
		}
		declared = append(declared, name)
	}
	for _, p := range op.Params {
		annotation, value := pythonTypes[p.Kind], ""
		if p.Nullable {
			annotation += " | None"
		}
		if p.Optional {
			value = pythonLiteral(p.Default)
		}
		add(p.Name, annotation, value, p.KeywordOnly)
	}
	if op.Creates {
		add("device", "_t.Device | None", "None", true)
		add("requires_grad", "bool", "False", true)
	}
	return declared
}

func pythonFunction(op *autograd.Op, method bool) string {
	declared, passed, indent := pythonParams(op, true), []string{}, ""
	for _, p := range op.Params {
		passed = append(passed, p.Name)
	}
	if method {
		declared[0], passed[0], indent = "self", "self", "    "
	}
	result, value := "_t.Tensor", "_"+op.Name+"("+strings.Join(passed, ", ")+")"
	if op.Results != 0 {
		result = "tuple[_t.Tensor, ...]"
	}
	if op.Fields != nil {
		result, value = resultClass(op), resultClass(op)+"._make("+value+")"
		if isMethod(op) {
			result += "[_t.Tensor]"
		}
	}
	if op.Creates {
		value = fmt.Sprintf("_create(%q, _%[1]s, device, requires_grad, %s)", op.Name, strings.Join(passed, ", "))
	}
	doc := strings.TrimSpace(wrap(op.Doc, indent+"    "))
	source := fmt.Sprintf("\n%[1]sdef %[2]s(%[3]s) -> %[4]s:\n%[1]s    \"\"\"%[5]s\"\"\"\n%[1]s    return %[6]s\n",
		indent, pythonName(op), strings.Join(declared, ", "), result, doc, value)
	if op.TakesDim {
		source = "\n" + indent + "@_takes_dim" + source
	} else if takesAxes(op) {
		source = "\n" + indent + "@_explains_keywords" + source
	}
	if !method {
		return "\n" + source
	}
	return source
}
