package tensor

import (
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/parallel"
)

const (
	// Fewer multiply-adds than this are not worth handing to another thread.
	productTaskWork = 1 << 19
	longProductWork = 1 << 29
	// Reading an operand costs about as much as this many rows or columns of multiply-adds.
	productReadCost = 8
)

// MatMul returns the matrix product of a (..., m, k) and b (..., k, n), whose
// leading axes broadcast, with the given dtype.
func (s *Stream) MatMul(a, b Dense, dtype DType) Dense { return s.MatMulAdd(a, b, Dense{}, dtype) }

// MatMulAdd is MatMul with a bias (n), if that is valid, added to each row as it is stored.
func (s *Stream) MatMulAdd(a, b, bias Dense, dtype DType) Dense {
	batch, _ := BroadcastShapes(a.shape[:a.NDim()-2], b.shape[:b.NDim()-2])
	shape := append(batch, a.shape[a.NDim()-2], b.shape[b.NDim()-1])
	empty := a.size == 0 || b.size == 0
	if s.Device != CPU && !empty {
		return s.multiplyOnDevice(a, b, bias, dtype, shape)
	}
	if bias.Valid() && (empty || bias.size == 1) {
		// A single column is computed as a row, which the bias does not fit.
		out := s.New(dtype, shape)
		s.Combine(Sum, out, s.MatMul(a, b, dtype.Compute()), bias)
		return out
	}
	if empty {
		return s.Zeros(dtype, shape)
	}
	compute := dtype.Compute()
	if dtype.IsInteger() {
		// Wrapping commutes with narrowing, so one loop serves every integer type.
		compute = Int64
	}
	out := s.New(compute, shape)
	a, b = s.asOperand(a, compute), s.asOperand(b, compute)
	if bias.Valid() {
		bias = s.Contiguous(s.Cast(bias, compute))
	}
	switch compute {
	case Float32:
		multiply(s, kernel.Float32.Matrices, out, a, b, bias)
	case Float64:
		multiply(s, kernel.Float64Matrices, out, a, b, bias)
	default:
		multiply(s, kernel.Int64Matrices, out, a, b, bias)
	}
	return s.Cast(out, dtype)
}

// asOperand casts d for a product, unless the kernels convert it as they read.
func (s *Stream) asOperand(d Dense, compute DType) Dense {
	if compute == Float32 && d.dtype.IsHalf() {
		return d
	}
	return s.Cast(d, compute)
}

// batchAxis is a leading axis of a product, with each operand's stride.
type batchAxis struct{ length, a, b int }

// lastAxes returns the first matrix of d.
func lastAxes[T kernel.Number](set *kernel.MatrixSet[T], d Dense) kernel.Operand[T] {
	row, column, widening := d.strides[d.NDim()-2], d.strides[d.NDim()-1], set.BFloat16
	if !d.dtype.IsHalf() {
		return kernel.Plain(kernel.Matrix[T]{First: (*T)(d.Pointer()), Row: row, Column: column})
	}
	if d.dtype == Float16 {
		widening = set.Float16
	}
	return widening.Operand(kernel.Matrix[uint16]{First: (*uint16)(d.Pointer()), Row: row, Column: column})
}

func multiply[T kernel.Number](s *Stream, set *kernel.MatrixSet[T], out, a, b, bias Dense) {
	m, n, k := out.shape[out.NDim()-2], out.shape[out.NDim()-1], a.shape[a.NDim()-1]
	left := lastAxes(set, a)
	var batch []batchAxis
	for back := 3; back <= out.NDim(); back++ {
		axis := batchAxis{out.shape[out.NDim()-back], a.strideFromEnd(back), b.strideFromEnd(back)}
		switch foldable := len(batch) == 0 && axis.b == 0; {
		case axis.length == 1:
		case foldable && m == 1:
			m, left.Row = axis.length, axis.a
		case foldable && axis.a == m*left.Row:
			m *= axis.length
		default:
			batch = append(batch, axis)
		}
	}
	first := set.ProductOf(m, n, k, left, lastAxes(set, b), kernel.MatrixOf(Data[T](out), n, 1))
	if bias.Valid() {
		first.Bias = (*T)(bias.Pointer())
	}
	if len(batch) == 0 && productCost(first.M, first.N, k) < 2*productTaskWork {
		first.Run(false)
		return
	}
	if first.Swapped {
		for i, axis := range batch {
			batch[i].a, batch[i].b = axis.b, axis.a
		}
	}
	runProducts(s, first, batch, out.size/(m*n), set.Burst(), false)
}

func productCost(m, n, k int) float64 {
	return float64(m+productReadCost) * float64(n+productReadCost) * float64(k+productReadCost)
}

// productBlock returns the shape of one task's part of a result. It may depend
// on the number of threads because no element's value depends on it.
func productBlock(m, n, k, count, burst int) (rows, columns int) {
	threads := parallel.Threads()
	for down, across := 1, 1; ; {
		rows = min(m, parallel.CeilDiv(m, down*kernel.RowStep)*kernel.RowStep)
		columns = min(n, parallel.CeilDiv(n, across*kernel.ColumnStep)*kernel.ColumnStep)
		small := productCost(rows, columns, min(k, kernel.DepthStep)) <= float64(burst)
		// Each part packs its own operands, so only long parts are cut further to even out the threads.
		tasks, cost := count*down*across, productCost(rows, columns, k)
		isEven := tasks%threads == 0 && (threads == 1 || cost < longProductWork)
		enough := isEven || tasks >= 2*threads || cost < 2*productTaskWork
		switch {
		case small && enough:
			return rows, columns
		case columns > kernel.ColumnStep && 2*columns >= rows:
			across *= 2
		case rows > 2*kernel.RowStep:
			down *= 2
		default:
			return rows, columns
		}
	}
}

// runProducts computes count products like first. Their batch axes are listed innermost first.
// With add set, they are added to what the result holds.
func runProducts[T kernel.Number](s *Stream, first kernel.Product[T], batch []batchAxis, count, burst int, add bool) {
	m, n, k := first.M, first.N, first.K
	first.Interrupt = s.Interrupt
	rows, columns := productBlock(m, n, k, count, burst)
	down, across := parallel.CeilDiv(m, rows), parallel.CeilDiv(n, columns)
	cost := int(min(productCost(rows, columns, k)/productTaskWork, 1) * taskElements)
	s.ForRange(count*down*across, cost, func(start, stop int) {
		for item := start; item < stop; item++ {
			p, index := first, item/(down*across)
			p.C = p.C.Shifted(index * m * n)
			for _, axis := range batch {
				p.A, p.B = p.A.Shifted(index%axis.length*axis.a), p.B.Shifted(index%axis.length*axis.b)
				index /= axis.length
			}
			row, column := item%down*rows, item/down%across*columns
			for done := 0; done < k; done += kernel.DepthStep {
				s.CheckInterrupt()
				part := p.Part(row, min(rows, m-row), column, min(columns, n-column),
					done, min(kernel.DepthStep, k-done))
				part.Run(add || done > 0)
			}
		}
	})
}
