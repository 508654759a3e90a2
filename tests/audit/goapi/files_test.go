package goapi

import (
	"os"
	"path/filepath"

	mc "github.com/meshcast/meshcast"
)

// inFolder runs fn with a temporary folder.
func inFolder(fn func(folder string) tensors) tensors {
	folder, err := os.MkdirTemp("", "audit")
	expect(err == nil, "%v", err)
	defer func() { _ = os.RemoveAll(folder) }()
	return fn(folder)
}

func init() {
	add(entry{family: reading, covers: "Save", tensors: matrixAndVector, apart: true, call: func(t tensors) tensors {
		return inFolder(func(folder string) tensors {
			path := filepath.Join(folder, "file")
			saveErr := mc.Save(map[string]*mc.Tensor{"x": t[0], "y": t[1]}, path)
			loaded, err := mc.Load(path)
			expect(saveErr == nil && err == nil, "%v, %v", saveErr, err)
			return tensors{loaded["x"], loaded["y"]}
		})
	}})
}
