package checkpoint

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint/internal/index"
	"github.com/meshcast/meshcast/checkpoint/internal/region"
	"github.com/meshcast/meshcast/checkpoint/internal/safetensors"
	"github.com/meshcast/meshcast/checkpoint/internal/strictjson"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// The names that Hugging Face gives to a model's files.
const (
	modelFile  = "model.safetensors"
	modelIndex = "model.safetensors.index.json"
)

// stored is a whole tensor in files.
type stored struct {
	name   string
	spec   *dist.Spec
	chunks []chunk
}

// into returns the reads that fill the parts or, with nil, that check every chunk.
func (t stored) into(parts []region.Part) (items []incoming) {
	meeting := region.Among(parts)
	for _, c := range t.chunks {
		if filled := meeting(c.box); filled != nil || parts == nil {
			items = append(items, incoming{c, filled})
		}
	}
	return items
}

func storedEntry(file *dataFile, e *safetensors.Entry) stored {
	return stored{e.Name, dist.DenseSpec(e.DType, e.Shape), []chunk{{box: region.Whole(e.Shape), file: file, entry: e}}}
}

// Load returns the dense tensors of a safetensors file, a model folder or a checkpoint,
// which the caller holds. They are on the scope's default device, or the CPU if that is meta. It never communicates.
func Load(s *autograd.Scope, path string) []Named {
	defer fault.Name("load")
	c, files := s.Context("load"), &fileSet{}
	defer c.Stream.Close()
	defer files.close()
	tensors := files.tensorsAt(&c.Stream, path)
	var values []*dist.Value
	defer releaseValues(&values)
	var reads []incoming
	device := s.Device
	if device == tensor.Meta {
		device = tensor.CPU
	}
	for _, t := range tensors {
		values = append(values, readValue(c, t.spec, device, t.into, &reads))
	}
	fill(&c.Stream, reads)
	loaded := make([]Named, len(tensors))
	for i, t := range tensors {
		loaded[i] = Named{t.name, s.Wrap(values[i].Retain())}
	}
	return loaded
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func isFolder(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}

func requirePath(path string) {
	if path == "" {
		fault.Raise(fault.Value, "path must not be empty")
	}
}

// tensorsAt opens a file, a model folder or a checkpoint. As in transformers, a single file goes before an index.
func (files *fileSet) tensorsAt(s *tensor.Stream, path string) (tensors []stored) {
	files.holdStill(s, path)
	if err := nothingSaved(path); err != nil {
		panic(err)
	}
	switch {
	case strings.HasSuffix(path, ".safetensors.index.json"):
		return files.tensorsOfModel(path)
	case !isFolder(path):
		file := files.open(path)
		for _, e := range file.header.Entries {
			tensors = append(tensors, storedEntry(file, e))
		}
		slices.SortFunc(tensors, func(a, b stored) int { return strings.Compare(a.name, b.name) })
		return tensors
	case isCheckpoint(path):
		return files.checkpoint(path).allTensors()
	case exists(filepath.Join(path, modelFile)):
		return files.tensorsAt(s, filepath.Join(path, modelFile))
	case exists(filepath.Join(path, modelIndex)):
		return files.tensorsOfModel(filepath.Join(path, modelIndex))
	}
	refusePickledModel(path)
	refuse(path, "%s is missing from the folder, and so are %s and %s", modelFile, modelIndex, index.Name)
	return nil
}

func isPickledModel(name string) bool {
	return strings.HasPrefix(name, "pytorch_model") && strings.HasSuffix(name, ".bin")
}

func refusePickledModel(folder string) {
	entries, _ := os.ReadDir(folder)
	for _, entry := range entries {
		if isPickledModel(entry.Name()) {
			refuse(filepath.Join(folder, entry.Name()),
				"the folder has its weights only as a pickle, and pickles can run code; convert it to %s", modelFile)
		}
	}
}

// weightMap returns the file of each tensor, inside the index's folder.
func weightMap(indexPath string) map[string]string {
	text := strictjson.WithoutMark(readText(indexPath))
	checkRead(indexPath, safetensors.Recognise(text))
	var parsed struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	if _, err := strictjson.Unmarshal(text, &parsed); err != nil {
		refuse(indexPath, "it is not a valid index: %v", err)
	}
	if parsed.WeightMap == nil {
		refuse(indexPath, "it has no weight_map")
	}
	for _, name := range slices.Sorted(maps.Keys(parsed.WeightMap)) {
		// Links may lead anywhere, since Hugging Face's cache is made of them.
		if file := parsed.WeightMap[name]; !filepath.IsLocal(file) {
			refuse(indexPath, "it puts %q in %q, which is outside its folder", name, file)
		}
	}
	return parsed.WeightMap
}

func (files *fileSet) tensorsOfModel(indexPath string) (tensors []stored) {
	places, found := weightMap(indexPath), map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(places)) {
		file := files.open(filepath.Join(filepath.Dir(indexPath), places[name]))
		if e := file.entries[name]; e != nil {
			tensors = append(tensors, storedEntry(file, e))
			found[name] = true
		} else if !files.looseIndex {
			refuse(file.path, "the tensor %q is missing, though %s puts it here", name, filepath.Base(indexPath))
		}
	}
	if !files.looseIndex {
		return tensors
	}
	for _, path := range slices.Sorted(maps.Keys(files.byPath)) {
		for _, e := range files.byPath[path].header.Entries {
			if !found[e.Name] {
				tensors = append(tensors, storedEntry(files.byPath[path], e))
				found[e.Name] = true
			}
		}
	}
	return tensors
}
