// Package weight multiplies by a layer's weights where they lie, and has the ops of quantised ones.
//
// A weight is (out, in) floats, or (out, blocks, bytes) uint8: each row's blocks of a kernel.Coding,
// the last padded with zeros.
package weight

import (
	"slices"
	"unsafe"

	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/tensor"
)

var tensors = tensor.Internal(friend.Key{})

// Term is a weight, with its bias if that is valid.
type Term struct{ Weight, Bias tensor.Dense }

// part is a block of a result.
type part struct{ row, rows, column, columns int }

// product is one term's, ready to be computed in parts.
type product[T kernel.Float] struct {
	out     tensor.Dense
	results []T
	columns int
	// A weight is floats, or else has a set.
	floats          kernel.Product[T]
	set             *kernel.BlockSet
	blocks          int
	inputs, weights []byte
	bias            []T
}

// Products returns x, which is (rows, in) in float32 or float64, times the transpose of each weight, plus its bias.
// They share one parallel loop. Quantised weights need float32.
func Products(s *tensor.Stream, x tensor.Dense, terms ...Term) []tensor.Dense {
	if x.DType() == tensor.Float64 {
		return products[float64](s, x, terms)
	}
	return products[float32](s, x, terms)
}

func products[T kernel.Float](s *tensor.Stream, x tensor.Dense, terms []Term) []tensor.Dense {
	all, out, columns := prepare[T](s, x, terms), make([]tensor.Dense, len(terms)), 0
	for i := range all {
		out[i], columns = all[i].out, columns+parallel.CeilDiv(all[i].columns, columnStep)*columnStep
	}
	inParts(s, all, x.Shape()[0], columns, x.Shape()[1], func(whole part) {
		for i := range all {
			p := whole
			p.column = max(whole.column, 0)
			p.columns = min(whole.column+whole.columns, all[i].columns) - p.column
			if p.columns > 0 {
				all[i].run(s, p)
			}
			whole.column -= parallel.CeilDiv(all[i].columns, columnStep) * columnStep
		}
	})
	return out
}

// Activated returns the activation of the first term's product, times the second's if there is one.
// Each part of the result is finished by the task that computed it.
func Activated[T kernel.Float](
	s *tensor.Stream, x tensor.Dense, activate func(out, a []T), terms ...Term,
) tensor.Dense {
	all, multiply := prepare[T](s, x, terms), kernel.Multiply[T]
	if vector, ok := any(kernel.Float32.Multiply).(func(out, a, b []T)); ok {
		multiply = vector
	}
	inParts(s, all, x.Shape()[0], all[0].columns, x.Shape()[1]*len(all), func(p part) {
		for i := range all {
			all[i].run(s, p)
		}
		for row := p.row; row < p.row+p.rows; row++ {
			hidden := all[0].of(p, row)
			activate(hidden, hidden)
			if len(all) > 1 {
				multiply(hidden, hidden, all[1].of(p, row))
			}
		}
	})
	return all[0].out
}

// columnStep is whole panels for every kernel.
const columnStep = 32

// inParts cuts a result into tasks that keep the threads level. No element depends on the cuts.
func inParts[T kernel.Float](s *tensor.Stream, all []product[T], rows, columns, depth int, run func(part)) {
	if rows == 0 || columns == 0 {
		return
	}
	rowStep, step := streamedPart(rows, columns, depth)
	if rows > kernel.BlockRows && !slices.ContainsFunc(all, func(p product[T]) bool { return p.set != nil }) {
		// So many rows repay packing the weight, and each part packs its own columns.
		rowStep, step = tensors.ProductBlock(rows, columns, depth)
	}
	down, across := parallel.CeilDiv(rows, rowStep), parallel.CeilDiv(columns, step)
	s.For(down*across, func(task int) {
		row, column := task%down*rowStep, task/down*step
		run(part{row, min(rowStep, rows-row), column, min(step, columns-column)})
	})
}

// streamedPart returns the shape of a part that reads the weight where it lies.
func streamedPart(rows, columns, depth int) (rowStep, step int) {
	// Below the least, waking a thread costs more than it saves.
	// Below the most, a thread that lags holds nobody up for long.
	const leastWork, mostWeights = 1 << 15, 1 << 19
	down, threads := parallel.CeilDiv(rows, kernel.BlockRows), parallel.Threads()
	across := threads * parallel.CeilDiv(columns*depth, threads*mostWeights)
	across = max(min(across, rows*columns*depth/leastWork), 1)
	return parallel.CeilDiv(rows, down), parallel.CeilDiv(columns, across*columnStep) * columnStep
}

