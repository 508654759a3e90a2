package checkpoint

import (
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"

	"github.com/meshcast/meshcast/checkpoint/internal/durable"
	"github.com/meshcast/meshcast/checkpoint/internal/index"
	"github.com/meshcast/meshcast/checkpoint/internal/region"
	"github.com/meshcast/meshcast/checkpoint/internal/safetensors"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/pool"
	"github.com/meshcast/meshcast/tensor"
)

// refuse raises an error about a file that cannot be loaded.
func refuse(path, format string, args ...any) {
	fault.Raise(fault.Checkpoint, "%s: "+format, append([]any{path}, args...)...)
}

func checkRead(path string, err error) {
	if err == nil {
		return
	}
	failure := fault.New(fault.Checkpoint, "%s: %v", path, err)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		// Only a path with nothing saved is an fs.ErrNotExist, or a run would start afresh over a damaged checkpoint.
		refuse(path, "it is missing")
	case errors.Is(err, io.EOF):
		failure.Message = path + ": it was truncated while it was being read"
	case errors.As(err, new(*fs.PathError)):
		failure = fault.New(fault.OS, "cannot read %s: %v", path, durable.Reason(err))
	}
	failure.Cause = err
	panic(failure)
}

// sizeOf refuses anything but an ordinary file, since opening a pipe would wait for ever.
func sizeOf(path string) int {
	info, err := os.Stat(path)
	checkRead(path, err)
	if !info.Mode().IsRegular() {
		refuse(path, "it is not an ordinary file")
	}
	return int(info.Size())
}

func readText(path string) []byte {
	if size := sizeOf(path); size > index.MaxBytes {
		refuse(path, "it has %d bytes, which is too many for an index", size)
	}
	text, err := os.ReadFile(path)
	checkRead(path, err)
	return text
}

// dataFile is a safetensors file whose header has been read.
type dataFile struct {
	path string
	// open is nil if the file is opened for each read. Then info tells whether it is still the same.
	open    *os.File
	info    fs.FileInfo
	header  *safetensors.Header
	entries map[string]*safetensors.Entry
}

func (f *dataFile) readAt(data []byte, offset int) {
	file := f.open
	if file == nil {
		file = openFile(f.path)
		defer func() { _ = file.Close() }()
		now, err := file.Stat()
		checkRead(f.path, err)
		if !os.SameFile(now, f.info) || now.Size() != f.info.Size() || !now.ModTime().Equal(f.info.ModTime()) {
			refuse(f.path, "it changed while it was being read")
		}
	}
	_, err := file.ReadAt(data, int64(offset))
	checkRead(f.path, err)
}

func (f *dataFile) close() {
	if f.open != nil {
		_ = f.open.Close()
		f.open = nil
	}
}

func openFile(path string) *os.File {
	sizeOf(path)
	file, err := os.Open(path)
	checkRead(path, err)
	return file
}

// fileSet reads each file's header once.
type fileSet struct {
	byPath map[string]*dataFile
	unlock func()
	// looseIndex lets a model's index differ from what its files hold.
	looseIndex bool
}

func (files *fileSet) open(path string) *dataFile {
	if files.byPath[path] != nil {
		return files.byPath[path]
	}
	if files.byPath == nil {
		files.byPath = map[string]*dataFile{}
	}
	f := &dataFile{path: path, open: openFile(path), entries: map[string]*safetensors.Entry{}}
	files.byPath[path] = f
	var err error
	f.info, err = f.open.Stat()
	checkRead(path, err)
	f.header, err = safetensors.Read(f.open, int(f.info.Size()))
	checkRead(path, err)
	for _, e := range f.header.Entries {
		f.entries[e.Name] = e
	}
	if len(files.byPath) > durable.MostOpen {
		f.close()
	}
	return f
}

func (files *fileSet) close() {
	for _, f := range files.byPath {
		f.close()
	}
	if files.unlock != nil {
		files.unlock()
	}
}

// chunk is a box of a tensor, stored as an entry of a file.
type chunk struct {
	box   region.Box
	file  *dataFile
	entry *safetensors.Entry
	// sums has four bytes for each block, and is nil in a plain safetensors file.
	sums []byte
}

// incoming is a chunk and the parts that it helps to fill. Without parts, all of it is read and checked.
type incoming struct {
	chunk
	parts []region.Part
}

// allocate returns a value with arbitrary contents, which the caller holds.
func allocate(spec *dist.Spec) *dist.Value {
	var s tensor.Stream
	defer s.Close()
	return dist.NewValue(spec, func(_ int, box dist.Box) tensor.Dense { return s.Allocate(box.Geometry) })
}

// fill reads, in parallel and once each, the blocks that hold anything for the parts.
func fill(s *tensor.Stream, items []incoming) {
	sizes := make([]int, len(items))
	for i, item := range items {
		sizes[i] = item.entry.Bytes()
	}
	eachSpan(s, sizes, func(s *tensor.Stream, at span) {
		item := &items[at.item]
		if data, unbroken := region.Memory(item.run(at.start, at.stop), item.parts); unbroken {
			item.read(data, at.start)
			return
		}
		for start := at.start; start < at.stop; {
			stop := start
			for stop < at.stop && item.needs(stop, min(stop+index.BlockBytes, at.stop)) {
				stop = min(stop+index.BlockBytes, at.stop)
			}
			if start < stop {
				item.scatter(s, start, stop)
			}
			start = stop + index.BlockBytes
		}
	})
}

// run returns the boxes between two byte offsets.
func (c *chunk) run(start, stop int) []region.Box {
	return c.box.Run(start/c.entry.DType.Size(), stop/c.entry.DType.Size())
}

func (in *incoming) needs(start, stop int) bool {
	run := in.run(start, stop)
	return in.parts == nil ||
		slices.ContainsFunc(in.parts, func(part region.Part) bool { return slices.ContainsFunc(run, part.Meets) })
}

func (in *incoming) scatter(s *tensor.Stream, start, stop int) {
	flat := s.New(in.entry.DType, tensor.Shape{(stop - start) / in.entry.DType.Size()})
	in.read(region.Bytes(flat), start)
	region.Pair(s, in.run(start, stop), flat, in.parts, func(inRun, inPart tensor.Dense) { s.Copy(inPart, inRun) })
}

// read fills data with whole blocks, and checks them.
func (c *chunk) read(data []byte, start int) {
	pool.Populate(data)
	c.file.readAt(data, c.entry.Offset+start)
	for at := 0; c.sums != nil && at < len(data); at += index.BlockBytes {
		if index.Sum(data[at:min(at+index.BlockBytes, len(data))]) != binary.BigEndian.Uint32(c.sums[index.SumBytes(start+at):]) {
			refuse(c.file.path, "it is damaged: the checksum of %q does not match, in the block at byte %d",
				c.entry.Name, c.entry.Offset+start+at)
		}
	}
	if c.entry.DType == tensor.Bool {
		// Kernels count on true being 1.
		for i, b := range data {
			data[i] = min(b, 1)
		}
	}
}
