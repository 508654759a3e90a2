// Package conv computes convolutions on the CPU, as products with a matrix of patches that is made a block at a time.
//
// All tensors are contiguous. Images are (batch, channels, rows, columns),
// and filters (out, in a group, rows, columns).
// No result depends on the number of threads.
package conv

import (
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/parallel"
)

// Axis is how a window slides. Tap k of output o reads input o*Stride + k*Dilation - Before, if there is one.
type Axis struct{ In, Out, Size, Stride, Before, Dilation int }

// Extent returns how many inputs a window spans.
func (a Axis) Extent() int { return (a.Size-1)*a.Dilation + 1 }

// Reads returns the range of inputs that the windows of some outputs span.
func (a Axis) Reads(first, count int) (start, stop int) {
	if count == 0 {
		return 0, 0
	}
	return clamp(first*a.Stride-a.Before, a.In), clamp((first+count-1)*a.Stride-a.Before+a.Extent(), a.In)
}

// Readers returns the range of outputs whose windows span any of some inputs.
func (a Axis) Readers(first, count int) (start, stop int) {
	if count == 0 {
		return 0, 0
	}
	return a.outputsBefore(first - a.Extent() + 1), a.outputsBefore(first + count)
}

// outputsBefore counts the outputs whose windows start before an input.
func (a Axis) outputsBefore(input int) int {
	return min(parallel.CeilDiv(max(input+a.Before, 0), a.Stride), a.Out)
}

// Part returns the axis for ranges of its inputs and outputs.
func (a Axis) Part(firstIn, in, firstOut, out int) Axis {
	a.In, a.Out, a.Before = in, out, a.Before+firstIn-firstOut*a.Stride
	return a
}

// inside returns the range of outputs for which a tap reads an input.
func (a Axis) inside(tap int) (start, stop int) {
	return a.outputsBefore(-tap * a.Dilation), a.outputsBefore(a.In - tap*a.Dilation)
}

func clamp(i, n int) int { return min(max(i, 0), n) }

// Shape describes a convolution. Inputs and Outputs count the channels of one group.
type Shape struct {
	Batch, Groups, Inputs, Outputs int
	Rows, Columns                  Axis
}

func (s *Shape) taps() int      { return s.Rows.Size * s.Columns.Size }
func (s *Shape) depth() int     { return s.Inputs * s.taps() }
func (s *Shape) pixels() int    { return s.Rows.In * s.Columns.In }
func (s *Shape) positions() int { return s.Rows.Out * s.Columns.Out }

// IsEmpty reports whether nothing is multiplied.
func (s *Shape) IsEmpty() bool {
	return s.Batch*s.Groups*s.Outputs*s.depth() == 0 || s.pixels()*s.positions() == 0
}

// chunk is the columns of one product: the same positions of some images, which are all of them if there are several.
type chunk struct{ image, images, first, count int }

func (c chunk) columns() int { return c.images * c.count }

// chunking cuts a batch into sets of images, and each set into pieces.
type chunking struct{ batch, images, sets, positions, step, pieces int }

func (s *Shape) chunking() chunking {
	c := chunking{batch: s.Batch, positions: s.positions()}
	// Even numbers of equal chunks keep the threads level.
	even := func(n int) int { return n + n%2*min(n-1, 1) }
	c.images = parallel.CeilDiv(s.Batch, even(parallel.CeilDiv(s.Batch, max(kernel.MadeColumns/c.positions, 1))))
	c.step = parallel.CeilDiv(c.positions, 16*even(parallel.CeilDiv(c.positions, kernel.MadeColumns))) * 16
	c.sets, c.pieces = parallel.CeilDiv(s.Batch, c.images), parallel.CeilDiv(c.positions, c.step)
	return c
}

func (c chunking) count() int { return c.sets * c.pieces }

func (c chunking) at(i int) chunk {
	image, first := i/c.pieces*c.images, i%c.pieces*c.step
	return chunk{image, min(c.images, c.batch-image), first, min(c.step, c.positions-first)}
}

// cut returns the bounds of one of some parts of n items, which are whole steps.
func cut(n, step, part, parts int) (first, count int) {
	size := parallel.CeilDiv(n, parts*step) * step
	first = min(part*size, n)
	return first, min(size, n-first)
}
