package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/spelling"
)

// number stands for a type parameter.
const number = "Number"

var typedKinds = map[bridge.Kind]string{
	bridge.KindTensor: "*Tensor", bridge.KindOperand: "Operand", bridge.KindTensorList: "[]*Tensor",
	bridge.KindBool: "bool", bridge.KindInt: "int", bridge.KindInts: "[]int", bridge.KindIntPairs: "[][]int",
	bridge.KindFloat: number, bridge.KindScalar: "tensor.Scalar", bridge.KindString: "string",
	bridge.KindDType: "tensor.DType", bridge.KindMesh: "*dist.Mesh", bridge.KindPlacements: "dist.Placements",
	bridge.KindGenerator: "*random.Generator", bridge.KindPayload: "bridge.Payload", bridge.KindIndex: "[]any",
	bridge.KindFloats: "any", bridge.KindPadding: "any",
}

const typedImports = `import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/tensor"
)
`

// typedName names an op in packages op and ref. The bootstrap spells names in the same way, up to case.
func typedName(op *autograd.Op) string {
	name := spelling.Exported(strings.TrimSuffix(op.Name, "_"))
	name = strings.Replace(name, "etitem", "etItem", 1)
	if strings.EqualFold(name, op.Go) {
		return op.Go
	}
	return name
}

func refSource(ops []*autograd.Op) string {
	source := fmt.Sprintf("// %s\n\npackage ref\n\n// The records.\nvar (\n", notice)
	for _, op := range ops {
		source += fmt.Sprintf("%s = builtin(%q)\n", typedName(op), op.Name)
	}
	return formatted(source + ")\n")
}

// typedOption sets the optional parameters that have one name and one kind.
type typedOption struct {
	param string
	kind  bridge.Kind
}

func (o typedOption) compare(other typedOption) int {
	return cmp.Or(cmp.Compare(o.param, other.param), cmp.Compare(o.kind, other.kind))
}

func optionsOf(op *autograd.Op) (options []typedOption) {
	for _, p := range op.Params {
		if !p.Optional {
			continue
		}
		options = append(options, typedOption{p.Name, p.Kind})
		if p.Name == "axis" && p.Kind == bridge.KindInts {
			options = append(options, typedOption{p.Name, bridge.KindInt})
		}
	}
	return options
}

func typedSource(ops []*autograd.Op) string {
	var source strings.Builder
	fmt.Fprintf(&source, "// %s\n\npackage op\n\n%s", notice, typedImports)
	// Ops with the same options share a type for them, so that their functions can stand in for each other.
	firstWith, takers := map[string]string{}, map[typedOption][]string{}
	for _, op := range ops {
		name, options := typedName(op), optionsOf(op)
		source.WriteString(typedFunction(op))
		if options == nil {
			continue
		}
		fmt.Fprintf(&source, "\n// %[1]sOption is an option of [%[1]s].\ntype %[1]sOption ", name)
		if first, ok := firstWith[fmt.Sprint(options)]; ok {
			fmt.Fprintf(&source, "= %sOption\n", first)
			continue
		}
		fmt.Fprintf(&source, "interface {\noption\nfor%s()\n}\n", name)
		firstWith[fmt.Sprint(options)] = name
		for _, o := range options {
			takers[o] = append(takers[o], name)
		}
	}
	all := slices.SortedFunc(maps.Keys(takers), typedOption.compare)
	for i, o := range all {
		name := spelling.Exported(o.param)
		if o == (typedOption{"axis", bridge.KindInts}) {
			name = "Axes"
		} else if i > 0 && all[i-1].param == o.param {
			goType := typedKinds[o.kind]
			name += spelling.Exported(strings.ReplaceAll(goType[strings.LastIndexAny(goType, "*.")+1:], "[]", "list_"))
		}
		source.WriteString(o.source(name, takers[o]))
	}
	return formatted(source.String())
}

func (o typedOption) source(name string, takers []string) string {
	declared := "(value " + typedKinds[o.kind] + ")"
	if typedKinds[o.kind] == number {
		declared = "[N Number](value N)"
	}
	source := fmt.Sprintf(`
// %[1]sSetting is what [With%[1]s] returns.
type %[1]sSetting struct{ setting }

// With%[1]s sets an op's %[2]s.
func With%[1]s%[3]s %[1]sSetting {
return %[1]sSetting{setting{%[2]q, bridge.Pack(value)}}
}

`, name, o.param, declared)
	for _, taker := range takers {
		source += fmt.Sprintf("func (%sSetting) for%s() {}\n", name, taker)
	}
	return source
}

func typedFunction(op *autograd.Op) string {
	name := typedName(op)
	var numbers []string
	declared, passed := []string{"c Caller"}, []string{"c", "ref." + name, "[]option(nil)"}
	for _, p := range op.Params {
		if p.Optional {
			continue
		}
		goType := typedKinds[p.Kind]
		if goType == number {
			goType = spelling.Exported(p.Name)
			numbers = append(numbers, goType)
		}
		declared = append(declared, spelling.Parameter(p.Name)+" "+goType)
		passed = append(passed, spelling.Parameter(p.Name))
	}
	if optionsOf(op) != nil {
		declared = append(declared, "options ..."+name+"Option")
		passed[2] = "options"
	}
	doc := wrap(name+" "+strings.ToLower(op.Doc[:1])+op.Doc[1:], "// ")
	if numbers != nil {
		name += "[" + strings.Join(numbers, ", ") + " Number]"
	}
	result, body := "[]*Tensor", "run("+strings.Join(passed, ", ")+")"
	if op.Results == 0 {
		result, body = "*Tensor", body+"[0]"
	}
	return fmt.Sprintf("\n%s\nfunc %s(%s) %s {\nreturn %s\n}\n", doc, name, strings.Join(declared, ", "), result, body)
}
