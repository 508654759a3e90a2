package tensor

import (
	"sync"
	"unsafe"

	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
)

// Elementwise is an inner loop with the dtypes that it reads and writes.
type Elementwise struct {
	Loop kernel.Loop
	In   [3]DType
	Out  DType
	// Form states the loop in primitives, for the other devices.
	Form func(in ...*prim.Node) *prim.Node
}

// Operands that are strided or need a cast pass through tiles that fit the first-level cache.
const tileElements = 1024

type tile [tileElements]uint64

// tiles holds one tile for the output and each input, and one for casts.
type tiles [5]tile

var tilePool = sync.Pool{New: func() any { return new(tiles) }}

// Map fills out with f of the inputs, which it broadcasts and casts on the way.
// An input may be out itself, but must not overlap it otherwise.
func (s *Stream) Map(f *Elementwise, out Dense, inputs ...Dense) {
	if out.size == 0 {
		return
	}
	if s.Device != CPU {
		s.mapOnDevice(f, out, inputs)
		return
	}
	direct := out.size <= taskElements && out.contiguous && out.dtype == f.Out
	var in [3]unsafe.Pointer
	for i := range inputs {
		d := &inputs[i]
		direct = direct && d.contiguous && d.size == out.size && d.dtype == f.In[i]
		in[i] = d.Pointer()
	}
	if direct {
		f.Loop(out.size, out.Pointer(), in[0], in[1], in[2])
		return
	}
	s.mapStrided(f, out, inputs)
}

func (s *Stream) mapStrided(f *Elementwise, out Dense, inputs []Dense) {
	temporaries := Stream{Interrupt: s.Interrupt}
	defer temporaries.Close()
	m := mappingPool.Get().(*mapping)
	m.loop, m.arity = f.Loop, len(inputs)
	m.out.start(out, out.shape, f.Out)
	for i, d := range inputs {
		if d.size > taskElements && d.transposedAxis() >= 0 {
			d = temporaries.Clone(d)
		}
		m.in[i].start(d, out.shape, f.In[i])
	}
	if out.size <= taskElements {
		m.run(0, out.size)
	} else {
		s.ForRange(out.size, 1, m.run)
	}
	// A pooled mapping must not keep tensors alive.
	m.loop, m.out.first, m.in[0].first, m.in[1].first, m.in[2].first = nil, nil, nil, nil, nil
	mappingPool.Put(m)
}

type mapping struct {
	loop  kernel.Loop
	arity int
	out   walker
	in    [3]walker
}

var mappingPool = sync.Pool{New: func() any { return new(mapping) }}

func (m *mapping) run(start, stop int) {
	scratch := tilePool.Get().(*tiles)
	defer tilePool.Put(scratch)
	// Walkers remember their place, so each task has its own.
	casts, out, walkers := &scratch[4], m.out, m.in
	inputs := walkers[:m.arity]
	var in [3]unsafe.Pointer
	for start < stop {
		n := out.limit(start, stop-start)
		for i := range inputs {
			n = inputs[i].limit(start, n)
		}
		for i := range inputs {
			in[i] = inputs[i].read(start, n, &scratch[i], casts)
		}
		if out.inPlace {
			m.loop(n, out.inRow(start), in[0], in[1], in[2])
		} else {
			m.loop(n, unsafe.Pointer(&scratch[3]), in[0], in[1], in[2])
			out.write(start, n, &scratch[3], casts)
		}
		start += n
	}
}
