// Gonames prints, as JSON, the exported names of the packages that another module can import, with their types.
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
	"regexp"
	"strings"
)

const module = "github.com/meshcast/meshcast"

var private = regexp.MustCompile(`/(internal|tests|examples|bench|libmeshcast)(/|$)`)

func main() {
	list := exec.Command("go", "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}", "./...")
	list.Env = append(os.Environ(), "CGO_ENABLED=0")
	list.Stderr = os.Stderr
	output, err := list.Output()
	if err != nil {
		log.Fatal(err)
	}
	compiled := map[string]string{}
	for line := range strings.Lines(string(output)) {
		path, file, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
		compiled[path] = file
	}
	packages := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(compiled[path])
	})

	found := names{}
	for path := range compiled {
		if !strings.HasPrefix(path, module) || private.MatchString(path) {
			continue
		}
		pkg, err := packages.Import(path)
		if err != nil {
			log.Fatal(err)
		}
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() {
				found.add(pkg.Name()+"."+name, object)
			}
		}
	}
	if err := json.NewEncoder(os.Stdout).Encode(found); err != nil {
		log.Fatal(err)
	}
}

type names map[string]string

func (n names) add(name string, object types.Object) {
	switch object := object.(type) {
	case *types.Const:
		n[name] = "const " + spell(object.Type()) + " = " + object.Val().ExactString()
	case *types.TypeName:
		n.addType(name, object)
	default:
		n[name] = spell(object.Type())
	}
}

// addType gives fields and methods lines of their own, so that more may come. An interface may not grow.
func (n names) addType(name string, object *types.TypeName) {
	t := types.Unalias(object.Type())
	if object.IsAlias() {
		n[name] = "type = " + spell(t)
		// A public type is listed in its own package.
		if named, ok := t.(*types.Named); !ok || !private.MatchString(named.Obj().Pkg().Path()) {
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
			}
		}
	}
	ofValue := types.NewMethodSet(t)
	for method := range types.NewMethodSet(types.NewPointer(t)).Methods() {
		if method.Obj().Exported() {
			receiver := "(value) "
			if ofValue.Lookup(nil, method.Obj().Name()) == nil {
				receiver = "(pointer) "
			}
			n[name+"."+method.Obj().Name()] = receiver + spell(method.Type())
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
	return "func" + strings.Join(generic, "") + spellAll(signature.Params(), signature.Variadic()) +
		" " + spellAll(signature.Results(), false)
}

func spellAll(tuple *types.Tuple, variadic bool) string {
	var spelled []string
	for v := range tuple.Variables() {
		spelled = append(spelled, spell(v.Type()))
	}
	last := len(spelled) - 1
	if variadic {
		spelled[last] = "..." + strings.TrimPrefix(spelled[last], "[]")
	}
	return "(" + strings.Join(spelled, ", ") + ")"
}
