// Package index reads and writes the JSON index of a checkpoint, which docs/checkpoint-format.md defines.
package index

import (
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/checkpoint/internal/region"
	"github.com/meshcast/meshcast/checkpoint/internal/safetensors"
	"github.com/meshcast/meshcast/checkpoint/internal/strictjson"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

const (
	// Name is the index's name in its folder.
	Name = "meshcast-index.json"
	// Version is the newest version that this release reads, and the one that it writes.
	Version = 1
	// BlockBytes is what one checksum covers, and so the least that is read.
	BlockBytes = 64 << 10

	format = "meshcast-checkpoint"
)

// Index says what a checkpoint holds, and where.
type Index struct {
	Format   string `json:"format"`
	Version  int    `json:"version"`
	Checksum string `json:"checksum"`
	// Random is the position of the default generator in process 0.
	Random string `json:"random"`
	// RandomByProcess has every process's, if they differ.
	RandomByProcess []string          `json:"random_by_process,omitempty"`
	State           *Node             `json:"state"`
	Files           map[string]File   `json:"files"`
	Tensors         map[string]Stored `json:"tensors"`
}

// SetRandom records the position of each process's default generator.
func (x *Index) SetRandom(draws []string) {
	x.Random = draws[0]
	if slices.ContainsFunc(draws, func(draw string) bool { return draw != x.Random }) {
		x.RandomByProcess = draws
	}
}

// RandomOf returns a process's own position in a job of the size that saved it, or else process 0's.
func (x *Index) RandomOf(process, processes int) string {
	if len(x.RandomByProcess) == processes {
		return x.RandomByProcess[process]
	}
	return x.Random
}

// File describes a safetensors file in the index's folder.
type File struct {
	Bytes          int    `json:"bytes"`
	HeaderChecksum string `json:"header_checksum"`
}

// Stored is a global tensor, which its chunks cover exactly.
type Stored struct {
	DType  string       `json:"dtype"`
	Shape  tensor.Shape `json:"shape"`
	Chunks []Chunk      `json:"chunks"`
	// Parameter names the tensor that this is an optimizer's state for, if the checkpoint has that too.
	Parameter string `json:"parameter,omitempty"`
}

// Chunk is a box of a tensor, stored as one entry of a file.
type Chunk struct {
	File   string       `json:"file"`
	Entry  string       `json:"entry"`
	Corner []int        `json:"corner"`
	Shape  tensor.Shape `json:"shape"`
	// Checksums has eight hex digits for each block.
	Checksums string `json:"checksums"`
}

// Box returns the chunk's place in its tensor.
func (c Chunk) Box() region.Box { return region.Box{Corner: c.Corner, Shape: c.Shape} }

// ElementType returns the dtype of a tensor from a parsed index.
func (t Stored) ElementType() tensor.DType {
	dtype, _ := safetensors.ParseDType(t.DType)
	return dtype
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Sum returns the CRC-32C of data.
func Sum(data []byte) uint32 { return crc32.Checksum(data, castagnoli) }

// HexSum returns Sum as the index spells it.
func HexSum(data []byte) string { return fmt.Sprintf("%08x", Sum(data)) }

// SumBytes returns the size of the checksums for that much data.
func SumBytes(dataBytes int) int { return (dataBytes + BlockBytes - 1) / BlockBytes * crc32.Size }

// Encode returns the text of an index, and fills in the format, the version and the checksum.
func (x *Index) Encode() ([]byte, error) {
	x.Format, x.Version = format, Version
	text, err := json.Marshal(x)
	if err != nil {
		return nil, err
	}
	document, err := strictjson.Parse(text)
	if err != nil {
		return nil, err
	}
	members, _ := document.(map[string]any)
	x.Checksum = contentSum(members)
	text, err = json.Marshal(x)
	return append(text, '\n'), err
}

// contentSum depends on what the JSON says and not on how it is spelled, so an editor may save it again.
func contentSum(members map[string]any) string {
	delete(members, "checksum")
	return HexSum(bencode(nil, members))
}

func bencode(out []byte, value any) []byte {
	switch v := value.(type) {
	case string:
		return append(append(strconv.AppendInt(out, int64(len(v)), 10), ':'), v...)
	case []any:
		out = append(out, 'l')
		for _, item := range v {
			out = bencode(out, item)
		}
	case map[string]any:
		out = append(out, 'd')
		for _, key := range slices.Sorted(maps.Keys(v)) {
			out = bencode(bencode(out, key), v[key])
		}
	case json.Number:
		out = append(append(out, 'i'), v...)
	default:
		out = fmt.Append(append(out, 'i'), v)
	}
	return append(out, 'e')
}

// Parse returns an index that is consistent in itself.
func Parse(text []byte) (*Index, error) {
	text = strictjson.WithoutMark(text)
	if err := safetensors.Recognise(text); err != nil {
		return nil, err
	}
	x := &Index{}
	document, err := strictjson.Unmarshal(text, x)
	members, _ := document.(map[string]any)
	switch {
	case members == nil && err != nil:
		return nil, fmt.Errorf("it is truncated or damaged: %w", err)
	case x.Format != format:
		return nil, fmt.Errorf("it is damaged, or not the index of a checkpoint: its format is not %q", format)
	case x.Version > Version:
		return nil, fmt.Errorf(
			"it has format version %d, which is newer than the %d that this release reads; upgrade meshcast",
			x.Version, Version)
	case err != nil:
		return nil, fmt.Errorf("it is damaged: %w", err)
	case x.Version < 1:
		return nil, errors.New("it is damaged: it has no valid format version")
	}
	// A particular fault says more than the checksum does.
	if err := x.check(); err != nil {
		return nil, fmt.Errorf("it is not a valid index: %w", err)
	}
	if contentSum(members) != x.Checksum {
		return nil, errors.New("it is damaged, or a value in it was edited: its checksum does not match")
	}
	return x, nil
}

func checkFileName(name string) error {
	if name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\\:\x00") {
		return fmt.Errorf("the file %q is not a plain name, and could lie outside the folder", name)
	}
	return nil
}

func (x *Index) check() error {
	for _, name := range slices.Sorted(maps.Keys(x.Files)) {
		if err := checkFileName(name); err != nil {
			return err
		}
	}
	used := map[[2]string]bool{}
	for _, name := range slices.Sorted(maps.Keys(x.Tensors)) {
		if err := x.checkTensor(x.Tensors[name], used); err != nil {
			return fmt.Errorf("tensor %q: %w", name, err)
		}
	}
	for _, draw := range append([]string{x.Random}, x.RandomByProcess...) {
		if _, ok := ParseDraw(draw); !ok {
			return errors.New("it needs the position of the default generator")
		}
	}
	if x.State == nil || x.State.Type != Dict {
		return errors.New("it needs a dict as its state")
	}
	return x.State.Check(nil, func(n *Node) error {
		_, isStored := x.Tensors[n.Value]
		if _, isDraw := ParseDraw(n.Value); n.Type == Tensor && isStored || n.Type == Generator && isDraw {
			return nil
		}
		return fmt.Errorf("is the %s %.80q, which is missing or unknown", n.Type, n.Value)
	})
}

func (x *Index) checkTensor(t Stored, used map[[2]string]bool) error {
	dtype, err := safetensors.ParseDType(t.DType)
	if err != nil {
		return err
	}
	if err := fault.Try(func() { t.Shape.Check("its shape") }); err != nil {
		return err
	}
	for _, c := range t.Chunks {
		if err := checkFileName(c.File); err != nil {
			return err
		}
		if _, listed := x.Files[c.File]; !listed || used[[2]string{c.File, c.Entry}] {
			return fmt.Errorf("the file %q is not listed, or its entry %q is used twice", c.File, c.Entry)
		}
		used[[2]string{c.File, c.Entry}] = true
		if !c.fits(t.Shape) {
			return fmt.Errorf("a chunk of shape %v at %v does not fit in shape %v", c.Shape, c.Corner, t.Shape)
		}
		if sums, err := hex.DecodeString(c.Checksums); err != nil ||
			len(sums) != SumBytes(c.Shape.Size()*dtype.Size()) {
			return fmt.Errorf("the chunk %q does not have one checksum for each block", c.Entry)
		}
	}
	if !t.isCovered() {
		return fmt.Errorf("its chunks overlap, or miss a part of shape %v", t.Shape)
	}
	return nil
}

func (c Chunk) fits(shape tensor.Shape) bool {
	if len(c.Corner) != len(shape) || len(c.Shape) != len(shape) {
		return false
	}
	for axis, n := range shape {
		if c.Corner[axis] < 0 || c.Shape[axis] < 1 || c.Shape[axis] > n-c.Corner[axis] {
			return false
		}
	}
	return true
}

// isCovered reports whether chunks that fit hold each element exactly once.
func (t Stored) isCovered() bool {
	tree, left := t.Tree(), t.Shape.Size()
	for _, c := range t.Chunks {
		left -= c.Shape.Size()
		if left < 0 || len(tree.Meeting(c.Box())) > 1 {
			return false
		}
	}
	return left == 0
}

// Tree finds the chunks that meet a box.
func (t Stored) Tree() *region.Tree {
	return region.NewTree(len(t.Chunks), func(i int) region.Box { return t.Chunks[i].Box() })
}
