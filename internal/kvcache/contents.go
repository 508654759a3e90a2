package kvcache

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/tensor"
)

// A record is a vector of integers: these fields, each row's count, each row's dropped, and then each pad.
const (
	windowField = iota
	dtypeField
	copiesField
	lengthField
	oldestField
	maskedField
	fields
)

// Contents returns copies of the cache's keys and of its values, if it has any, and then a record of all else.
func Contents(s *autograd.Scope, c *Cache) (contents []*autograd.Tensor) {
	c.Len(s)
	s.Block()
	c.lock.Lock()
	defer c.lock.Unlock()
	if c.keys != nil {
		for _, buffer := range []*dist.Value{c.keys, c.values} {
			spec := withTokens(buffer.Spec, c.rows.mostStored())
			contents = append(contents, s.Wrap(copied(s, buffer, spec, buffer.Device(), c.rows.spans(0))))
		}
	}
	record := slices.Concat([]int{
		windowField: c.settings.Window, dtypeField: int(c.settings.DType), copiesField: c.copies,
		lengthField: c.length, oldestField: c.oldest, maskedField: min(KindOf(c), 1),
	}, c.rows.counts, c.rows.dropped)
	for _, p := range c.rows.padding {
		record = append(record, p.index, p.row)
	}
	return append(contents, fused.Ints(s, record, len(record)))
}

// Holding returns a cache with copies of what Contents returned.
func Holding(s *autograd.Scope, contents []*autograd.Tensor) *Cache {
	defer fault.Name("KVCache")
	if len(contents) != 1 && len(contents) != 3 {
		fault.Raise(fault.Value, "contents must be keys, values and a record, or only a record, got %d tensors",
			len(contents))
	}
	record := readRecord(s, contents[len(contents)-1])
	c := New(Settings{record[windowField], tensor.DType(record[dtypeField])})
	if len(contents) == 1 {
		return c
	}
	spec, device := contents[0].Spec(), contents[0].Device()
	cutsRows := func(p dist.Placement) bool { return p.IsPartial() || p.IsShard() && p.Axis() >= 2 }
	if !contents[1].Spec().Equal(spec) || contents[1].Device() != device ||
		spec.NDim() != 4 || !spec.DType.IsFloat() || slices.ContainsFunc(spec.Placements, cutsRows) {
		fault.Raise(fault.Value, "keys and values must be alike, (batch, heads, tokens, width), got keys of %v", spec)
	}
	if !c.restore(record, spec.Shape) {
		fault.Raise(fault.Value, "the record does not describe keys of shape %v", spec.Shape)
	}
	s.Block()
	for i, buffer := range []**dist.Value{&c.keys, &c.values} {
		given := contents[i].Value()
		defer given.Release()
		*buffer = copied(s, given, spec, device, c.rows.spans(0))
	}
	c.history.record(c.length, nil, c.keys, c.values)
	return c
}

func readRecord(s *autograd.Scope, t *autograd.Tensor) []int {
	if spec := t.Spec(); spec.DType != tensor.Int64 || spec.NDim() != 1 || spec.Shape[0] < fields {
		fault.Raise(fault.Value, "the record must be a vector of at least %d int64s, got %v", fields, spec)
	}
	read := s.Read("KVCache", t)
	defer read.Release()
	record := tensor.ToSlice[int](read)
	if slices.Min(record) < 0 || record[dtypeField] > int(tensor.Float64) {
		fault.Raise(fault.Value, "the record is not a cache's")
	}
	return record
}

// restore takes a record's account of buffers with a shape. It reports whether every later access stays within them.
func (c *Cache) restore(record []int, shape tensor.Shape) bool {
	batch, rest := shape[0], record[fields:]
	c.copies, c.length, c.oldest = record[copiesField], record[lengthField], record[oldestField]
	if len(rest) < 2*batch || len(rest)%2 != 0 || c.copies == 0 || shape[1]%c.copies != 0 || c.oldest > c.length {
		return false
	}
	c.rows = rows{counts: rest[:batch:batch], dropped: rest[batch : 2*batch : 2*batch]}
	next := pad{c.oldest, 0}
	for pair := range slices.Chunk(rest[2*batch:], 2) {
		p := pad{pair[0], pair[1]}
		if p.index < next.index || p.index == next.index && p.row < next.row || p.index >= c.length || p.row >= batch {
			return false
		}
		c.rows.padding = append(c.rows.padding, p)
		next = pad{p.index, p.row + 1}
	}
	if record[maskedField] != 0 {
		c.maskedRows.Store(int64(batch) + 1)
	}
	earliest := rows{counts: slices.Clone(c.rows.counts), dropped: c.rows.dropped, padding: c.rows.padding}
	earliest.truncate(c.length, c.oldest)
	for row := range batch {
		if earliest.stored(row) < 0 {
			return false
		}
	}
	return c.rows.mostStored() == shape[2]
}
