package checkpoint

import (
	"encoding/hex"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/meshcast/meshcast/checkpoint/internal/durable"
	"github.com/meshcast/meshcast/checkpoint/internal/index"
	"github.com/meshcast/meshcast/checkpoint/internal/region"
	"github.com/meshcast/meshcast/checkpoint/internal/safetensors"
	"github.com/meshcast/meshcast/checkpoint/internal/share"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/tensor"
)

// slot is a piece's place in a file of this process.
type slot struct {
	file  *durable.File
	entry *safetensors.Entry
	sums  []byte
}

func (to *slot) write(start int, data []byte) {
	sumBlocks(to.sums, start, data)
	to.file.Write(data, to.entry.Offset+start)
}

// rankFiles are the files of this process's ranks.
type rankFiles struct {
	*snapshot
	token  string
	pieces []share.Piece
	// slots is by piece, and nil where another process writes.
	slots  []*slot
	files  []*durable.File
	report report
}

// write has each rank write and sync its pieces, and returns every process's report.
func (snap *snapshot) write(c *dist.Context, folder, token string, ranks []int, pieces []share.Piece) [][]byte {
	w := &rankFiles{snapshot: snap, token: token, pieces: pieces, slots: make([]*slot, len(pieces))}
	w.report = report{index.FormatDraw(random.Default.Peek()), map[string]index.File{}, map[int][]index.Chunk{}}
	defer w.close()
	var steps patient
	steps.do(func() {
		for _, rank := range ranks {
			if dist.ProcessOf(rank) == dist.ProcessIndex() {
				w.create(folder, rank)
			}
		}
		w.writeHeld(&c.Stream)
	})
	for i, p := range pieces {
		if p.Holder != p.Writer {
			w.handOver(c, i, &steps)
		}
	}
	return together(c, "a checkpoint's checksums", func() []byte {
		steps.raise()
		return w.finish(&c.Stream)
	})
}

func (w *rankFiles) create(folder string, rank int) {
	var entries []*safetensors.Entry
	var slots []*slot
	taken := names{}
	for i, p := range w.pieces {
		if t := w.tensors[p.Tensor]; p.Writer == rank {
			e := &safetensors.Entry{Name: taken.claim(entryName(t, p.Box)), DType: t.Spec.DType, Shape: p.Box.Shape}
			w.slots[i] = &slot{entry: e, sums: make([]byte, index.SumBytes(e.Bytes()))}
			entries, slots = append(entries, e), append(slots, w.slots[i])
		}
	}
	name := rankFile(rank, w.token)
	header, err := safetensors.Lay(entries, nil)
	durable.Check(filepath.Join(folder, name), err)
	file := durable.Create(filepath.Join(folder, name))
	w.files = append(w.files, file)
	for _, s := range slots {
		s.file = file
	}
	file.Write(header.Raw, 0)
	w.report.Files[name] = index.File{Bytes: header.FileBytes, HeaderChecksum: index.HexSum(header.Raw)}
}

// entryName tells whoever opens a rank's file which part of a tensor an entry is.
func entryName(t share.Tensor, box region.Box) string {
	if box.Shape.Equal(t.Spec.Shape) {
		return t.Name
	}
	slices := make([]string, len(box.Shape))
	for axis, start := range box.Corner {
		slices[axis] = fmt.Sprintf("%d:%d", start, start+box.Shape[axis])
	}
	return t.Name + "[" + strings.Join(slices, ",") + "]"
}

func (w *rankFiles) writeHeld(s *tensor.Stream) {
	var items []outgoing
	var slots []*slot
	for i, p := range w.pieces {
		if v := w.values[p.Tensor]; w.slots[i] != nil && p.Holder == p.Writer {
			items, slots = append(items, outgoing{p.Box, v.Spec.DType, localParts(v)}), append(slots, w.slots[i])
		}
	}
	emit(s, items, func(at span, data []byte) { slots[at.item].write(at.start, data) })
}

// handOver sends piece i from its holder to its writer, which writes it and lets it go.
func (w *rankFiles) handOver(c *dist.Context, i int, steps *patient) {
	defer c.Stream.Close()
	p := w.pieces[i]
	v := w.values[p.Tensor]
	on := func(rank int) *dist.Spec {
		return dist.DenseSpec(v.Spec.DType, p.Box.Shape).ReplicatedOn(dist.NewMesh([]int{1}, []int{rank}, []string{"checkpoint"}))
	}
	held := dist.NewValue(on(p.Holder), func(int, dist.Box) (view tensor.Dense) {
		for _, part := range localParts(v) {
			if part.Meets(p.Box) {
				view = part.View(p.Box)
			}
		}
		return view
	})
	defer held.Release()
	arrived := c.Reshard(held, on(p.Writer))
	defer arrived.Release()
	if to := w.slots[i]; to != nil {
		steps.do(func() {
			emit(&c.Stream, []outgoing{allOf(arrived)}, func(at span, data []byte) { to.write(at.start, data) })
		})
	}
}

func (w *rankFiles) finish(s *tensor.Stream) []byte {
	s.For(len(w.files), func(i int) { w.files[i].Sync() })
	for _, file := range w.files {
		file.Commit()
	}
	for i, p := range w.pieces {
		if to := w.slots[i]; to != nil {
			w.report.Chunks[p.Tensor] = append(w.report.Chunks[p.Tensor], index.Chunk{
				File: rankFile(p.Writer, w.token), Entry: to.entry.Name, Checksums: hex.EncodeToString(to.sums),
				Corner: append([]int{}, p.Box.Corner...), Shape: append([]int{}, p.Box.Shape...),
			})
		}
	}
	return marshal(w.report)
}

func (w *rankFiles) close() {
	for _, file := range w.files {
		file.Discard()
	}
}
