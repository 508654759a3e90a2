package ops_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/op"
)

// aboutLayouts lists the fields and functions that read or choose a layout.
var aboutLayouts = []string{
	"Mesh", "Placements", "IsDist", "IsSharded", "IsPartial", "SameLayout", "Boxes", "On", "ReplicatedOn",
	"Shard", "Replicate", "Partial", "Signatures", "Legal", "Planned", "Exchange", "MoveLike", "Reshard",
}

func TestOnlyTheLayoutFilesLookAtLayouts(t *testing.T) {
	paths, err := filepath.Glob("*.go")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range paths {
		if strings.HasPrefix(path, "layout_") || strings.HasSuffix(path, "_test.go") {
			continue
		}
		files := token.NewFileSet()
		file, err := parser.ParseFile(files, path, nil, 0)
		require.NoError(t, err)
		for node := range ast.Preorder(file) {
			if use, ok := node.(*ast.SelectorExpr); ok && slices.Contains(aboutLayouts, use.Sel.Name) {
				assert.Fail(t, "move this to a layout_ file, behind onMesh", "%v: %s", files.Position(use.Pos()), use.Sel)
			}
		}
	}
}

func TestDefineSeesLayoutsUnlessTheyAreHidden(t *testing.T) {
	s, tape := autograd.Default, autograd.Internal(friend.Key{})
	x := op.Reshard(s, op.Ones(s, []int{4}), dist.NewMesh([]int{2}, nil, nil), dist.Placements{dist.Shard(0)})
	for _, hidden := range []bool{false, true} {
		var seen []bool
		look := func(d *autograd.Def) { seen = append(seen, d.Mesh != nil, d.In(0).IsSharded(0)) }
		params := []bridge.Param{{Name: "x", Kind: bridge.KindTensor}}
		r := &autograd.Op{Name: "look", Params: params, Define: func(d *autograd.Def) {
			look(d)
			tape.OnMesh(d, look)
			autograd.DefineCast(d, d.In(0).DType)
		}}
		if hidden {
			tape.HideLayouts(r)
		}
		result := s.Apply(nil, r, []bridge.Arg{bridge.Pack(x)})[0]
		assert.Equal(t, []bool{!hidden, !hidden, true, true}, seen)
		assert.True(t, result.Spec().IsSharded(0))
	}
}
