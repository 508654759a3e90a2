package tensor

import (
	"runtime"
	"slices"

	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/ledger"
	"github.com/meshcast/meshcast/internal/prim"
)

// On a stream with a device, kernels add primitives to that device's queue. A Dense there has strides as
// any other does, but over an array in place of memory, so whatever is written in views and in the stream's
// methods runs on every device. Tensors on the host are welcome as inputs, and become operands of the program.

// remote is the contents of a storage on a device.
type remote struct {
	*device.Array
	entry ledger.Entry
	// If the memory is borrowed, lead counts the elements that only align it.
	borrowed bool
	lead     int
}

func (r *remote) free() {
	r.Free()
	r.entry.Close()
}

func (g *Geometry) primType() prim.Type { return prim.Type{DType: prim.DType(g.dtype), Shape: g.shape} }

func (d Dense) isRemote() bool { return d.store != nil && d.store.remote != nil }

func (d Dense) view() prim.View {
	return prim.View{Offset: d.offset, Shape: d.shape, Strides: d.strides, Kept: !d.store.remote.IsPending()}
}

func (d Dense) memory() []byte { return kernel.Slice[byte](d.Pointer(), d.Bytes()) }

func (s *Stream) adopt(g *Geometry, array *device.Array) Dense {
	store := &storage{remote: &remote{Array: array}, bytes: g.Bytes()}
	runtime.AddCleanup(store, (*remote).free, store.remote)
	s.own(store)
	return Dense{Geometry: g, store: store}
}

// node returns d's elements as a primitive.
func (s *Stream) node(d Dense) *prim.Node {
	if d.size == 0 {
		return prim.Full(prim.DType(d.dtype), d.shape, 0)
	}
	d = s.upload(d, 0)
	if d.store.remote.borrowed {
		return s.borrowedNode(d)
	}
	return d.store.remote.Node().Read(d.view())
}

// fromNode returns a tensor whose elements a primitive computes.
func (s *Stream) fromNode(n *prim.Node) Dense {
	d := s.New(DType(n.DType), n.Shape)
	s.write(d, n)
	return d
}

// write stores n, broadcast and cast, in a view of an array that nothing else has seen yet.
func (s *Stream) write(dst Dense, n *prim.Node) {
	if dst.size == 0 {
		return
	}
	array := dst.store.remote
	n = n.As(array.DType).BroadcastTo(dst.shape)
	if dst.covers(NewGeometry(dst.dtype, array.Shape)) {
		array.Set(n.Reshape(array.Shape...))
	} else {
		array.Set(array.Node().Written(dst.view(), n))
	}
}

// upload returns d on the stream's device. An element that d repeats travels once.
func (s *Stream) upload(d Dense, unit int) Dense {
	if d.isRemote() || d.size == 0 {
		return d
	}
	distinct := slices.Clone(d.shape)
	for axis, stride := range d.strides {
		if stride == 0 {
			distinct[axis] = 1
		}
	}
	host := Stream{Interrupt: s.Interrupt}
	defer host.Close()
	rows := host.Contiguous(d.Region(make([]int, d.NDim()), distinct))
	g := NewGeometry(d.dtype, distinct)
	return s.adopt(g, s.Device.queue().Upload(unit, g.primType(), rows.memory())).Broadcast(d.shape)
}

// download returns d in the host's memory.
func (s *Stream) download(d Dense) Dense { return s.fetch(s.toRead(d), (*device.Array).Download) }

// toRead returns d's elements in the array that is cheapest to bring to the host.
func (s *Stream) toRead(d Dense) Dense {
	// Cutting a part out on the device takes a compilation, which is worth it only for a small part of a large array.
	const cheapBytes = 16 << 20
	if d.isRemote() && d.store.bytes > cheapBytes {
		return s.whole(d)
	}
	return d
}

// whole returns d, or if it is a small part of its array, a copy that is all of another.
func (s *Stream) whole(d Dense) Dense {
	if !d.isRemote() || d.size == 0 {
		return d
	}
	d.store.remote.Node()
	if d.store.bytes <= 2*d.Bytes() {
		return d
	}
	array := d.store.remote.Queue.NewArray(d.primType())
	array.Set(s.node(d))
	return s.adopt(NewGeometry(d.dtype, d.shape), array)
}

// fetch returns d as a view of a copy of its array, which read makes.
func (s *Stream) fetch(d Dense, read func(*device.Array, []byte)) Dense {
	if !d.isRemote() {
		return d
	}
	if d.size == 0 {
		return s.allocateOnHost(NewGeometry(d.dtype, d.shape))
	}
	whole := s.allocateOnHost(NewGeometry(d.dtype, d.store.remote.Shape))
	read(d.store.remote.Array, whole.memory())
	runtime.KeepAlive(d.store)
	whole.Geometry, whole.offset = d.Geometry, d.offset
	return whole
}

func (s *Stream) mapOnDevice(f *Elementwise, out Dense, inputs []Dense) {
	nodes := make([]*prim.Node, len(inputs))
	for i, d := range inputs {
		nodes[i] = s.node(d).As(prim.DType(f.In[i]))
	}
	s.write(out, f.Form(nodes...))
}

var primReductions = [...]prim.Op{Sum: prim.Add, Product: prim.Multiply, Max: prim.Maximum, Min: prim.Minimum}

var pairwiseForms = func() (forms [len(primReductions)]func(...*prim.Node) *prim.Node) {
	for r, op := range primReductions {
		forms[r] = func(in ...*prim.Node) *prim.Node { return prim.Map(op, in[0], in[1]) }
	}
	return forms
}()

// literal returns v as a constant of the program.
func literal(v Scalar, dtype DType) *prim.Node {
	return prim.Bits(prim.DType(dtype), *(*uint64)(v.Dense(dtype).base))
}

func (s *Stream) reduceOnDevice(r Reduction, d Dense, axes []int, dtype DType) Dense {
	wide := s.node(d).As(prim.DType(dtype)).As(prim.DType(dtype.Compute()))
	identity := literal(r.Identity(dtype), dtype.Compute())
	return s.fromNode(wide.Fold(primReductions[r], identity, axes...).As(prim.DType(dtype)))
}

func (s *Stream) multiplyOnDevice(a, b, bias Dense, dtype DType, shape Shape) Dense {
	operands, summed := prim.DType(dtype.Compute()), prim.DType(dtype.Compute())
	if dtype.IsInteger() {
		operands, summed = prim.Int64, prim.Int64
	} else if a.dtype == b.dtype && a.dtype.Compute() == dtype.Compute() {
		// Products of 16-bit floats are exact in float32, so they need not be widened first.
		operands = prim.DType(a.dtype)
	}
	left, right, batch := s.node(a).As(operands), s.node(b).As(operands), shape[:len(shape)-2]
	if b.NDim() == 2 {
		left = left.Reshape(a.shape[:a.NDim()-1].Size(), b.shape[0])
	} else {
		left = left.BroadcastTo(slices.Concat(batch, a.shape[a.NDim()-2:]))
		right = right.BroadcastTo(slices.Concat(batch, b.shape[b.NDim()-2:]))
	}
	product := left.MatMul(right, summed).Reshape(shape...)
	if bias.Valid() {
		product = product.Add(s.node(bias).As(summed))
	}
	return s.fromNode(product.As(prim.DType(dtype)))
}
