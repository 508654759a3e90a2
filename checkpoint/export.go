package checkpoint

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint/internal/durable"
	"github.com/meshcast/meshcast/checkpoint/internal/region"
	"github.com/meshcast/meshcast/checkpoint/internal/safetensors"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// Named is a tensor with its name in a file.
type Named struct {
	Name   string
	Tensor *autograd.Tensor
}

// Options are the choices of Save.
type Options struct {
	// Metadata goes into the header of each file.
	Metadata map[string]string
	// MaxShardBytes, if positive, asks for a model folder whose files hold at most that much data, or one tensor.
	MaxShardBytes int
}

// Save writes the global values as one safetensors file or, if path is a folder or ends
// in a separator, as a model folder. If any is distributed, every process must call it.
func Save(s *autograd.Scope, tensors []Named, path string, options Options) {
	defer fault.Name("save")
	c := s.Context("save")
	defer c.Stream.Close()
	var values []*dist.Value
	defer releaseValues(&values)
	entries, shared := make([]*safetensors.Entry, len(tensors)), false
	for i, t := range tensors {
		values = append(values, valueToSave(c, t.Tensor))
		entries[i] = &safetensors.Entry{Name: t.Name, DType: values[i].Spec.DType, Shape: values[i].Spec.Shape}
		shared = shared || values[i].Spec.IsDist()
	}
	c.Force(values...)
	if shared {
		// Tensors in another order would be gathered into mixtures of each other.
		requireAgreement(c, "the tensors", func() (text []byte) {
			for i, t := range tensors {
				text = fmt.Appendf(text, "%q (%v)\n", t.Name, values[i].Spec)
			}
			return text
		})
	}
	out := &export{}
	defer out.discard()
	var steps patient
	write := func(step func()) {
		if isLeader() || !shared {
			steps.do(step)
		}
	}
	write(func() { out.begin(&c.Stream, entries, path, options) })
	for i, v := range values {
		if v.Device() != tensor.CPU && goesByShard(v.Spec) {
			write(func() { out.writeShards(c, entries[i], v) })
			continue
		}
		whole := gathered(c, v)
		write(func() { out.write(&c.Stream, entries[i], whole) })
		whole.Release()
		c.Stream.Close()
	}
	write(out.commit)
	if shared {
		everyone(c, "the end of a save", steps.raise)
	}
	steps.raise()
}

// goesByShard reports whether this process has every shard, and each makes runs in a file that are worth a write.
func goesByShard(spec *dist.Spec) bool {
	const shortestRunBytes = 512
	if spec.IsPartial() || spec.IsDist() && dist.ProcessCount() > 1 {
		return false
	}
	return boxOf(devices.FirstBox(spec)).Stretch(spec.Shape)*spec.DType.Size() >= shortestRunBytes
}

// gathered returns v in the host's memory, with all of it in this process. The caller holds it.
func gathered(c *dist.Context, v *dist.Value) *dist.Value {
	spec := withoutSums(v.Spec)
	if dist.ProcessCount() > 1 {
		spec = spec.On(nil, nil)
	}
	copied := devices.Transfer(c, v, tensor.CPU)
	defer copied.Release()
	return c.Reshard(copied, spec)
}

// export is a file or a model folder on its way to the disk.
type export struct {
	folder string
	claim  *durable.Claim
	files  durable.Files
	fileOf map[*safetensors.Entry]*durable.File
	// index is the text of a sharded model's index, and replaced lists the files of the model that was there.
	index    []byte
	replaced []string
	// shards lists the new files of a sharded model.
	shards []string
	unlock func()
}

func checkNames(entries []*safetensors.Entry, metadata map[string]string) {
	seen := map[string]bool{safetensors.MetadataKey: true}
	for _, e := range entries {
		if seen[e.Name] || !utf8.ValidString(e.Name) {
			fault.Raise(fault.Value, "the names of tensors must be valid text, distinct and not %s, got %q",
				safetensors.MetadataKey, e.Name)
		}
		seen[e.Name] = true
	}
	for key, text := range metadata {
		if !utf8.ValidString(key) || !utf8.ValidString(text) {
			fault.Raise(fault.Value, "metadata must be valid text, got %q: %q", key, text)
		}
	}
}

