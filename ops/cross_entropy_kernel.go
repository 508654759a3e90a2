package ops

import (
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

// heldClasses is a rank's part of a cross entropy's operands.
type heldClasses[T kernel.Float] struct {
	rows   *kernel.RowSet[T]
	weight []T
	ids    []int64
	// The rank has width classes, from first on.
	first, width int
	// Before weighting, q is sharp more at the target than the even share that every class gets.
	sharp, even T
	// evenShare is the sum of those shares, weighted.
	evenShare T
}

func (e classLoss) badTarget(dtype tensor.DType, id int64) *fault.Error {
	return fault.New(fault.Index, "target must be in [0, %d) or be ignore_index, %d, got %d",
		e.classes, e.ignored, asGiven(dtype, id))
}

// canIgnore reports whether a target can be ignore_index. A huge uint64 only looks like a negative one in int64.
func (e classLoss) canIgnore(dtype tensor.DType) bool { return e.ignored >= 0 || !dtype.IsUnsigned() }

func classesOf[T kernel.Float](l *local, e classLoss) heldClasses[T] {
	box := l.InBox(0)
	return classesFrom[T](l, e, box.Corner[box.NDim()-1], box.Shape()[box.NDim()-1])
}

func classesFrom[T kernel.Float](l *local, e classLoss, first, width int) heldClasses[T] {
	ids := tensor.Data[int64](l.Contiguous(l.Cast(l.In[1], tensor.Int64)))
	for _, id := range ids {
		if (id < 0 || id >= int64(e.classes)) && (id != int64(e.ignored) || !e.canIgnore(l.In[1].DType())) {
			panic(e.badTarget(l.In[1].DType(), id))
		}
	}
	rows, weight, even := kernel.Rows[T](), floatsOr[T](l, l.In[2], width, 1), T(e.smoothing/float64(e.classes))
	return heldClasses[T]{rows, weight, ids, first, width, T(1 - e.smoothing), even, even * rows.Sum(weight)}
}

// ignoredRow returns sums that give a loss of zero.
func ignoredRow[T kernel.Float]() [classSumCount]T { return [classSumCount]T{sumOfExp: 1} }

// sumRow returns the sums of row i, whose logits are x.
func (h *heldClasses[T]) sumRow(x []T, i int, peak T) (row [classSumCount]T) {
	row[sumOfExp] = h.rows.SumExp(x, peak)
	if h.even > 0 {
		row[sumOfQ], row[sumOfQZ] = h.evenShare, h.even*h.rows.Dot(x, h.weight, peak, 0)
	}
	if j := int(h.ids[i]) - h.first; j >= 0 && j < h.width {
		row[sumOfWeight] = h.weight[j]
		row[sumOfQ] += h.sharp * h.weight[j]
		row[sumOfQZ] += h.sharp * h.weight[j] * (x[j] - peak)
	}
	return row
}

// gradOfRow gives out the gradient of row i's logits x, from those of its sumOfExp and sumOfQZ.
func (h *heldClasses[T]) gradOfRow(out, x []T, i int, peak, ofExp, ofQZ T) {
	h.rows.Exp(out, x, peak, ofExp)
	if h.even > 0 {
		h.rows.AddScaled(out, out, h.weight, h.even*ofQZ)
	}
	if j := int(h.ids[i]) - h.first; j >= 0 && j < h.width {
		out[j] += h.sharp * h.weight[j] * ofQZ
	}
}

func sumClasses[T kernel.Float](l *local, e classLoss) {
	h, logits := classesOf[T](l, e), floatsOf[T](l, l.In[0])
	n, sums, findsPeaks := len(h.ids), tensor.Data[T](l.NewOut(0)), !l.In[3].Valid()
	var peaks []T
	if findsPeaks {
		peaks = tensor.Data[T](l.NewOut(1))
		clear(peaks)
	} else {
		peaks = floatsOf[T](l, l.In[3])
	}
	l.ForRange(n, h.width, func(start, stop int) {
		for i := start; i < stop; i++ {
			row := ignoredRow[T]()
			x := logits[i*h.width:][:h.width]
			if h.ids[i] != int64(e.ignored) {
				if findsPeaks {
					peaks[i] = h.rows.Max(x)
				}
				row = h.sumRow(x, i, peaks[i])
			}
			for which, sum := range row {
				sums[which*n+i] = sum
			}
		}
	})
}

func classGrads[T kernel.Float](l *local, e classLoss) {
	h, logits := classesOf[T](l, e), floatsOf[T](l, l.In[0])
	n, peaks, grads := len(h.ids), floatsOf[T](l, l.In[3]), floatsOf[T](l, l.In[4])
	var result tensor.Dense
	if e.dtype == e.dtype.Compute() {
		result = l.ReuseOut()
	} else {
		result = l.New(e.dtype.Compute(), l.In[0].Shape())
	}
	all := tensor.Data[T](result)
	forEachRow(l, len(all), h.width, func(start, stop int) {
		i, out := start/h.width, all[start:stop]
		if h.ids[i] == int64(e.ignored) {
			clear(out)
			return
		}
		h.gradOfRow(out, logits[start:stop], i, peaks[i], grads[sumOfExp*n+i], grads[sumOfQZ*n+i])
	})
	l.Out[0] = l.Cast(result, e.dtype)
}
