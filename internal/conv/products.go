package conv

import (
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/tensor"
)

const (
	// blockRows of a matrix with a chunk's columns stay in the second-level cache.
	blockRows = 256
	// mostOutputs keeps a task short enough for an interrupt.
	mostOutputs = 1024
	// A part has at least this many rows, which is whole tiles.
	rowStep = 12
)

// worker is the memory of some tasks, none of which grows with the batch.
type worker[T kernel.Float] struct {
	patches[T]
	stream tensor.Stream
	blocks [2][]T
}

func inTasks[T kernel.Float](s *tensor.Stream, tasks, cost int, run func(w *worker[T], task int)) {
	s.ForRange(tasks, cost/16+1, func(first, stop int) {
		var w worker[T]
		defer w.stream.Close()
		for task := first; task < stop; task++ {
			run(&w, task)
		}
	})
}

// block returns a matrix with room for a chunk's columns.
func (w *worker[T]) block(which, rows int) []T {
	if size := rows * kernel.MadeColumns; len(w.blocks[which]) < size {
		w.blocks[which] = tensor.Data[T](w.stream.New(tensor.DTypeOf[T](), tensor.Shape{size}))
	}
	return w.blocks[which]
}

// results is some channels of the outputs at a chunk's columns.
type results[T kernel.Float] struct {
	*Shape
	chunk
	all               []T
	channel, channels int
}

func (r results[T]) offset(image, row int) int {
	return ((r.image+image)*r.Groups*r.Outputs+r.channel+row)*r.positions() + r.first
}

// matrix returns them where they lie if they are of one image, and otherwise a block that has room for them.
func (r results[T]) matrix(w *worker[T]) kernel.Matrix[T] {
	if r.images == 1 {
		return kernel.MatrixOf(r.all[r.offset(0, 0):], r.positions(), 1)
	}
	return kernel.MatrixOf(w.block(0, r.channels), kernel.MadeColumns, 1)
}

// inBlock returns a piece of that block.
func (r results[T]) inBlock(w *worker[T], image, row int) []T {
	return w.blocks[0][row*kernel.MadeColumns+image*r.count:][:r.count]
}

func (r results[T]) read(w *worker[T]) kernel.Matrix[T] {
	m := r.matrix(w)
	for image := 0; image < r.images && r.images > 1; image++ {
		for row := range r.channels {
			copy(r.inBlock(w, image, row), r.all[r.offset(image, row):])
		}
	}
	return m
}

// partsToShare returns into how many parts to cut each of some tasks, so that all threads get as much.
func partsToShare(tasks int) int {
	threads, parts := parallel.Threads(), 1
	for tasks < 4*threads && tasks*parts%threads != 0 {
		parts++
	}
	return parts
}

// Forward fills out. If finish is set, it gets each piece of a channel, and its place in out,
// while that is in the cache.
func Forward[T kernel.Float](
	s *tensor.Stream, shape *Shape, out, images, filters []T, finish func(piece []T, channel, at int),
) {
	chunks, depth := shape.chunking(), shape.depth()
	tasks, parts := chunks.count()*shape.Groups, parallel.CeilDiv(shape.Outputs, mostOutputs)
	parts *= partsToShare(tasks * parts)
	inTasks(s, tasks*parts, depth*(shape.Outputs/parts+16)*chunks.at(0).columns(), func(w *worker[T], task int) {
		c, group := chunks.at(task/parts/shape.Groups), task/parts%shape.Groups
		first, count := cut(shape.Outputs, rowStep, task%parts, parts)
		if count == 0 {
			return
		}
		r := results[T]{shape, c, out, group*shape.Outputs + first, count}
		w.aim(shape, images, c, group)
		own, to := kernel.MatrixOf(filters[r.channel*depth:], depth, 1), r.matrix(w)
		kernel.Matrices[T]().MultiplyMade(count, c.columns(), depth, own, w.made(), to, func(first, rows int) {
			for row := first; row < first+rows; row++ {
				for image := range c.images {
					at := r.offset(image, row)
					if c.images > 1 {
						copy(out[at:], r.inBlock(w, image, row))
					}
					if finish != nil {
						finish(out[at:][:c.count], r.channel+row, at)
					}
				}
			}
		})
	})
}

// isPointwise reports whether the patches are the images themselves.
func (s *Shape) isPointwise() bool {
	isPlain := func(a Axis) bool { return a.Size == 1 && a.Stride == 1 && a.Before == 0 && a.In == a.Out }
	return isPlain(s.Rows) && isPlain(s.Columns)
}

