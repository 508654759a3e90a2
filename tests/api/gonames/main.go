// Gonames prints, as JSON, the exported names of the root package and of the types that it exposes, with their types.
package main

import (
	"encoding/json"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"log"
	"os"
	"os/exec"
	"strings"
)

const module = "github.com/meshcast/meshcast"

// machinery is exported only so that meshcast's own packages can call it.
var machinery = map[string]bool{
	"dist.Mesh.Key": true, "optim.Stage.Check": true, "tensor.DType.Compute": true, "tensor.Scalar.DefaultDType": true,
	"tensor.Scalar.Dense": true, "tensor.Shape.Check": true, "tensor.Shape.With": true,
}

func main() {
	list := exec.Command("go", "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}", module)
	list.Env, list.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	output, err := list.Output()
	if err != nil {
		log.Fatal(err)
	}
	compiled := map[string]string{}
	for line := range strings.Lines(string(output)) {
		path, file, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		compiled[path] = file
	}
	packages := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(compiled[path]) })

	root, err := packages.Import(module)
	if err != nil {
		log.Fatal(err)
	}
	found := names{}
	for _, name := range root.Scope().Names() {
		if object := root.Scope().Lookup(name); object.Exported() {
			found.add(object)
		}
	}
	if err := json.NewEncoder(os.Stdout).Encode(found); err != nil {
		log.Fatal(err)
	}
}

type names map[string]string

func (n names) add(object types.Object) {
	name := object.Pkg().Name() + "." + object.Name()
	if _, seen := n[name]; seen {
		return
	}
	switch object := object.(type) {
	case *types.Const:
		n[name] = "const " + spell(object.Type()) + " = " + object.Val().ExactString()
	case *types.TypeName:
		n.addType(name, object)
	default:
		n[name] = spell(object.Type())
	}
	n.follow(object.Type())
}

// follow adds the module's types that t mentions, since a caller can use them without importing them.
func (n names) follow(t types.Type) {
	switch t := types.Unalias(t).(type) {
	case *types.Named:
		if pkg := t.Obj().Pkg(); pkg != nil && strings.HasPrefix(pkg.Path(), module) && !isInternal(pkg) {
			n.add(t.Obj())
		}
	case *types.Signature:
		n.follow(t.Params())
		n.follow(t.Results())
	case *types.Tuple:
		for v := range t.Variables() {
			n.follow(v.Type())
		}
	case *types.Map:
		n.follow(t.Key())
		n.follow(t.Elem())
	case interface{ Elem() types.Type }:
		n.follow(t.Elem())
	}
}

func isInternal(pkg *types.Package) bool { return strings.Contains(pkg.Path(), "/internal/") }

// addType gives fields and methods lines of their own, so that more may come. An interface may not grow.
func (n names) addType(name string, object *types.TypeName) {
	t := types.Unalias(object.Type())
	if object.IsAlias() {
		n[name] = "type = " + spell(t)
		// Only an internal type is listed under its alias.
		if named, ok := t.(*types.Named); !ok || !isInternal(named.Obj().Pkg()) {
			return
		}
	} else {
		n[name] = "type " + spell(t.Underlying())
	}
	if fields, ok := t.Underlying().(*types.Struct); ok {
		n[name] = "type struct"
		for field := range fields.Fields() {
			if field.Exported() {
				n[name+"."+field.Name()] = "field " + spell(field.Type())
				n.follow(field.Type())
			}
		}
	}
	ofValue := types.NewMethodSet(t)
	for method := range types.NewMethodSet(types.NewPointer(t)).Methods() {
		if method.Obj().Exported() && !machinery[name+"."+method.Obj().Name()] {
			receiver := "(value) "
			if ofValue.Lookup(nil, method.Obj().Name()) == nil {
				receiver = "(pointer) "
			}
			n[name+"."+method.Obj().Name()] = receiver + spell(method.Type())
			n.follow(method.Type())
		}
	}
}

// spell leaves out the names of a function's parameters, on which no caller depends.
func spell(t types.Type) string {
	signature, ok := t.(*types.Signature)
	if !ok {
		return types.TypeString(t, (*types.Package).Name)
	}
	var generic []string
	for parameter := range signature.TypeParams().TypeParams() {
		generic = append(generic, "["+parameter.String()+" "+spell(parameter.Constraint())+"]")
	}
	return "func" + strings.Join(generic, "") + spellAll(signature.Params(), signature.Variadic()) + " " + spellAll(signature.Results(), false)
}

func spellAll(tuple *types.Tuple, variadic bool) string {
	var spelled []string
	for v := range tuple.Variables() {
		spelled = append(spelled, spell(v.Type()))
	}
	if last := len(spelled) - 1; variadic {
		spelled[last] = "..." + strings.TrimPrefix(spelled[last], "[]")
	}
	return "(" + strings.Join(spelled, ", ") + ")"
}
