package mpi

import (
	"fmt"
	"math"
	"unsafe"
)

// MaxBytes is the most that one call can take: counts are C ints, and a larger one is cut short without an error.
const MaxBytes = math.MaxInt32

// Comm is a communicator. One goroutine at a time may use a library's communicators.
type Comm struct {
	Rank, Size int
	library    *Library
	handle     uintptr
}

func (l *Library) newComm(handle uintptr) *Comm {
	rank, size := new(int32), new(int32)
	l.call("Comm_set_errhandler", handle, l.errorsReturn)
	l.call("Comm_rank", handle, uintptr(unsafe.Pointer(rank)))
	l.call("Comm_size", handle, uintptr(unsafe.Pointer(size)))
	return &Comm{int(*rank), int(*size), l, handle}
}

// Sub returns the communicator of some of c's ranks, in that order.
// Just those call it, and it blocks until they all have.
func (c *Comm) Sub(ranks []int) *Comm {
	l, members := c.library, cInts(ranks, 1)
	all, some, handle := new(uintptr), new(uintptr), new(uintptr)
	l.call("Comm_group", c.handle, uintptr(unsafe.Pointer(all)))
	l.call("Group_incl", *all, uintptr(len(members)),
		uintptr(unsafe.Pointer(&members[0])), uintptr(unsafe.Pointer(some)))
	l.call("Comm_create_group", c.handle, *some, 0, uintptr(unsafe.Pointer(handle)))
	l.call("Group_free", uintptr(unsafe.Pointer(all)))
	l.call("Group_free", uintptr(unsafe.Pointer(some)))
	return l.newComm(*handle)
}

// Request is an operation in flight. It keeps its buffers from the collector.
type Request struct {
	library *Library
	// handle is wide enough for any ABI. MPICH uses its low half.
	handle  uintptr
	done    int32
	buffers [2][]byte
	counts  [][]int32
	// peer is the rank at the other end of a message.
	peer int
}

const noPeer = -1

// Done lets MPI make progress, and reports whether the operation has ended.
func (r *Request) Done() bool {
	if r.done == 0 {
		r.check("Test", r.library.try("Test", uintptr(unsafe.Pointer(&r.handle)),
			uintptr(unsafe.Pointer(&r.done)), r.library.statusIgnore))
	}
	return r.Ended()
}

// Ended is Done without a call to MPI.
func (r *Request) Ended() bool { return r.done != 0 }

func (r *Request) check(name string, code int32) {
	if code != 0 && r.peer != noPeer {
		r.library.check(name, fmt.Sprintf(" in an exchange with process %d", r.peer), code)
	}
	r.library.check(name, "", code)
}

func (c *Comm) request(a, b []byte, counts ...[]int32) *Request {
	if len(a) > MaxBytes || len(b) > MaxBytes {
		panic("mpi: the buffer is too long for one call")
	}
	r := &Request{library: c.library, buffers: [2][]byte{a, b}, counts: counts, peer: noPeer}
	for i, buffer := range r.buffers {
		// Libraries refuse null and aliased buffers, even empty ones.
		if len(buffer) == 0 {
			r.buffers[i] = spare[i][:]
		}
	}
	return r
}

var spare [2][8]byte

// address is safe to pass on as a number, since r is on the heap and holds the buffer.
func (r *Request) address(buffer int) uintptr { return uintptr(unsafe.Pointer(&r.buffers[buffer][0])) }

func (r *Request) list(i int) uintptr { return uintptr(unsafe.Pointer(&r.counts[i][0])) }

func (r *Request) start(name string, args ...uintptr) *Request {
	r.check(name, r.library.try(name, append(args, uintptr(unsafe.Pointer(&r.handle)))...))
	return r
}

func cInts(values []int, unit int) []int32 {
	ints := make([]int32, len(values))
	for i, n := range values {
		ints[i] = int32(n / unit)
	}
	return ints
}

func offsets(sizes []int) []int32 {
	starts := make([]int32, len(sizes))
	for i := 1; i < len(sizes); i++ {
		starts[i] = starts[i-1] + int32(sizes[i-1])
	}
	return starts
}

// Send starts to send data to a rank.
func (c *Comm) Send(data []byte, to, tag int) *Request {
	r := c.request(data, nil)
	r.peer = to
	return r.start("Isend", r.address(0), uintptr(len(data)),
		c.library.types[Byte], uintptr(to), uintptr(tag), c.handle)
}

// Receive starts to receive at most len(data) bytes from a rank.
func (c *Comm) Receive(data []byte, from, tag int) *Request {
	r := c.request(data, nil)
	r.peer = from
	return r.start("Irecv", r.address(0), uintptr(len(data)),
		c.library.types[Byte], uintptr(from), uintptr(tag), c.handle)
}

// Broadcast starts to copy root's data to every rank.
func (c *Comm) Broadcast(data []byte, root int) *Request {
	r := c.request(data, nil)
	return r.start("Ibcast", r.address(0), uintptr(len(data)), c.library.types[Byte], uintptr(root), c.handle)
}

// AllReduce starts to sum in over the ranks, into out.
func (c *Comm) AllReduce(out, in []byte, t Type) *Request {
	r := c.request(in, out)
	return r.start("Iallreduce", r.address(0), r.address(1), uintptr(len(in)/t.Size()),
		c.library.types[t], c.library.sum, c.handle)
}

// ReduceScatter starts to sum in over the ranks, each of which gets its number of bytes of the sum.
func (c *Comm) ReduceScatter(out, in []byte, sizes []int, t Type) *Request {
	r := c.request(in, out, cInts(sizes, t.Size()))
	return r.start("Ireduce_scatter", r.address(0), r.address(1), r.list(0),
		c.library.types[t], c.library.sum, c.handle)
}

// AllGather starts to fill data, which has a stretch of the given size for each rank, and this rank's already.
func (c *Comm) AllGather(data []byte, sizes []int) *Request {
	r, bytes := c.request(data, nil, cInts(sizes, 1), offsets(sizes)), c.library.types[Byte]
	return r.start("Iallgatherv", c.library.inPlace, 0, bytes, r.address(0), r.list(0), r.list(1), bytes, c.handle)
}

// AllToAll starts to send each rank its stretch of in, and to receive its stretch of out.
func (c *Comm) AllToAll(out, in []byte, outSizes, inSizes []int) *Request {
	r := c.request(in, out, cInts(inSizes, 1), offsets(inSizes), cInts(outSizes, 1), offsets(outSizes))
	bytes := c.library.types[Byte]
	return r.start("Ialltoallv", r.address(0), r.list(0), r.list(1), bytes,
		r.address(1), r.list(2), r.list(3), bytes, c.handle)
}
