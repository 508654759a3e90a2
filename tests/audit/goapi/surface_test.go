package goapi

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const root = "../../.."

// Whatever may hold a tensor counts, so that a loose type hides nothing.
var mayHoldTensors = regexp.MustCompile(`Tensor|Operand|Module|Parameter|\bState\b|\bany\b`)

func parseFolder(t *testing.T, folder string) (files []*ast.File) {
	paths, err := filepath.Glob(filepath.Join(folder, "*.go"))
	require.NoError(t, err)
	for _, path := range paths {
		if !strings.HasSuffix(path, "_test.go") {
			file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
			require.NoError(t, err)
			files = append(files, file)
		}
	}
	return files
}

// entryPoints lists the exported functions and methods that take tensors. Op options reach the ops through their records.
func entryPoints(files []*ast.File) (names []string) {
	for _, file := range files {
		for _, declaration := range file.Decls {
			function, ok := declaration.(*ast.FuncDecl)
			if !ok || !function.Name.IsExported() {
				continue
			}
			name, inputs := function.Name.Name, types.ExprString(&ast.FuncType{Params: function.Type.Params})
			if function.Recv != nil {
				receiver := strings.TrimPrefix(types.ExprString(function.Recv.List[0].Type), "*")
				name, inputs = receiver+"."+name, receiver+inputs
			}
			if ast.IsExported(name) && mayHoldTensors.MatchString(inputs) && !strings.HasSuffix(types.ExprString(function.Type), ") Option") {
				names = append(names, name)
			}
		}
	}
	return names
}

// publicSurface lists the root package's entry points, and the methods of the types that it aliases.
func publicSurface(t *testing.T) []string {
	files := parseFolder(t, root)
	names := entryPoints(files)
	for _, file := range files {
		for node := range ast.Preorder(file) {
			if spec, ok := node.(*ast.TypeSpec); ok && spec.Assign.IsValid() && spec.Name.IsExported() {
				names = append(names, aliasedMethods(t, file, spec)...)
			}
		}
	}
	return names
}

func aliasedMethods(t *testing.T, file *ast.File, alias *ast.TypeSpec) (names []string) {
	pkg, target, _ := strings.Cut(types.ExprString(alias.Type), ".")
	for _, spec := range file.Imports {
		folder, ours := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), "github.com/meshcast/meshcast/")
		if !ours || filepath.Base(folder) != pkg {
			continue
		}
		for _, name := range entryPoints(parseFolder(t, filepath.Join(root, folder))) {
			if method, found := strings.CutPrefix(name, target+"."); found {
				names = append(names, alias.Name.Name+"."+method)
			}
		}
	}
	return names
}

func without(names, others []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(others, name) })
}