func prepare[T kernel.Float](s *tensor.Stream, x tensor.Dense, terms []Term) []product[T] {
	dtype, rows, depth := x.DType(), x.Shape()[0], x.Shape()[1]
	all, inputs := make([]product[T], len(terms)), tensor.Data[T](s.Contiguous(x))
	for i, term := range terms {
		p, w := &all[i], term.Weight
		p.columns = w.Shape()[0]
		p.out = s.New(dtype, tensor.Shape{rows, p.columns})
		p.results = tensor.Data[T](p.out)
		if term.Bias.Valid() {
			p.bias = tensor.Data[T](s.Contiguous(s.Cast(term.Bias, dtype)))
		}
		if w.DType() != tensor.Uint8 || w.Size() == 0 {
			a, c := kernel.Plain(kernel.MatrixOf(inputs, depth, 1)), kernel.MatrixOf(p.results, p.columns, 1)
			p.floats = kernel.Matrices[T]().Linear(rows, p.columns, depth, a, operand[T](s, w).Transposed(), c)
			p.floats.Bias = unsafe.SliceData(p.bias)
			continue
		}
		p.set, p.blocks, p.weights = setFor(w.Shape()[2]), w.Shape()[1], tensor.Data[byte](s.Contiguous(w))
		if i > 0 && all[i-1].set == p.set {
			p.inputs = all[i-1].inputs
		} else {
			p.inputs = rounded(s, p.set, any(inputs).([]float32), rows, depth)
		}
	}
	return all
}

func operand[T kernel.Float](s *tensor.Stream, w tensor.Dense) kernel.Operand[T] {
	if w.Size() == 0 {
		return kernel.Operand[T]{}
	}
	if w.DType().IsHalf() && tensor.DTypeOf[T]() == tensor.Float32 {
		return any(tensors.Operand(w)).(kernel.Operand[T])
	}
	w = s.Cast(w, tensor.DTypeOf[T]())
	return kernel.Plain(kernel.Matrix[T]{First: (*T)(w.Pointer()), Row: w.Strides()[0], Column: w.Strides()[1]})
}

func rounded(s *tensor.Stream, set *kernel.BlockSet, inputs []float32, rows, depth int) []byte {
	size := parallel.CeilDiv(depth, kernel.BlockWidth) * set.RoundedBytes()
	out := tensor.Data[byte](s.New(tensor.Uint8, tensor.Shape{rows * size}))
	s.ForRange(rows, depth, func(first, stop int) {
		for i := first; i < stop; i++ {
			set.Round(out[i*size:], inputs[i*depth:][:depth])
		}
	})
	return out
}

func (p *product[T]) of(at part, row int) []T {
	return p.results[row*p.columns+at.column:][:at.columns]
}

func (p *product[T]) run(s *tensor.Stream, at part) {
	if p.set == nil {
		for done := 0; done == 0 || done < p.floats.K; done += kernel.DepthStep {
			s.CheckInterrupt()
			block := p.floats.Part(at.row, at.rows, at.column, at.columns, done, min(kernel.DepthStep, p.floats.K-done))
			block.Interrupt = s.Interrupt
			block.Run(done > 0)
		}
		return
	}
	c := kernel.MatrixOf(any(p.results).([]float32)[at.row*p.columns+at.column:], p.columns, 1)
	inputs, weights := p.inputs[at.row*p.blocks*p.set.RoundedBytes():], p.weights[at.column*p.blocks*p.set.Bytes():]
	p.set.Multiply(c, inputs, weights, at.rows, at.columns, p.blocks)
	for row := at.row; p.bias != nil && row < at.row+at.rows; row++ {
		kernel.Rows[T]().Add(p.of(at, row), p.of(at, row), p.bias[at.column:][:at.columns])
	}
}

// setFor returns the loops for blocks of a size, or nil.
func setFor(bytes int) *kernel.BlockSet {
	switch bytes {
	case kernel.Int8.Bytes():
		return kernel.Float32.Int8
	case kernel.Int4.Bytes():
		return kernel.Float32.Int4
	}
	return nil
}