func (x *export) begin(s *tensor.Stream, entries []*safetensors.Entry, path string, options Options) {
	requirePath(path)
	checkNames(entries, options.Metadata)
	x.fileOf = map[*safetensors.Entry]*durable.File{}
	if options.MaxShardBytes <= 0 && !isFolder(path) && !os.IsPathSeparator(path[len(path)-1]) {
		x.folder = filepath.Dir(path)
		// Only a save that locks the folder may remove a model's files.
		durable.Sweep(x.folder, func([]string) bool { return false })
		x.claim = durable.NewClaim(x.folder, path)
		x.add(path, entries, options.Metadata)
		return
	}
	if isCheckpoint(path) {
		fault.Raise(fault.Value, "%s holds a checkpoint, which load would find first; name a file, or another folder",
			path)
	}
	x.folder = path
	durable.MakeFolder(path)
	// Each process of a job may save the same dense model here, and one must not remove the shards of another.
	x.unlock = durable.Lock(path, true, s.CheckInterrupt)
	durable.Sweep(path, x.removeUnusedShards)
	x.claim = durable.NewClaim(path, path)
	// transformers refuses a file that names no framework.
	metadata := map[string]string{"format": "pt"}
	maps.Copy(metadata, options.Metadata)
	shards := shardsOf(entries, options.MaxShardBytes)
	old, _ := shardFilesIn(path)
	if len(shards) == 1 {
		x.replaced = append([]string{modelIndex}, old...)
		x.add(filepath.Join(path, modelFile), entries, metadata)
		return
	}
	x.replaced = append([]string{modelFile}, old...)
	places, total := map[string]string{}, 0
	for i, shard := range shards {
		name := fmt.Sprintf("model-%05d-of-%05d.safetensors", i+1, len(shards))
		if _, listed := slices.BinarySearch(old, name); listed || exists(filepath.Join(path, name)) {
			// The old model must stay whole until the new index takes over.
			name = strings.Replace(name, ".", "-"+durable.Token()+".", 1)
		}
		x.add(filepath.Join(path, name), shard, metadata)
		x.shards = append(x.shards, name)
		for _, e := range shard {
			places[e.Name], total = name, total+e.Bytes()
		}
	}
	x.index = marshal(map[string]any{"metadata": map[string]int{"total_size": total}, "weight_map": places})
}

func marshal(value any) []byte {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return text
}

func shardsOf(entries []*safetensors.Entry, limit int) (shards [][]*safetensors.Entry) {
	first, size := 0, 0
	for i, e := range entries {
		size += e.Bytes()
		if limit > 0 && size > limit && i > first {
			shards, first, size = append(shards, entries[first:i]), i, e.Bytes()
		}
	}
	return append(shards, entries[first:])
}

func isShardName(name string) bool {
	numbered, _ := filepath.Match("model-*-of-*.safetensors", name)
	return numbered && filepath.Base(name) == name
}

// shardFilesIn lists, in order, the numbered files that a folder's index names. It fails if that cannot be read.
func shardFilesIn(folder string) (names []string, ok bool) {
	path := filepath.Join(folder, modelIndex)
	err := fault.Try(func() { names = machinery{}.ModelFiles(path) })
	return slices.DeleteFunc(names, func(name string) bool { return !isShardName(name) }), err == nil || !exists(path)
}

// removeUnusedShards takes the files that a killed save was putting in place or removing.
func (x *export) removeUnusedShards(names []string) (done bool) {
	inUse, done := shardFilesIn(x.folder)
	if !done {
		return false
	}
	// The index that lets the files go must be on the disk first.
	durable.SyncFolder(x.folder)
	for _, name := range names {
		path := filepath.Join(x.folder, name)
		if _, used := slices.BinarySearch(inUse, name); !used && isShardName(name) {
			done = (os.Remove(path) == nil || !exists(path)) && done
		}
	}
	return done
}

func (x *export) add(path string, entries []*safetensors.Entry, metadata map[string]string) {
	header, err := safetensors.Lay(entries, metadata)
	durable.Check(path, err)
	file := x.files.Add(x.claim.Replacement(path))
	file.Write(header.Raw, 0)
	for _, e := range entries {
		x.fileOf[e] = file
	}
}

// write takes a value that this process holds all of.
func (x *export) write(s *tensor.Stream, e *safetensors.Entry, v *dist.Value) {
	emit(s, []outgoing{allOf(v)}, func(at span, data []byte) { x.fileOf[e].Write(data, e.Offset+at.start) })
}

// writeShards is write for a value on a device.
func (x *export) writeShards(c *dist.Context, e *safetensors.Entry, v *dist.Value) {
	size := e.DType.Size()
	for _, position := range v.Spec.Distinct() {
		shard := download(c, v, position)
		run := shard.Stretch(e.Shape) * size
		emit(&c.Stream, []outgoing{{shard.Box, e.DType, []region.Part{shard}}}, func(at span, data []byte) {
			for start := at.start; start < at.stop; {
				stop := min(start-start%run+run, at.stop)
				x.fileOf[e].Write(data[start-at.start:stop-at.start], e.Offset+shard.IndexIn(e.Shape, start/size)*size)
				start = stop
			}
		})
		c.Stream.Close()
	}
}

func (x *export) commit() {
	for _, file := range x.files {
		file.Sync()
	}
	if x.replaced != nil {
		x.claim.List(slices.Concat(x.shards, x.replaced))
	}
	x.files.Commit()
	durable.SyncFolder(x.folder)
	if x.index != nil {
		x.claim.Replacement(filepath.Join(x.folder, modelIndex)).Finish(x.index)
		durable.SyncFolder(x.folder)
	}
	for _, name := range x.replaced {
		if path := filepath.Join(x.folder, name); exists(path) {
			durable.Check(path, os.Remove(path))
		}
	}
	if x.replaced != nil {
		durable.SyncFolder(x.folder)
	}
	x.claim.Done()
}

func (x *export) discard() {
	x.files.Discard()
	x.claim.Release()
	if x.unlock != nil {
		x.unlock()
	}
}
