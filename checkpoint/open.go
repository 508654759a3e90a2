package checkpoint

import (
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/meshcast/meshcast/checkpoint/internal/durable"
	"github.com/meshcast/meshcast/checkpoint/internal/index"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

func isCheckpoint(path string) bool { return exists(filepath.Join(path, index.Name)) }

// nothingSavedAt reports whether path does not exist, or is a folder with no index and no
// weights, apart from those of a first save that did not finish.
func nothingSavedAt(path string) bool {
	entries, err := os.ReadDir(path)
	if err != nil {
		_, err = os.Lstat(path)
		return errors.Is(err, fs.ErrNotExist)
	}
	return !slices.ContainsFunc(entries, func(entry fs.DirEntry) bool {
		name := entry.Name()
		if token := rankFileName.FindStringSubmatch(name); token != nil {
			return !exists(filepath.Join(path, journalOf(token[1])))
		}
		return name == index.Name || name == modelIndex || isPickledModel(name) || filepath.Ext(name) == ".safetensors"
	})
}

// nothingSaved returns the one error that is an fs.ErrNotExist, or nil if path has anything saved.
func nothingSaved(path string) error {
	requirePath(path)
	if !nothingSavedAt(path) {
		return nil
	}
	failure := fault.New(fault.Checkpoint, "%s: it is missing", path)
	failure.Cause = fs.ErrNotExist
	if exists(path) {
		failure.Message = fmt.Sprintf("%s: no save to the folder has finished: %s and %s are missing",
			path, index.Name, modelFile)
	}
	return failure
}

func readIndex(folder string) *index.Index {
	if exists(folder) && !isFolder(folder) {
		// A pickle or a pointer is named as such.
		files := &fileSet{}
		defer files.close()
		files.open(folder)
		refuse(folder, "it is a single safetensors file, not a checkpoint's folder; read it with load")
	}
	if !isCheckpoint(folder) &&
		(exists(filepath.Join(folder, modelFile)) || exists(filepath.Join(folder, modelIndex))) {
		refuse(folder, "%s is missing: this is a model folder, not a checkpoint; read it with load", index.Name)
	}
	if !isCheckpoint(folder) {
		refusePickledModel(folder)
	}
	path := filepath.Join(folder, index.Name)
	x, err := index.Parse(readText(path))
	checkRead(path, err)
	return x
}

// opened is a checkpoint whose index has been read.
type opened struct {
	*index.Index
	folder string
	files  *fileSet
}

// holdStill keeps saves out of the folder until the files close.
func (files *fileSet) holdStill(s *tensor.Stream, folder string) {
	if files.unlock == nil && isFolder(folder) {
		files.unlock = durable.Lock(folder, false, s.CheckInterrupt)
	}
}

func (files *fileSet) checkpoint(folder string) *opened {
	return &opened{readIndex(folder), folder, files}
}

// file opens one of the checkpoint's files, and checks its size and its header.
func (o *opened) file(name string) *dataFile {
	path, want := filepath.Join(o.folder, name), o.Files[name]
	if file := o.files.byPath[path]; file != nil {
		return file
	}
	file := o.files.open(path)
	if file.header.FileBytes != want.Bytes || index.HexSum(file.header.Raw) != want.HeaderChecksum {
		refuse(path,
			"it is damaged, or from another checkpoint: its size or the checksum of its header does not match the index")
	}
	return file
}

// checkFiles checks the size and the header of one file in every few.
func (o *opened) checkFiles(first, step int) {
	all := slices.Sorted(maps.Keys(o.Files))
	for i := first; i < len(all); i += step {
		o.file(all[i])
	}
}

// tensor returns a stored tensor with only some of its chunks, and opens only their files.
func (o *opened) tensor(name string, wanted []index.Chunk) stored {
	t := o.Tensors[name]
	found := stored{name: name, spec: dist.DenseSpec(t.ElementType(), t.Shape)}
	for _, c := range wanted {
		file := o.file(c.File)
		e := file.entries[c.Entry]
		if e == nil || e.DType != found.spec.DType || !e.Shape.Equal(c.Shape) {
			refuse(file.path, "the entry %q is missing, or is not %v %v as the index says",
				c.Entry, found.spec.DType, c.Shape)
		}
		sums, _ := hex.DecodeString(c.Checksums)
		found.chunks = append(found.chunks, chunk{c.Box(), file, e, sums})
	}
	return found
}

// allTensors names each tensor by the keys that lead to it, and a tied one by each.
func (o *opened) allTensors() (tensors []stored) {
	o.checkFiles(0, 1)
	taken := names{}
	o.State.Walk(nil, func(at index.Path, n *Node) {
		if n.Type == Tensor {
			t := o.tensor(n.Value, o.Tensors[n.Value].Chunks)
			t.name = taken.claim(underParameter(at, o.Tensors[n.Value].Parameter).Dotted())
			tensors = append(tensors, t)
		}
	})
	return tensors
}
