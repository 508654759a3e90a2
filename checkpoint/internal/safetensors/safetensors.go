// Package safetensors reads and writes the header of a safetensors file: an 8-byte
// little-endian length, then JSON that says where each tensor lies in the rest.
package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"

	"github.com/meshcast/meshcast/checkpoint/internal/strictjson"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

const (
	// MetadataKey is the one name that no tensor can have.
	MetadataKey = "__metadata__"

	lengthBytes    = 8
	maxHeaderBytes = 100_000_000
)

var dtypeNames = map[tensor.DType]string{
	tensor.Bool: "BOOL",
	tensor.Int8: "I8", tensor.Int16: "I16", tensor.Int32: "I32", tensor.Int64: "I64",
	tensor.Uint8: "U8", tensor.Uint16: "U16", tensor.Uint32: "U32", tensor.Uint64: "U64",
	tensor.Float16: "F16", tensor.BFloat16: "BF16", tensor.Float32: "F32", tensor.Float64: "F64",
}

// DTypeName returns the format's name for a dtype.
func DTypeName(dtype tensor.DType) string { return dtypeNames[dtype] }

// ParseDType undoes DTypeName.
func ParseDType(name string) (tensor.DType, error) {
	for dtype, known := range dtypeNames {
		if known == name {
			return dtype, nil
		}
	}
	return 0, fmt.Errorf("meshcast has no dtype %q", name)
}

// Entry is one tensor of a file.
type Entry struct {
	Name  string
	DType tensor.DType
	Shape tensor.Shape
	// Offset counts from the start of the file.
	Offset int
}

// Bytes returns the size of the entry's data.
func (e *Entry) Bytes() int { return e.Shape.Size() * e.DType.Size() }

// Header describes a whole file.
type Header struct {
	// Entries are in the order of their data.
	Entries  []*Entry
	Metadata map[string]string
	// Raw is all that comes before the data.
	Raw       []byte
	FileBytes int
}

// Lay sets the offsets of the entries, whose names differ, so that each is aligned to its elements.
func Lay(entries []*Entry, metadata map[string]string) (*Header, error) {
	h := &Header{Entries: slices.Clone(entries), Metadata: metadata}
	slices.SortStableFunc(h.Entries, func(a, b *Entry) int { return b.DType.Size() - a.DType.Size() })
	members := map[string]any{}
	if len(metadata) > 0 {
		members[MetadataKey] = metadata
	}
	for _, e := range h.Entries {
		e.Offset = h.FileBytes
		h.FileBytes += e.Bytes()
		members[e.Name] = map[string]any{
			"dtype": DTypeName(e.DType), "shape": append([]int{}, e.Shape...),
			"data_offsets": []int{e.Offset, h.FileBytes},
		}
	}
	text, err := json.Marshal(members)
	if err != nil {
		return nil, err
	}
	text = append(text, bytes.Repeat([]byte{' '}, -len(text)&(lengthBytes-1))...)
	if len(text) > maxHeaderBytes {
		return nil, fmt.Errorf("the header would take %d bytes, and the format allows %d", len(text), maxHeaderBytes)
	}
	h.Raw = append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...)
	for _, e := range h.Entries {
		e.Offset += len(h.Raw)
	}
	h.FileBytes += len(h.Raw)
	return h, nil
}

// Read checks the header of a file of the given size. It allocates nothing that the file does not hold.
func Read(file io.ReaderAt, size int) (*Header, error) {
	start := make([]byte, min(size, 64))
	if _, err := file.ReadAt(start, 0); err != nil && size > 0 {
		return nil, err
	}
	h, err := read(file, size, start)
	if err != nil {
		return nil, cmp.Or(Recognise(start), err)
	}
	return h, nil
}

// Recognise says what a file is, from its start, if it is one that people mistake for ours.
func Recognise(start []byte) error {
	isPickle := len(start) > 1 && start[0] == 0x80 && start[1] >= 2 && start[1] <= 5 &&
		(len(start) <= lengthBytes || start[lengthBytes] != '{')
	switch {
	case bytes.HasPrefix(start, []byte("version https://git-lfs")):
		return errors.New("it is a Git LFS pointer, not the data; fetch that with `git lfs pull`")
	case isPickle || bytes.HasPrefix(start, []byte("PK\x03\x04")):
		return errors.New("it is a pickle or a zip archive, as torch.save writes, and pickles can run code; convert it to safetensors")
	}
	return nil
}

