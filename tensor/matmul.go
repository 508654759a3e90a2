package tensor

import "github.com/meshcast/meshcast/internal/kernel"

// MatMul returns the matrix product of a (..., m, k) and b (..., k, n), whose
// leading axes broadcast, with the given dtype.
func (s *Stream) MatMul(a, b Dense, dtype DType) Dense {
	batch, _ := BroadcastShapes(a.shape[:a.NDim()-2], b.shape[:b.NDim()-2])
	m, k, n := a.shape[a.NDim()-2], a.shape[a.NDim()-1], b.shape[b.NDim()-1]
	within := func(rows, columns int) Shape { return append(batch[:len(batch):len(batch)], rows, columns) }
	if k == 0 || within(m, n).Size() == 0 {
		return s.Zeros(dtype, within(m, n))
	}
	compute := dtype.Compute()
	if dtype.IsInteger() {
		// Wrapping commutes with narrowing, so one loop serves every integer type.
		compute = Int64
	}
	out := s.New(compute, within(m, n))
	a = s.Contiguous(s.Cast(a, compute).Broadcast(within(m, k)))
	b = s.Contiguous(s.Cast(b, compute).Broadcast(within(k, n)))
	switch compute {
	case Float32:
		multiplyRows[float32](s, out, a, b)
	case Float64:
		multiplyRows[float64](s, out, a, b)
	default:
		multiplyRows[int64](s, out, a, b)
	}
	return s.Cast(out, dtype)
}

func multiplyRows[T kernel.Number](s *Stream, out, a, b Dense) {
	m, k, n := a.shape[a.NDim()-2], a.shape[a.NDim()-1], b.shape[b.NDim()-1]
	results, left, right := Data[T](out), Data[T](a), Data[T](b)
	s.ForRange(out.size/n, k*n, func(start, stop int) {
		for row := start; row < stop; row++ {
			total := results[row*n:][:n]
			clear(total)
			for p, scale := range left[row*k:][:k] {
				for j, x := range right[(row/m*k+p)*n:][:n] {
					total[j] += scale * x
				}
			}
		}
	})
}
