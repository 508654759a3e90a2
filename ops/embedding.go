package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	register(&record{
		Name: "embedding", Go: "Embedding", Python: inFunctional,
		Doc:     "Returns the rows of weight that input names. An id outside the table is an IndexError. Row padding_idx gets no gradient.",
		Params:  params{inputParam, tensorParam("weight"), param("padding_idx", bridge.KindInt).Or(nil)},
		Samples: samples{{indices(7, 2, 5), reals(7, 2)}, {indices(4, 7), reals(5, 2), -1}},
		Define:  defineEmbedding, Effects: checksIndices,
	})
	register(&record{
		Name: "embedding_codes", Doc: "Returns the rows that input names, from a table of bytes with three axes.",
		Params:  params{inputParam, tensorParam("weight")},
		Samples: samples{{indices(7, 2, 5), autograd.Sample{Shape: []int{7, 2, 3}, DType: tensor.Uint8, High: 256}}},
		Define:  defineEmbeddingCodes, Effects: checksIndices,
	})
	register(&record{
		Name:    "embedding_sums",
		Doc:     "Returns a table like weight, in which each row is the sum of the rows of x with its id.",
		Params:  params{tensorParam("ids"), tensorParam("weight"), xParam},
		Samples: samples{{indices(7, 2, 5), reals(7, 2), reals(2, 5, 2)}},
		Define:  defineEmbeddingSums, Effects: checksIndices,
	})
}

// asGiven returns an id that was read as an int64, for a message.
func asGiven(dtype tensor.DType, id int64) any {
	if dtype == tensor.Uint64 {
		return uint64(id)
	}
	return id
}

func badID(name string, count int, dtype tensor.DType, id int64) *fault.Error {
	return fault.New(fault.Index, "each id in %s must be in [0, %d), got %d", name, count, asGiven(dtype, id))
}

// checkedIDs returns a rank's ids, each of which must be below the global count.
func checkedIDs(l *local, name string, ids tensor.Dense, count int) []int64 {
	flat := tensor.Data[int64](l.Contiguous(l.Cast(ids, tensor.Int64)))
	for _, id := range flat {
		if id < 0 || id >= int64(count) {
			panic(badID(name, count, ids.DType(), id))
		}
	}
	return flat
}

// tableLabels checks the ids and the table, and labels them and the rows that they select.
func tableLabels(d *def) (ids, table, rows []int) {
	requireInteger(d, 0)
	requireFloat(d, 1)
	if d.In(1).NDim() != 2 {
		fault.Raise(fault.Value, "weight must have shape (rows, width), got %v", d.In(1).Shape)
	}
	n := d.In(0).NDim()
	return sequence(n), []int{n + 1, n}, sequence(n + 1)
}

func bytesOf(d tensor.Dense) []byte { return kernel.Slice[byte](d.Pointer(), d.Bytes()) }

func defineEmbeddingCodes(d *def) {
	requireInteger(d, 0)
	if table := d.In(1); table.DType != tensor.Uint8 || table.NDim() != 3 {
		fault.Raise(fault.Value, "weight must be uint8 with three axes, got %v %v", table.DType, table.Shape)
	}
	n := d.In(0).NDim()
	selectsRows(d, sequence(n), []int{n + 1, n, dist.Whole}, append(sequence(n+1), dist.Whole))
}

// Rows are read at random, so the start of a later one is fetched during each. The processor foresees the rest of it.
const rowsAhead, bytesAhead = 12, 256

func selectsRows(d *def, ids, table, rows []int) {
	weight := d.In(1)
	d.Out(weight.DType, slices.Concat(d.In(0).Shape, weight.Shape[1:]))
	// A rank gives minus zero for the rows that it lacks, so a sharded vocabulary makes a pending sum.
	d.Labels([][]int{ids, table}, rows)
	onlyCopies(d)
	d.Kernel(func(l *local) {
		ids, held := checkedIDs(l, "input", l.In[0], weight.Shape[0]), l.InBox(1)
		l.Out[0] = l.New(weight.DType, l.OutBox(0).Shape())
		from, to, absent := bytesOf(l.Contiguous(l.In[1])), bytesOf(l.Out[0]), []byte(nil)
		if held.Shape()[0] < weight.Shape[0] {
			absent = bytesOf(l.Full(weight.DType, held.Shape()[1:], tensor.FloatScalar(minusZero)))
		}
		rows, width := held.Shape()[0], held.Shape()[1:].Size()*weight.DType.Size()
		l.ForRange(len(ids), held.Shape()[1], func(start, stop int) {
			rowOf := func(i int) []byte {
				row := int(ids[i]) - held.Corner[0]
				if row >= 0 && row < rows {
					return from[row*width:][:width]
				}
				return absent
			}
			for i := start; i < stop; i++ {
				if i+rowsAhead < stop {
					kernel.Prefetch(rowOf(i + rowsAhead)[:min(width, bytesAhead)])
				}
				copy(to[i*width:][:width], rowOf(i))
			}
		})
	})
	form.SetOne(d, func(l form.Local) *node { return embeddingForm(l, weight.Shape[0]) })
}

