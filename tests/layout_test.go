package tests

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/meshcast/meshcast"

// layers lists folders, each of which may import only from itself and those before it. "." is the module root.
// A folder counts as the longest entry that it lies in, so the internal packages that are not named come first.
var layers = []string{
	"tokenizer", "internal", "tensor", "internal/conv", "internal/recipe", "dist", "bridge", "internal/tap", "internal/launch", "autograd",
	"internal/spelling", "internal/op", "internal/form", "internal/materialize", "ops", "internal/weight", "internal/fused", "customop", "internal/kvcache",
	"nn", "optim", "internal/pipeline", "checkpoint", "compile", "internal/generate", "internal/pretrained",
	"internal/estimate", "internal/autoplan", "internal/printing", "internal/gomodel", "internal/gostate", ".", "models", "pyapi", "python", "tests", "examples", "bench", "docs",
}

// tools generate code or support tests. They may import anything, and no part of the product imports them.
var tools = []string{"internal/gen", "internal/kernel/gen", "internal/sample", "internal/testkit"}

func isTool(folder string) bool {
	return slices.ContainsFunc(tools, func(tool string) bool { return strings.HasPrefix(folder+"/", tool+"/") })
}

func layerOf(folder string) int {
	if isTool(folder) {
		folder = "tests"
	}
	for !slices.Contains(layers, folder) && strings.Contains(folder, "/") {
		folder = folder[:strings.LastIndex(folder, "/")]
	}
	return slices.Index(layers, folder)
}

func TestPackagesImportOnlyEarlierLayers(t *testing.T) {
	checked := 0
	require.NoError(t, filepath.WalkDir("..", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && path != ".." && (strings.HasPrefix(entry.Name(), ".") || entry.Name() == "build") {
			return fs.SkipDir
		}
		if !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return nil
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		folder := filepath.ToSlash(filepath.Dir(path[len("../"):]))
		assert.NotEqual(t, -1, layerOf(folder), "%s is in no layer", path)
		for _, spec := range file.Imports {
			imported, ours := strings.CutPrefix(strings.Trim(spec.Path.Value, `"`), module)
			if ours {
				checked++
				assert.LessOrEqual(t, layerOf(filepath.ToSlash(filepath.Clean("."+imported))), layerOf(folder), "%s imports %s", path, spec.Path.Value)
			}
			// Importing the Go API gives every message Go's names.
			isGoAPI := ours && (imported == "" || imported == "/models")
			assert.False(t, isGoAPI && layerOf(folder) == layerOf("pyapi"), "%s imports the Go API", path)
			assert.True(t, imported != "C" || layerOf(folder) >= layerOf("pyapi"), "%s uses cgo", path)
		}
		return nil
	}))
	require.Positive(t, checked)
}

// A package with tests inside it is compiled anew for them, and so is all between it and its external tests.
func TestNoTestHasTheOpsCompiledAgain(t *testing.T) {
	listed, err := exec.Command("go", "list", "-C", "..", "-test", "-deps", "-tags=xla", "./...").Output()
	require.NoError(t, err)
	require.Contains(t, string(listed), module+"/ops\n")
	for line := range strings.Lines(string(listed)) {
		assert.NotContains(t, line, module+"/ops [",
			"make all of that package's tests external, or move those that use the ops to tests/")
	}
}
