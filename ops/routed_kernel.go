package ops

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/tensor"
)

// sortByExpert takes the experts on the first axis of a box. It returns each id's place among the ids that name
// those, in order of expert, or -1. Each expert's places begin at its start, and the last start is their number.
func sortByExpert(l *local, ids []int64, held dist.Box) (places, starts []int) {
	first, experts := held.Corner[0], held.Shape()[0]
	places, starts = tensor.Data[int](l.New(tensor.Int64, tensor.Shape{len(ids)})), make([]int, experts+1)
	for i, id := range ids {
		places[i] = -1
		if e := int(id) - first; e >= 0 && e < experts {
			places[i] = starts[e+1]
			starts[e+1]++
		}
	}
	for e := range experts {
		starts[e+1] += starts[e]
	}
	for i, id := range ids {
		if places[i] >= 0 {
			places[i] += starts[int(id)-first]
		}
	}
	return places, starts
}

// sortedRows returns count rows of x in their places. Each row of x has equally many places, one after another.
func sortedRows(l *local, x tensor.Dense, places []int, count int) tensor.Dense {
	x = l.Contiguous(asRows(l, x))
	rows, width := x.Shape()[0], x.Shape()[1]
	sorted := l.New(x.DType(), tensor.Shape{count, width})
	from, to, size := bytesOf(x), bytesOf(sorted), width*x.DType().Size()
	l.ForRange(len(places), width, func(start, stop int) {
		for i := start; i < stop; i++ {
			if places[i] >= 0 {
				copy(to[places[i]*size:][:size], from[i/(len(places)/rows)*size:])
			}
		}
	})
	return sorted
}

// share is one expert's part of a rank's sorted rows.
type share struct {
	*tensor.Stream
	expert, first, count int
	// hasOneThread says that the other threads have experts of their own.
	hasOneThread bool
}

func (s share) rows(of tensor.Dense) tensor.Dense { return of.Slice(0, s.first, s.count, 1) }

func (s share) matrix(of tensor.Dense) tensor.Dense {
	return s.Reshape(of.Slice(0, s.expert, 1, 1), of.Shape()[1:])
}

// multiply writes a @ b to a row-major matrix.
func (s share) multiply(out, a, b tensor.Dense) {
	narrow := func(d tensor.Dense) bool { return d.DType().Compute() == tensor.Float32 && d.Size() > 0 }
	if out.DType() != tensor.Float32 || !narrow(a) || !narrow(b) {
		s.Copy(out, s.MatMul(a, b, out.DType()))
		return
	}
	// Each part of a product packs an operand again, so it is cut only for other threads, or to notice an interrupt.
	const burstsAtOnce = 8
	set, m, n, k := vector.Matrices, out.Shape()[0], out.Shape()[1], a.Shape()[1]
	if !s.hasOneThread || m*n > burstsAtOnce*set.Burst()/k {
		tensors.MultiplyInto(s.Stream, out, a, b, false)
		return
	}
	product := set.ProductOf(m, n, k, tensors.Operand(a), tensors.Operand(b),
		kernel.MatrixOf(tensor.Data[float32](out), n, 1))
	s.CheckInterrupt()
	product.Interrupt = s.Interrupt
	product.Run(false)
}

// eachShare calls body for each expert that has rows. Any other gets zeros in the given stacks.
func eachShare(l *local, starts []int, body func(s share), stacks ...tensor.Dense) {
	run := func(s share) {
		s.Stream = l.Fork()
		defer s.Close()
		body(s)
	}
	// An expert with more than this part of a thread's rows could leave the others idle at the end, so all work on it.
	const parts = 3
	var light []share
	for e, end := range starts[1:] {
		s := share{Stream: l.Stream, expert: e, first: starts[e], count: end - starts[e]}
		s.hasOneThread = s.count*parts*parallel.Threads() <= starts[len(starts)-1]
		switch {
		case s.count == 0:
			for _, stack := range stacks {
				clear(bytesOf(s.matrix(stack)))
			}
		case s.hasOneThread:
			light = append(light, s)
		default:
			run(s)
		}
	}
	l.For(len(light), func(i int) { run(light[i]) })
}

func routedProduct(l *local, experts int) {
	places, starts := sortByExpert(l, checkedIDs(l, "indices", l.In[2], experts), l.InBox(1))
	out, count := l.NewOut(0), starts[len(starts)-1]
	width := out.Shape()[out.NDim()-1]
	// The row after the products is for the indices that no expert here has.
	rows, products := sortedRows(l, l.In[0], places, count), l.New(out.DType(), tensor.Shape{count + 1, width})
	l.Copy(products.Slice(0, count, 1, 1), l.Full(out.DType(), tensor.Shape{1, width}, tensor.FloatScalar(minusZero)))
	eachShare(l, starts, func(s share) { s.multiply(s.rows(products), s.rows(rows), s.matrix(l.In[1]).SwapAxes(0, 1)) })
	from, to, size := bytesOf(products), bytesOf(out), width*out.DType().Size()
	l.ForRange(len(places), width, func(start, stop int) {
		for i := start; i < stop; i++ {
			copy(to[i*size:][:size], from[(places[i]+count+1)%(count+1)*size:])
		}
	})
}

func routedContract(l *local, experts int) {
	places, starts := sortByExpert(l, checkedIDs(l, "indices", l.In[2], experts), l.InBox(1))
	out, count := l.NewOut(0), starts[len(starts)-1]
	grad, rows := sortedRows(l, l.In[0], places, count), sortedRows(l, l.In[3], places, count)
	eachShare(l, starts, func(s share) { s.multiply(s.matrix(out), s.rows(grad).SwapAxes(0, 1), s.rows(rows)) }, out)
}