// Backward fills images with their gradient, given that of the outputs.
func Backward[T kernel.Float](s *tensor.Stream, shape *Shape, images, grads, filters []T) {
	chunks, depth, taps := shape.chunking(), shape.depth(), shape.taps()
	// The pieces of an image add to the same pixels, so one task takes them all.
	tasks, parts := chunks.sets*shape.Groups, parallel.CeilDiv(depth, 2*mostOutputs)
	parts *= partsToShare(tasks * parts)
	cost := (depth/parts + 16) * shape.Outputs * chunks.images * chunks.positions
	inTasks(s, tasks*parts, cost, func(w *worker[T], task int) {
		set, group := task/parts/shape.Groups, task/parts%shape.Groups
		first, count := cut(shape.Inputs, 2, task%parts, parts)
		for piece := 0; piece < chunks.pieces && count > 0; piece++ {
			s.CheckInterrupt()
			c := chunks.at(set*chunks.pieces + piece)
			w.aim(shape, images, c, group)
			inPlace := shape.isPointwise() && c.images == 1
			for image := 0; image < c.images && piece == 0 && !inPlace; image++ {
				clear(w.images[(image*shape.Groups*shape.Inputs+first)*shape.pixels():][:count*shape.pixels()])
			}
			grad := results[T]{shape, c, grads, group * shape.Outputs, shape.Outputs}.read(w)
			turned := kernel.MatrixOf(filters[group*shape.Outputs*depth:], 1, depth)
			if inPlace {
				to := kernel.MatrixOf(w.images[first*shape.pixels()+c.first:], shape.pixels(), 1)
				w.multiplyRows(first, count, c.count, turned, grad, to)
				continue
			}
			w.spread(c, turned, grad, first*taps, (first+count)*taps)
		}
	})
}

// multiplyRows sets to to some rows of the patches' gradient. They are planned with all the others,
// so that they round alike however the threads share them.
func (w *worker[T]) multiplyRows(first, count, columns int, turned, grad, to kernel.Matrix[T]) {
	own := kernel.Plain(turned.From(first, 0))
	whole := kernel.Matrices[T]().Linear(w.depth(), columns, w.Outputs, own, kernel.Plain(grad), to)
	part := whole.Part(0, count, 0, columns, 0, w.Outputs)
	part.Run(false)
}

// spread computes a range of rows of the patches' gradient, and adds them to the pixels.
func (w *worker[T]) spread(c chunk, turned, grad kernel.Matrix[T], first, stop int) {
	const step = 2 * blockRows / rowStep * rowStep
	block, rows := w.block(1, min(step, stop-first)), kernel.Rows[T]()
	for ; first < stop; first += step {
		count, to := min(step, stop-first), kernel.MatrixOf(block, kernel.MadeColumns, 1)
		w.multiplyRows(first, count, c.columns(), turned, grad, to)
		for i := range count {
			w.add(block[i*kernel.MadeColumns:][:c.columns()], first+i, rows)
		}
	}
}

// AddFilterGradient adds to filters their gradient, given that of the outputs.
func AddFilterGradient[T kernel.Float](s *tensor.Stream, shape *Shape, filters, images, grads []T) {
	// Small filters have too few blocks for the threads, so parts of the batch then get sums of their own.
	const leastTasks = 8
	chunks, depth := shape.chunking(), shape.depth()
	down, across := parallel.CeilDiv(shape.Outputs, blockRows), parallel.CeilDiv(depth, blockRows)
	tasks := shape.Groups * down * across
	parts := min(parallel.CeilDiv(leastTasks, tasks), chunks.count())
	var own tensor.Stream
	defer own.Close()
	sums := [][]T{filters}
	for range parts - 1 {
		sums = append(sums, tensor.Data[T](own.Zeros(tensor.DTypeOf[T](), tensor.Shape{len(filters)})))
	}
	inTasks(s, tasks*parts, len(filters)/tasks*shape.Batch*chunks.positions/parts, func(w *worker[T], task int) {
		part, group := task/tasks, task%tasks/(down*across)
		first, count := cut(shape.Outputs, 1, task/across%down, down)
		start, rows := cut(depth, 16, task%across, across)
		channel := group*shape.Outputs + first
		for i := part * chunks.count() / parts; i < (part+1)*chunks.count()/parts && rows*count > 0; i++ {
			s.CheckInterrupt()
			c, block := chunks.at(i), w.block(1, rows)
			w.aim(shape, images, c, group)
			patches := kernel.MatrixOf(block, 1, kernel.MadeColumns)
			if shape.isPointwise() && c.images == 1 {
				patches = kernel.MatrixOf(w.images[start*shape.pixels()+c.first:], 1, shape.pixels())
			} else {
				w.fill(patches.Transposed(), start, rows, 0, c.columns())
			}
			grad := results[T]{shape, c, grads, channel, count}.read(w)
			to := kernel.MatrixOf(sums[part][channel*depth+start:], depth, 1)
			product := kernel.Matrices[T]().Product(count, rows, c.columns(), grad, patches, to)
			product.Run(true)
		}
	})
	for _, sum := range sums[1:] {
		kernel.Rows[T]().Add(filters, filters, sum)
	}
}