func defineEmbedding(d *def) {
	ids, table, rows := tableLabels(d)
	selectsRows(d, ids, table, rows)
	padding := paddingRow(d, d.In(1).Shape[0])
	d.Grad(1, usesIn(0), func(c *call) *handle {
		grad := c.Grad
		if padding >= 0 {
			ids := op.AsType(c, c.Tensor(0), tensor.Int64)
			grad = op.Where(c, withLastAxis(c, op.Equal(c, ids, padding)), 0, grad)
		}
		return op.EmbeddingSums(c, c.Tensor(0), c.Like(1), grad)
	})
}

// paddingRow returns the row that padding_idx names, or -1.
func paddingRow(d *def, rows int) int {
	if d.Attr("padding_idx").IsNone() {
		return -1
	}
	row := d.Int("padding_idx")
	if row < -rows || row >= rows {
		fault.Raise(fault.Index, "padding_idx must be in [%d, %d), got %d", -rows, rows, row)
	}
	return (row + rows) % rows
}

func defineEmbeddingSums(d *def) {
	ids, table, rows := tableLabels(d)
	weight, dtype := d.In(1), d.In(1).DType
	if want := append(slices.Clone(d.In(0).Shape), weight.Shape[1]); !d.In(2).Shape.Equal(want) {
		fault.Raise(fault.Value, "x must have shape %v, got %v", want, d.In(2).Shape)
	}
	d.Out(dtype, weight.Shape)
	d.Labels([][]int{ids, table, rows}, table)
	d.Linear(2)
	flopsPerElement(d, 2, 1)
	d.Kernel(func(l *local) {
		ids, held := checkedIDs(l, "ids", l.In[0], weight.Shape[0]), l.OutBox(0)
		sums, x := l.New(dtype.Compute(), held.Shape()), l.Contiguous(l.Cast(l.In[2], dtype.Compute()))
		if dtype == tensor.Float64 {
			addRows(l, sums, x, ids, held, kernel.Add[float64])
		} else {
			addRows(l, sums, x, ids, held, vector.Add)
		}
		l.Out[0] = l.Cast(sums, held.DType())
	})
	form.SetOne(d, func(l form.Local) *node { return embeddingSumsForm(l, weight.Shape[0]) })
	d.Constant(1)
	d.Grad(2, usesIn(0), func(c *call) *handle { return op.Embedding(c, c.Tensor(0), c.Grad) })
}

// groupByRow sorts the places of the ids that name held rows, by row and then by place.
// Row r has places[starts[r]:starts[r+1]].
func groupByRow(s *tensor.Stream, ids []int64, first, rows int) (places, starts []int64) {
	places = tensor.Data[int64](s.New(tensor.Int64, tensor.Shape{len(ids)}))
	starts = tensor.Data[int64](s.New(tensor.Int64, tensor.Shape{rows + 2}))
	clear(starts)
	for _, id := range ids {
		row := int(id) - first
		if row >= 0 && row < rows {
			starts[row+2]++
		}
	}
	for row := range rows {
		starts[row+2] += starts[row+1]
	}
	for place, id := range ids {
		row := int(id) - first
		if row >= 0 && row < rows {
			places[starts[row+1]] = int64(place)
			starts[row+1]++
		}
	}
	return places[:starts[rows]], starts
}

// addRows gives each task its own rows of the table, so every sum is taken in the order of the ids.
func addRows[T float32 | float64](l *local, sums, x tensor.Dense, ids []int64, held dist.Box, add func(out, a, b []T)) {
	if sums.Size() == 0 {
		return
	}
	temporaries := l.Fork()
	defer temporaries.Close()
	to, from, rows, width := tensor.Data[T](sums), tensor.Data[T](x), held.Shape()[0], held.Shape()[1]
	places, starts := groupByRow(temporaries, ids, held.Corner[0], rows)
	ahead := min(width, bytesAhead/sums.DType().Size())
	l.ForRange(rows, width*(1+len(places)/rows), func(first, stop int) {
		clear(to[first*width : stop*width])
		own := places[starts[first]:starts[stop]]
		for i, place := range own {
			if i+rowsAhead < len(own) {
				kernel.Prefetch(from[int(own[i+rowsAhead])*width:][:ahead])
			}
			total := to[(int(ids[place])-held.Corner[0])*width:][:width]
			add(total, total, from[int(place)*width:][:width])
		}
	})
}