func read(file io.ReaderAt, size int, start []byte) (*Header, error) {
	if size < lengthBytes {
		return nil, fmt.Errorf("it is truncated: it has only %d bytes", size)
	}
	length := binary.LittleEndian.Uint64(start)
	if length > maxHeaderBytes {
		return nil, fmt.Errorf(
			"it is damaged or not a safetensors file: its header claims %d bytes, and the format allows %d",
			length, maxHeaderBytes)
	}
	if int(length) > size-lengthBytes {
		return nil, fmt.Errorf(
			"it is truncated or damaged: its header claims %d bytes, and the file has %d", length, size)
	}
	h := &Header{Raw: make([]byte, lengthBytes+length), FileBytes: size}
	if _, err := file.ReadAt(h.Raw, 0); err != nil {
		return nil, err
	}
	if err := h.parse(); err != nil {
		return nil, fmt.Errorf("its header cannot be used: %w", err)
	}
	return h, h.checkCoverage()
}

func (h *Header) parse() error {
	document, err := strictjson.Parse(h.Raw[lengthBytes:])
	if err != nil {
		return err
	}
	members, ok := document.(map[string]any)
	if !ok {
		return errors.New("it is not a JSON object")
	}
	if h.Metadata, ok = texts(members[MetadataKey]); !ok {
		return errors.New(MetadataKey + " must hold only strings")
	}
	delete(members, MetadataKey)
	for name := range members {
		h.Entries = append(h.Entries, &Entry{Name: name})
	}
	slices.SortFunc(h.Entries, func(a, b *Entry) int { return cmp.Compare(a.Name, b.Name) })
	for _, e := range h.Entries {
		if err := e.parse(members[e.Name]); err != nil {
			return fmt.Errorf("tensor %q: %w", e.Name, err)
		}
		e.Offset += len(h.Raw)
	}
	slices.SortStableFunc(h.Entries, func(a, b *Entry) int { return cmp.Or(a.Offset-b.Offset, a.Bytes()-b.Bytes()) })
	return nil
}

func (e *Entry) parse(member any) (err error) {
	fields, _ := member.(map[string]any)
	dtype, hasDType := fields["dtype"].(string)
	shape, hasShape := counts(fields["shape"])
	offsets, _ := counts(fields["data_offsets"])
	if !hasDType || !hasShape || len(offsets) != 2 {
		return errors.New("it needs a dtype, a shape and two data_offsets, in whole numbers that a file can hold")
	}
	if e.DType, err = ParseDType(dtype); err != nil {
		return err
	}
	e.Shape, e.Offset = shape, offsets[0]
	if err := fault.Try(func() { e.Shape.Check("its shape") }); err != nil {
		return err
	}
	if offsets[1]-offsets[0] != e.Bytes() {
		return fmt.Errorf("%v %v takes %d bytes, but its data_offsets are %v", e.DType, e.Shape, e.Bytes(), offsets)
	}
	return nil
}

func counts(value any) ([]int, bool) {
	items, ok := value.([]any)
	numbers := make([]int, len(items))
	for i, item := range items {
		text, _ := item.(json.Number)
		// 60 bits leave room to add a few.
		n, err := strconv.ParseUint(string(text), 10, 60)
		if err != nil {
			return nil, false
		}
		numbers[i] = int(n)
	}
	return numbers, ok
}

func texts(value any) (map[string]string, bool) {
	members, ok := value.(map[string]any)
	all := map[string]string{}
	for key, member := range members {
		if all[key], ok = member.(string); !ok {
			break
		}
	}
	return all, ok || value == nil
}

func (h *Header) checkCoverage() error {
	end := len(h.Raw)
	for _, e := range h.Entries {
		if e.Offset != end {
			return fmt.Errorf("its header cannot be used: tensor %q overlaps the one before it, or leaves a hole",
				e.Name)
		}
		end += e.Bytes()
		if end > h.FileBytes {
			return fmt.Errorf("it is truncated: tensor %q ends at byte %d, and the file has %d",
				e.Name, end, h.FileBytes)
		}
	}
	if end != h.FileBytes {
		return fmt.Errorf("it is damaged: %d bytes at its end belong to no tensor", h.FileBytes-end)
	}
	return nil
}
