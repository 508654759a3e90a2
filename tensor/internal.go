package tensor

import (
	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/ledger"
	"github.com/meshcast/meshcast/internal/pool"
	"github.com/meshcast/meshcast/internal/prim"
)

// Internal serves meshcast's own packages.
func Internal(friend.Key) machinery { return machinery{} }

type machinery struct{}

// Node returns d's elements as a primitive for the stream's device.
func (machinery) Node(s *Stream, d Dense) *prim.Node { return s.node(d) }

// FromNode returns a tensor on the stream's device whose elements a primitive computes.
func (machinery) FromNode(s *Stream, n *prim.Node) Dense { return s.fromNode(n) }

// Upload returns d on the stream's device, at first on the given unit of that.
func (machinery) Upload(s *Stream, d Dense, unit int) Dense { return s.upload(d, unit) }

// Array returns what holds d's elements on a device, or nil.
func (machinery) Array(d Dense) *device.Array {
	if !d.isRemote() {
		return nil
	}
	return d.store.remote.Array
}

// IsPending reports whether d is on a device that has yet to launch the work for it.
func (machinery) IsPending(d Dense) bool { return d.isRemote() && d.store.remote.IsPending() }

// Outgoing returns d's elements as all of an array, which Fetch can read once the device's work is launched.
func (machinery) Outgoing(s *Stream, d Dense) Dense { return s.whole(d) }

// ToRead is Outgoing only where that is worth a compilation, as Download decides.
func (machinery) ToRead(s *Stream, d Dense) Dense { return s.toRead(d) }

// Fetch is Download for a result of Outgoing or ToRead. It launches nothing, and waits for no other work.
func (machinery) Fetch(s *Stream, d Dense) Dense { return s.fetch(d, (*device.Array).Fetch) }

// Download returns d in the host's memory.
func (machinery) Download(s *Stream, d Dense) Dense { return s.download(d) }

// Queue returns the work of a device that runs programs.
func (machinery) Queue(d Device) *device.Queue { return d.queue() }

// AnyDeviceIsOpen reports whether a device may have work waiting.
func (machinery) AnyDeviceIsOpen() bool { return anyDeviceIsOpen() }

// OpenQueues returns those of the devices that are in use.
func (machinery) OpenQueues() []*device.Queue { return openQueues() }

// Replaces lets a new tensor on a device take the memory of an old one, if nothing holds that by then.
func (machinery) Replaces(d, old Dense) {
	if d.isRemote() && old.isRemote() {
		d.store.remote.Replaces(old.store.remote.Array)
	}
}

// Strided returns a view of d, which is contiguous, that starts at a row-major index.
func (machinery) Strided(d Dense, start int, shape Shape, strides []int) Dense {
	return d.restride(shape, strides, start)
}

// IsCounted reports whether d has a buffer that is large enough for the statistics.
func (machinery) IsCounted(d *Dense) bool { return d.store != nil && d.store.bytes >= pool.MinBytes }

// Charge counts d's buffer, which IsCounted, for some ranks, or with nil for all. With move, it is theirs alone.
func (machinery) Charge(d *Dense, owners []*ledger.Account, move bool) {
	if w := d.store.work.Load(); w != nil {
		// It takes memory only if it is ever stored.
		w.owners.CompareAndSwap(nil, &owners)
		return
	}
	var entry *ledger.Entry
	if d.store.remote != nil {
		entry = &d.store.remote.entry
	} else {
		entry = d.store.block.Entry()
	}
	if move {
		entry.Close()
	}
	entry.Charge(owners, d.store.bytes)
}

// MultiplyInto writes a product of float32 matrices, none empty, to a row-major one on the CPU, or adds it to that.
func (machinery) MultiplyInto(s *Stream, out, a, b Dense, add bool) {
	set, m, n := kernel.Float32.Matrices, out.shape[0], out.shape[1]
	product := set.ProductOf(m, n, a.shape[1], lastAxes(set, a), lastAxes(set, b),
		kernel.MatrixOf(Data[float32](out), n, 1))
	runProducts(s, product, nil, 1, set.Burst(), add)
}

// ProductBlock returns the shape of one task's part of a float32 product.
func (machinery) ProductBlock(m, n, k int) (rows, columns int) {
	return productBlock(m, n, k, 1, kernel.Float32.Matrices.Burst())
}

// RaiseIfSpoiled raises the fault that a device found in the work that d comes from.
func (machinery) RaiseIfSpoiled(d Dense) {
	if d.isRemote() {
		d.store.remote.Node()
	}
}

// Operand returns a matrix of float32 or of 16-bit floats on the CPU, as products read it.
func (machinery) Operand(d Dense) kernel.Operand[float32] {
	return lastAxes(kernel.Float32.Matrices, d)
}
