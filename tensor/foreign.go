package tensor

import (
	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/prim"
)

// BorrowOnDevice is Borrow for memory of a unit of the stream's device. The tensor must not be empty.
// An op that reads it has run by the time that its stream closes, since the owner may then write again.
func (machinery) BorrowOnDevice(s *Stream, unit int, address uintptr, dtype DType, shape Shape, strides []int,
	giveBack func(),
) Dense {
	g, size := NewGeometry(dtype, shape), dtype.Size()
	if strides != nil {
		g = stridedGeometry(dtype, shape, strides)
	}
	if address%uintptr(size) != 0 {
		fault.Raise(fault.Value, "the memory is not aligned for %v", dtype)
	}
	before, after := 0, 0
	for axis, stride := range g.strides {
		before, after = before+max(-stride, 0)*(shape[axis]-1), after+max(stride, 0)*(shape[axis]-1)
	}
	// The array starts at the aligned address below the lowest element. What lies between is on the same page.
	lowest := address - uintptr(before*size)
	lead := int(lowest%device.ViewAlignment) / size
	t := g.primType()
	if lead > 0 || !g.contiguous {
		t.Shape = []int{lead + before + 1 + after}
	}
	d := s.adopt(g, s.Device.queue().Borrow(unit, t, lowest-uintptr(lead*size), giveBack))
	d.offset, d.store.bytes = lead+before, t.Bytes()
	d.store.remote.borrowed, d.store.remote.lead = true, lead
	return d
}

// borrowedNode is node for memory that a device has borrowed.
func (s *Stream) borrowedNode(d Dense) *prim.Node {
	r, view := d.store.remote, d.view()
	n := r.Snapshot()
	s.borrower = r.Queue
	if r.lead > 0 {
		// Without the lead, the view is a block of the array, and needs no list of indices.
		n, view.Offset = n.Region([]int{r.lead}, []int{n.Size() - r.lead}), view.Offset-r.lead
	}
	return n.Read(view)
}

func (s *Stream) finishBorrowedReads() {
	queue := s.borrower
	s.borrower = nil
	queue.SyncQuietly()
}

// Lend returns d, or if fresh a copy of it that nothing else shares, with its address on a unit of the stream's
// device. Nothing writes or frees that memory until end is called.
func (machinery) Lend(s *Stream, d Dense, unit int, fresh bool) (lent Dense, address uintptr, end func()) {
	if d.size == 0 {
		return d, 0, func() {}
	}
	if fresh {
		d = s.fromNode(s.node(d).On(prim.Unit(unit)))
	}
	d = s.upload(d, unit)
	first, stop := d.store.remote.Lend(unit)
	d.Retain()
	return d, first + uintptr(d.offset*d.dtype.Size()), func() {
		stop()
		d.Release()
	}
}
