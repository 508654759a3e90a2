package checkpoint

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint/internal/index"
	"github.com/meshcast/meshcast/checkpoint/internal/safetensors"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// Inspect describes a checkpoint, a model folder or a safetensors file. It reads no tensor data.
func Inspect(path string) string {
	defer fault.Name("inspect")
	files := &fileSet{}
	defer files.close()
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	row := func(format string, args ...any) { _, _ = fmt.Fprintf(table, format+"\n", args...) }
	if isCheckpoint(path) {
		inspectIndex(readIndex(path), row)
	} else {
		for _, t := range files.tensorsAt(&tensor.Stream{}, path) {
			row("%s\t%v", printable(t.name), t.spec)
		}
		row("")
		for _, name := range slices.Sorted(maps.Keys(files.byPath)) {
			row("%s\t%d bytes", printable(filepath.Base(name)), files.byPath[name].header.FileBytes)
		}
	}
	_ = table.Flush()
	return text.String()
}

// printable keeps a file's text from steering the terminal.
func printable(text string) string {
	if quoted := strconv.Quote(text); quoted[1:len(quoted)-1] != text {
		return quoted
	}
	return text
}

func inspectIndex(x *index.Index, row func(format string, args ...any)) {
	row("meshcast checkpoint, format version %d, %d tensors\n", x.Version, len(x.Tensors))
	var list func(at index.Path, n *Node)
	list = func(at index.Path, n *Node) {
		switch name := printable(at.Dotted()); {
		case n.Type == Tensor:
			t := x.Tensors[n.Value]
			row("%s\t%v %v", printable(underParameter(at, t.Parameter).Dotted()), t.ElementType(), t.Shape)
		case n.Type == Dict || n.Holds(Tensor, Dict):
			for i := range n.Items {
				list(at.Child(n, i), n.Items[i])
			}
		case n.IsSequence():
			row("%s\t%s of %d", name, n.Type, len(n.Items))
		default:
			row("%s\t%s", name, strings.TrimSpace(fmt.Sprintf("%s %.60s", n.Type, printable(n.Value))))
		}
	}
	list(nil, x.State)
	row("")
	for _, name := range slices.Sorted(maps.Keys(x.Files)) {
		row("%s\t%d bytes", printable(name), x.Files[name].Bytes)
	}
}

// Verify reads all of a checkpoint, a model folder or a safetensors file, and says what it checked.
func Verify(s *autograd.Scope, path string) string {
	defer fault.Name("verify")
	c, files := s.Context("verify"), &fileSet{}
	defer c.Stream.Close()
	defer files.close()
	tensors := files.tensorsAt(&c.Stream, path)
	var reads []incoming
	for _, t := range tensors {
		reads = append(reads, t.into(nil)...)
	}
	fill(&c.Stream, reads)
	verdict := "the structure is sound; plain safetensors files have no checksums"
	if isCheckpoint(path) {
		verdict = "every checksum matches"
	}
	return fmt.Sprintf("%d tensors in %d files: %s", len(tensors), len(files.byPath), verdict)
}

// Merge writes the tensors of a checkpoint or a model folder as one safetensors file, holding one at a time.
// With a key, such as "model", it takes only what lies under that, and names it from there. It says what it wrote.
func Merge(s *autograd.Scope, path, output, key string) string {
	defer fault.Name("merge")
	c, files, out := s.Context("merge"), &fileSet{}, &export{}
	defer c.Stream.Close()
	defer files.close()
	defer out.discard()
	var tensors []stored
	var entries []*safetensors.Entry
	for _, t := range files.tensorsAt(&c.Stream, path) {
		if name, under := strings.CutPrefix(t.name, key+"."); under && key != "" {
			t.name = name
		} else if key != "" && t.name != key {
			continue
		}
		tensors = append(tensors, t)
		entries = append(entries, &safetensors.Entry{Name: t.name, DType: t.spec.DType, Shape: t.spec.Shape})
	}
	if key != "" && len(tensors) == 0 {
		refuse(path, "it has no tensor under the key %q; inspect lists what it has", key)
	}
	requireApart(output, path, files)
	out.begin(&c.Stream, entries, output, Options{Metadata: map[string]string{"format": "pt"}})
	for i, t := range tensors {
		func() {
			v := allocate(t.spec)
			defer v.Release()
			fill(&c.Stream, t.into(localParts(v)))
			out.write(&c.Stream, entries[i], v)
		}()
	}
	out.commit()
	return fmt.Sprintf("wrote %d tensors to %s", len(tensors), printable(output))
}

// requireApart refuses an output that would replace a part of the input.
func requireApart(output, input string, files *fileSet) {
	target, err := os.Stat(output)
	if err != nil {
		return
	}
	parts := []string{input, filepath.Join(input, index.Name), filepath.Join(input, modelIndex)}
	for path := range files.byPath {
		// Writing to a folder replaces the model in it.
		parts = append(parts, path, filepath.Dir(path))
	}
	for _, path := range parts {
		if info, err := os.Stat(path); err == nil && os.SameFile(info, target) {
			fault.Raise(fault.Value, "the output %s is part of the input, or its folder; name a new file", output)
		}
	}
}
