package main

import (
	"fmt"
	"go/format"
	"log"
	"maps"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/spelling"
)

var goTypes = map[bridge.Kind]string{
	bridge.KindTensor: "*Tensor", bridge.KindOperand: "Operand", bridge.KindTensorList: "[]*Tensor",
	bridge.KindBool: "bool", bridge.KindInt: "int", bridge.KindInts: "[]int", bridge.KindFloat: "Operand",
	bridge.KindScalar: "Operand", bridge.KindString: "string", bridge.KindDType: "DType", bridge.KindMesh: "*Mesh",
	bridge.KindPlacements: "[]Placement", bridge.KindGenerator: "*Generator",
	bridge.KindIntPairs: "[][]int", bridge.KindFloats: "any", bridge.KindPadding: "any",
}

func goSource(ops []*autograd.Op) string {
	var source strings.Builder
	fmt.Fprintf(&source, "// %s\n\npackage meshcast\n\nimport %q\n",
		notice, "github.com/meshcast/meshcast/internal/op/ref")
	options := map[string]string{}
	for _, op := range ops {
		if op.Go == "" {
			continue
		}
		first := op.Params[0]
		if first.Kind == bridge.KindTensor || first.Kind == bridge.KindOperand {
			source.WriteString(goFunction(op, true))
		}
		if first.Kind != bridge.KindTensor {
			source.WriteString(goFunction(op, false))
		}
		for _, p := range goParams(op) {
			if p.Optional {
				options[p.Name] = widerOptionType(options[p.Name], p)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(options)) {
		value := "value"
		if options[name] == "...int" {
			value = "oneOrMany(value)"
		}
		fmt.Fprintf(&source,
			"\n// With%[1]s sets an op's %[2]s.\nfunc With%[1]s(value %[3]s) Option { return Option{%[2]q, %[4]s} }\n",
			spelling.Exported(name), name, options[name], value)
	}
	return formatted(source.String())
}

func formatted(source string) string {
	tidy, err := format.Source([]byte(source))
	if err != nil {
		log.Fatal(err)
	}
	return string(tidy)
}

// goParams leaves out copy, since only Python's view rule can tell a copy from a view.
func goParams(op *autograd.Op) []bridge.Param {
	return slices.DeleteFunc(slices.Clone(op.Params), func(p bridge.Param) bool { return p.Name == "copy" })
}

// widerOptionType returns a type that serves p and the other parameters of its name.
func widerOptionType(others string, p bridge.Param) string {
	own := goTypes[p.Kind]
	if p.Kind == bridge.KindInts || p.Kind == bridge.KindInt && others == "...int" {
		own = "...int"
	}
	if others == "" || others == own || others == "int" && own == "...int" {
		return own
	}
	return "any"
}

func goFunction(op *autograd.Op, method bool) string {
	var declared, passed, options []string
	for _, p := range goParams(op) {
		if p.Optional {
			options = append(options, "[With"+spelling.Exported(p.Name)+"]")
		} else {
			declared = append(declared, spelling.Parameter(p.Name)+" "+goTypes[p.Kind])
			passed = append(passed, spelling.Parameter(p.Name))
		}
	}
	doc, receiver, optionsArg := op.Go+" "+strings.ToLower(op.Doc[:1])+op.Doc[1:], "", "nil"
	if method {
		doc += " Here " + op.Params[0].Name + " is t."
		receiver, declared, passed[0] = "(t *Tensor) ", declared[1:], "t"
	}
	last := len(declared) - 1
	if options != nil {
		doc += " Options: " + strings.Join(options, ", ") + "."
		declared = append(declared, "options ...Option")
		optionsArg = "options"
	} else if last >= 0 {
		declared[last] = strings.Replace(declared[last], "[]", "...", 1)
	}
	args := strings.Join(append([]string{"ref." + typedName(op), optionsArg}, passed...), ", ")
	result, body := "*Tensor", "return apply("+args+")"
	if op.Results == autograd.ListResult {
		result, body = "[]*Tensor", "return applyAll("+args+")"
	} else if op.Results > 0 {
		var each []string
		for i := range op.Results {
			each = append(each, fmt.Sprintf("results[%d]", i))
		}
		result = "(" + strings.Join(slices.Repeat([]string{"*Tensor"}, op.Results), ", ") + ")"
		body = "results := applyAll(" + args + ")\nreturn " + strings.Join(each, ", ")
	}
	return fmt.Sprintf("\n%s\nfunc %s%s(%s) %s {\n%s\n}\n",
		wrap(doc, "// "), receiver, op.Go, strings.Join(declared, ", "), result, body)
}
