package checkpoint

import (
	"encoding/hex"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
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
	files  durable.Files
	report report
	// sent is the shard of sentFrom that is being handed over, in the host's memory.
	sent     region.Part
	sentFrom *dist.Value
	// finders is by tensor.
	finders map[int]func(region.Box) int
}

// positionOf returns the local shard that has a piece.
func (w *rankFiles) positionOf(p share.Piece) int {
	if w.finders[p.Tensor] == nil {
		w.finders[p.Tensor] = shardFinder(w.values[p.Tensor].Spec)
	}
	return w.finders[p.Tensor](p.Box)
}

// write has each rank write and sync its pieces, and returns every process's report.
func (snap *snapshot) write(c *dist.Context, folder, token string, ranks []int, pieces []share.Piece) [][]byte {
	w := &rankFiles{snapshot: snap, token: token, pieces: pieces, slots: make([]*slot, len(pieces))}
	w.finders = map[int]func(region.Box) int{}
	w.report = report{index.FormatDraw(random.Default.Peek()), map[string]index.File{}, map[int][]index.Chunk{}}
	defer w.close()
	var steps patient
	steps.do(func() {
		byWriter := map[int][]int{}
		for i, p := range pieces {
			byWriter[p.Writer] = append(byWriter[p.Writer], i)
		}
		for _, rank := range ranks {
			if dist.ProcessOf(rank) == dist.ProcessIndex() {
				w.create(folder, rank, byWriter[rank])
			}
		}
		w.writeHeld(c)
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

func (w *rankFiles) create(folder string, rank int, pieces []int) {
	var entries []*safetensors.Entry
	var slots []*slot
	taken := names{}
	for _, i := range pieces {
		t, box := w.tensors[w.pieces[i].Tensor], w.pieces[i].Box
		e := &safetensors.Entry{Name: taken.claim(entryName(t, box)), DType: t.Spec.DType, Shape: box.Shape}
		w.slots[i] = &slot{entry: e, sums: make([]byte, index.SumBytes(e.Bytes()))}
		entries = append(entries, e)
		slots = append(slots, w.slots[i])
	}
	name := rankFile(rank, w.token)
	header, err := safetensors.Lay(entries, nil)
	durable.Check(filepath.Join(folder, name), err)
	file := w.files.Add(durable.Create(filepath.Join(folder, name)))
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
	ranges := make([]string, len(box.Shape))
	for axis, start := range box.Corner {
		ranges[axis] = fmt.Sprintf("%d:%d", start, start+box.Shape[axis])
	}
	return t.Name + "[" + strings.Join(ranges, ",") + "]"
}

// writeHeld writes what is in the host's memory all together, and the rest shard by shard.
func (w *rankFiles) writeHeld(c *dist.Context) {
	var inMemory []int
	onDevice := make([]map[int][]int, len(w.values))
	for i, p := range w.pieces {
		switch v := w.values[p.Tensor]; {
		case w.slots[i] == nil || p.Holder != p.Writer || p.Box.Size() == 0:
		case v.Device() == tensor.CPU:
			inMemory = append(inMemory, i)
		default:
			if onDevice[p.Tensor] == nil {
				onDevice[p.Tensor] = map[int][]int{}
			}
			position := w.positionOf(p)
			onDevice[p.Tensor][position] = append(onDevice[p.Tensor][position], i)
		}
	}
	w.writePieces(&c.Stream, inMemory, func(p share.Piece) region.Part {
		return localPart(w.values[p.Tensor], w.positionOf(p))
	})
	for t, byPosition := range onDevice {
		for _, position := range slices.Sorted(maps.Keys(byPosition)) {
			shard := download(c, w.values[t], position)
			w.writePieces(&c.Stream, byPosition[position], func(share.Piece) region.Part { return shard })
			c.Stream.Close()
		}
	}
}

func (w *rankFiles) writePieces(s *tensor.Stream, pieces []int, shardOf func(share.Piece) region.Part) {
	items := make([]outgoing, len(pieces))
	for item, i := range pieces {
		p := w.pieces[i]
		items[item] = outgoing{p.Box, w.values[p.Tensor].Spec.DType, []region.Part{shardOf(p)}}
	}
	emit(s, items, func(at span, data []byte) { w.slots[pieces[at.item]].write(at.start, data) })
}

// handOver sends piece i from its holder to its writer, which writes it and lets it go.
func (w *rankFiles) handOver(c *dist.Context, i int, steps *patient) {
	defer c.Stream.Close()
	p := w.pieces[i]
	v := w.values[p.Tensor]
	on := func(rank int) *dist.Spec {
		return dist.DenseSpec(v.Spec.DType, p.Box.Shape).
			ReplicatedOn(dist.NewMesh([]int{1}, []int{rank}, []string{"checkpoint"}))
	}
	held := dist.NewValue(on(p.Holder), func(int, dist.Box) (view tensor.Dense) {
		steps.do(func() { view = w.sending(c, p).View(p.Box) })
		if !view.Valid() {
			// The save has failed, but the writer still waits for something.
			view = c.Stream.Zeros(v.Spec.DType, p.Box.Shape)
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

// sending returns the shard that has a piece. The last one is kept, since a shard travels in many pieces.
func (w *rankFiles) sending(c *dist.Context, p share.Piece) region.Part {
	if v := w.values[p.Tensor]; w.sentFrom != v || !w.sent.Meets(p.Box) {
		w.sent.Data.Release()
		w.sent, w.sentFrom = region.Part{}, nil
		w.sent, w.sentFrom = download(c, v, w.positionOf(p)), v
		w.sent.Data.Retain()
	}
	return w.sent
}

func (w *rankFiles) finish(s *tensor.Stream) []byte {
	s.For(len(w.files), func(i int) { w.files[i].Sync() })
	w.files.Commit()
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
	w.sent.Data.Release()
	w.files.Discard()
}
