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
	add(entry{family: reading, covers: "SaveState", tensors: matrixAndVector, apart: true, call: func(t tensors) tensors {
		return inFolder(func(folder string) tensors {
			saveErr := mc.SaveState(mc.State{"x": t[0], "y": t[1]}, folder)
			loaded, err := mc.Load(folder)
			expect(saveErr == nil && err == nil, "%v, %v", saveErr, err)
			return tensors{loaded["x"], loaded["y"]}
		})
	}})
	add(entry{family: assignment, covers: "LoadState", tensors: matrixAndVector, apart: true, call: func(t tensors) tensors {
		return inFolder(func(folder string) tensors {
			p := newPair(t)
			saveErr := mc.SaveState(mc.State{"model": newPair(tensors{t[0].Unshard().Tanh(), t[1].Unshard().Neg()})}, folder)
			err := mc.LoadState(mc.State{"model": p}, folder, mc.RestoreRandom(false))
			expect(saveErr == nil && err == nil, "%v, %v", saveErr, err)
			expect(layoutOf(p.W) == layoutOf(t[0]) && layoutOf(p.B) == layoutOf(t[1]), "the load changed a layout")
			return tensors{p.W.Detach(), p.B.Detach()}
		})
	}})
}
