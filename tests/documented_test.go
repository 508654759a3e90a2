package tests

import (
	"go/doc"
	"go/parser"
	"go/token"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// checkedExamples counts the Example functions of a folder that state their output, since only those run.
func checkedExamples(t *testing.T, folder string) (count int) {
	paths, err := filepath.Glob(filepath.Join(folder, "*_test.go"))
	require.NoError(t, err)
	for _, path := range paths {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ParseComments)
		require.NoError(t, err)
		for _, example := range doc.Examples(file) {
			if example.Output != "" {
				count++
			}
		}
	}
	return count
}

func TestEveryPackageIsDocumented(t *testing.T) {
	t.Setenv("CGO_ENABLED", "1")
	listed, err := exec.Command("go", "list", "-C", "..", "-tags=cpython", "-f", "{{if .GoFiles}}{{.ImportPath}} {{.Name}} {{.Doc}}\n{{end}}", "./...").Output()
	require.NoError(t, err)
	require.NotEmpty(t, listed)
	private := regexp.MustCompile(`/(internal|tests|bench)(/|$)`)
	for line := range strings.Lines(string(listed)) {
		words := strings.Fields(line)
		path, name := words[0], words[1]
		assert.Greater(t, len(words), 2, "%s has no package comment", path)
		if name == "main" || private.MatchString(path) {
			continue
		}
		folder := ".." + strings.TrimPrefix(path, module)
		assert.FileExists(t, filepath.Join(folder, "doc.go"))
		// pyapi has nothing for Go to call. Its examples are the C programs in examples/c.
		if name != "pyapi" {
			assert.Positive(t, checkedExamples(t, folder), "%s has no Example", path)
		}
	}
}
