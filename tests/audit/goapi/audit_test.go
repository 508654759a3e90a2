package goapi

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/sample"
)

// The families of entry point.
const (
	plainFunctions = "functions"
	operators      = "operators"
	indexing       = "reading and writing by index"
	assignment     = "copy_, .grad and state dicts"
	backward       = "backward and grad"
	insideBackward = "inside backward"
	callbacks      = "hooks and Functions"
	customOps      = "custom ops"
	optimizers     = "optimizers and clipping"
	reading        = "placing and reading"
)

var families = []string{plainFunctions, operators, indexing, assignment, backward, insideBackward, callbacks, customOps, optimizers, reading}

var handWritten []entry

func add(entries ...entry) { handWritten = append(handWritten, entries...) }

func coveredBy(entries []entry, family string) (names []string) {
	for _, e := range entries {
		if family == "" || e.family == family {
			names = append(names, strings.Fields(e.covers)...)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

func TestEveryEntryPoint(t *testing.T) {
	entries := slices.Concat(recordEntries(), handWritten)
	for _, e := range entries {
		t.Run(strings.Fields(e.covers)[0], func(t *testing.T) { require.NoError(t, e.audit()) })
	}
	fmt.Printf("%-30s %7s\n", "entry points", "Go")
	for _, family := range families {
		fmt.Printf("%-30s %7d\n", family, len(coveredBy(entries, family)))
	}
}

func TestEveryEntryPointHasACase(t *testing.T) {
	covered := coveredBy(slices.Concat(recordEntries(), handWritten), "")
	for _, op := range autograd.Ops() {
		if !sample.TakesTensors(op) {
			covered = append(covered, op.Go, "Tensor."+op.Go)
		}
	}
	require.Empty(t, without(publicSurface(t), covered), "these take tensors and have no case; see doc.go")
}

func TestANewEntryPointIsNoticed(t *testing.T) {
	source := "package p; func Planted(x ...*Tensor); func (*Tensor) Method(); func Count(n int) *Tensor; func hidden(*Tensor)"
	file, err := parser.ParseFile(token.NewFileSet(), "", source, 0)
	require.NoError(t, err)
	require.Equal(t, []string{"Planted", "Tensor.Method"}, entryPoints([]*ast.File{file}))
}

func TestAPlantedBypassIsNamed(t *testing.T) {
	for problem, bypass := range map[string]func(x, w *mc.Tensor) *mc.Tensor{
		"the trace has no conversion": func(x, w *mc.Tensor) *mc.Tensor { return x.Unshard().Mul(w.Unshard()) },
		"result 0":                    func(x, w *mc.Tensor) *mc.Tensor { return x.Mul(w).Mul(1 + len(x.Placements())) },
		"gradient 0": func(x, w *mc.Tensor) *mc.Tensor {
			return x.Mul(w).Add(x.Sub(x.Detach()).Mul(len(x.Placements())))
		},
		"the caller's tensor 1 changed value": func(x, w *mc.Tensor) *mc.Tensor { defer w.Update(0); return x.Mul(w) },
		"no mesh error": func(x, w *mc.Tensor) *mc.Tensor {
			if x.IsDist() && w.IsDist() {
				w = w.Unshard()
			}
			return x.Mul(w)
		},
	} {
		planted := entry{covers: "Planted", tensors: shapes{{5, 7}, {7}}, call: func(t tensors) tensors { return tensors{bypass(t[0], t[1])} }}
		err := planted.audit()
		require.ErrorContains(t, err, "Planted, with its tensors on")
		require.ErrorContains(t, err, problem)
	}
}
