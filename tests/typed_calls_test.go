package tests

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// byName lists the released functions that take an op's name.
var byName = []string{"Op", "OpAll", "Lookup", "Overwrite"}

// mayNameOps lists where ops are rightly found by name: in those functions, and for callers in other languages.
var mayNameOps = []string{"autograd/by_name.go", "pyapi", "tests", "examples", "bench", "build"}

func TestTheProductNamesNoOpByAString(t *testing.T) {
	checked := 0
	require.NoError(t, filepath.WalkDir("..", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || path == ".." {
			return err
		}
		own := filepath.ToSlash(path[len("../"):])
		exempt := slices.Contains(mayNameOps, own) || isTool(own) || own[0] == '.'
		if exempt && entry.IsDir() {
			return fs.SkipDir
		}
		if exempt || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return nil
		}
		files := token.NewFileSet()
		file, err := parser.ParseFile(files, path, nil, 0)
		if err != nil {
			return err
		}
		checked++
		for node := range ast.Preorder(file) {
			if call, ok := node.(*ast.CallExpr); ok && namesAnOp(call) {
				assert.Fail(t, "use internal/op or internal/op/ref", "%v", files.Position(call.Pos()))
			}
		}
		return nil
	}))
	require.Positive(t, checked)
}

func namesAnOp(call *ast.CallExpr) bool {
	switch function := call.Fun.(type) {
	case *ast.Ident:
		return function.Name == "Lookup"
	case *ast.SelectorExpr:
		// The primitives have a type named Op.
		owner, _ := function.X.(*ast.Ident)
		return slices.Contains(byName, function.Sel.Name) && (owner == nil || owner.Name != "prim")
	default:
		return false
	}
}
