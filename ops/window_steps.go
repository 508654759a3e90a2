package ops

import (
	"math"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

var (
	// weighWindows gives each output its window's weighted sum. With back set it is the transpose of that.
	weighWindows = step("weigh_windows", append(params{xParam, param("back", bridge.KindBool)}, windowParams...)...)
	// windowMaxima gives each output its window's largest element, and if asked, where the first such lies.
	windowMaxima = step("window_maxima", append(params{xParam, param("locate", bridge.KindBool)}, windowParams...)...)
	// returnToMaxima adds each element of x to the input that it came from.
	returnToMaxima = step("return_to_maxima", append(params{xParam, tensorParam("places")}, windowParams...)...)
)

func init() {
	weighWindows.Define = defineWeighWindows
	windowMaxima.Define = defineWindowMaxima
	returnToMaxima.Define = defineReturnToMaxima
	windowMaxima.Results = -1
}

// describe states a step between the inputs and the outputs, whose results have some dtypes.
func (w windows) describe(d *def, back bool, dtypes ...tensor.DType) {
	x, length, h := d.In(0), w.Out, w.reads()
	if back {
		length, h = w.In, w.readers()
	}
	all := [][]int{sequence(x.NDim()), sequence(x.NDim())}
	for _, dtype := range dtypes {
		d.Out(dtype, x.Shape.With(w.axis, length))
	}
	d.Labels(all[:d.Operands()], all[:len(dtypes)]...)
	onMesh(d, exchangeHalos(d.Operands(), theResult, h))
}

// eachMatrix calls visit, in parallel, with the inputs and the outputs of each of the outer matrices,
// a block of windows at a time.
func (p pairing) eachMatrix(l *local, visit func(in, out int, block []window)) {
	p.inBlocks(func(first int, block []window, taps int) {
		l.ForRange(p.outer, taps*p.inner+1, func(start, stop int) {
			for i := start; i < stop; i++ {
				visit(i*p.in.count*p.inner, (i*p.out.count+first)*p.inner, block)
			}
		})
	})
}

func weighKernel[T kernel.Float](l *local, w windows, from tensor.Shape, back bool) {
	p, parts := w.pair(l, from, back, 1)
	result, rows, inner := l.Zeros(tensor.DTypeOf[T](), l.OutBox(0).Shape()), kernel.Rows[T](), p.inner
	x, sums := floatsOf[T](l, parts[0]), tensor.Data[T](result)
	p.eachMatrix(l, func(in, out int, block []window) {
		for o := range block {
			v := &block[o]
			for tap := max(-v.start, 0); tap < min(v.count, p.in.count-v.start); tap++ {
				source, target, weight := in+(v.start+tap)*inner, out+o*inner, T(v.weight(tap))
				if back {
					source, target = target, source
				}
				if inner == 1 {
					sums[target] += x[source] * weight
				} else {
					rows.AddScaled(sums[target:][:inner], sums[target:][:inner], x[source:][:inner], weight)
				}
			}
		}
	})
	l.Out[0] = l.Cast(result, l.OutBox(0).DType())
}

func defineWeighWindows(d *def) {
	w, back, x := windowsOf(d), d.Bool("back"), d.In(0)
	w.describe(d, back, x.DType)
	d.Kernel(byPrecision(x.DType,
		func(l *local) { weighKernel[float32](l, w, x.Shape, back) },
		func(l *local) { weighKernel[float64](l, w, x.Shape, back) }))
	form.SetOne(d, func(l form.Local) *node {
		p, parts := w.pair(l.Local, x.Shape, back, 1)
		dtype := prim.DType(x.DType.Compute())
		if parts[0].Size() == 0 || l.OutBox(0).Size() == 0 {
			return prim.Number(dtype, 0)
		}
		taps, weights := p.table(l.Local)
		rows, others := p.axisFirst(l.Local, parts[0]).As(dtype), p.outer*p.inner
		if back {
			shares := rows.Reshape(p.out.count, 1, others).Mul(weights.As(dtype).Column()).Reshape(taps.Size(), others)
			return p.axisBack(l.Local,
				prim.Full(dtype, []int{p.in.count, others}, 0).Scatter(prim.AddAt, flattened(taps), shares))
		}
		shares := rows.Take(flattened(taps)).Reshape(taps.Shape[0], taps.Shape[1], others).
			Mul(weights.As(dtype).Column())
		return p.axisBack(l.Local, prim.Where(taps.Ge(0).Column(), shares, 0).Sum(1))
	})
	d.Grad(0, 0, func(c *call) *handle { return w.run(c, weighWindows, c.Grad, !back)[0] })
}

// maximaKernel lets NaN win. A window that is all padding gives minus infinity, from the place -1.
func maximaKernel[T kernel.Float](l *local, w windows, from tensor.Shape) {
	p, parts := w.pair(l, from, false, 1)
	x, inner := floatsOf[T](l, parts[0]), p.inner
	result, maxima := newFloats[T](l.Stream, l.OutBox(0).Shape())
	larger, isVector := any(vector.Maximum).(func(out, a, b []T))
	var places []int32
	if len(l.Out) > 1 {
		places, isVector = tensor.Data[int32](l.NewOut(1)), false
	}
	p.eachMatrix(l, func(in, out int, block []window) {
		for o := range block {
			v, own := &block[o], maxima[out+o*inner:][:inner]
			if isVector && inner > 1 && v.count > 0 {
				best := x[in+v.start*inner:][:inner]
				for tap := min(1, v.count-1); tap < v.count; tap, best = tap+1, own {
					larger(own, best, x[in+(v.start+tap*v.step)*inner:][:inner])
				}
				continue
			}
			for i := range own {
				first, best := in+v.start*inner+i, T(math.Inf(-1))
				for tap := range v.count {
					best = max(best, x[first+tap*v.step*inner])
				}
				own[i] = best
				if places != nil {
					places[out+o*inner+i] = placeOf(best, x, first, v.step*inner, span{
						p.in.start + v.start, v.count, v.step,
					})
				}
			}
		}
	})
	l.Out[0] = l.Cast(result, l.OutBox(0).DType())
}

// placeOf returns the first of some places whose element is best, or as in PyTorch, the last that is NaN.
func placeOf[T kernel.Float](best T, x []T, first, stride int, places span) int32 {
	found := -1
	for tap := places.count - 1; tap >= 0; tap-- {
		element, place := x[first+tap*stride], places.start+tap*places.step
		if element != element {
			return int32(place)
		}
		if element == best {
			found = place
		}
	}
	return int32(found)
}

func defineWindowMaxima(d *def) {
	w, x := windowsOf(d), d.In(0)
	if d.Bool("locate") {
		w.describe(d, false, x.DType, tensor.Int32)
	} else {
		w.describe(d, false, x.DType)
	}
	d.Kernel(byPrecision(x.DType, func(l *local) { maximaKernel[float32](l, w, x.Shape) },
		func(l *local) { maximaKernel[float64](l, w, x.Shape) }))
	form.Set(d, func(l form.Local) []*node {
		p, parts := w.pair(l.Local, x.Shape, false, 1)
		if parts[0].Size() == 0 || l.OutBox(0).Size() == 0 {
			return []*node{prim.Number(prim.Float32, math.Inf(-1)), prim.Number(prim.Int32, -1)}
		}
		taps, _ := p.table(l.Local)
		read := p.axisFirst(l.Local, parts[0]).Take(flattened(taps)).
			Reshape(taps.Shape[0], taps.Shape[1], p.outer*p.inner)
		isTap, places := taps.Ge(0).Column(), taps.Add(p.in.start).As(prim.Int32).Column()
		isNaN := isTap.And(read.Ne(read))
		lastNaN := prim.Where(isNaN, places, -1).Fold(prim.Maximum, -1, 1)
		best := prim.Where(isTap, read, math.Inf(-1)).Fold(prim.Maximum, math.Inf(-1), 1)
		first := prim.Where(isTap.And(read.Eq(best)), places, math.MaxInt32).Fold(prim.Minimum, math.MaxInt32, 1)
		place := prim.Where(lastNaN.Ge(0).Or(first.Eq(math.MaxInt32)), lastNaN, first)
		return []*node{p.axisBack(l.Local, prim.Where(lastNaN.Ge(0), math.NaN(), best)), p.axisBack(l.Local, place)}
	})
	d.Grad(0, usesOut(1), func(c *call) *handle { return w.run(c, returnToMaxima, c.Grad, c.Out(1))[0] })
}

func returnKernel[T kernel.Float](l *local, w windows, from tensor.Shape) {
	p, parts := w.pair(l, from, true, 2)
	result := l.Zeros(tensor.DTypeOf[T](), l.OutBox(0).Shape())
	x, places, sums := floatsOf[T](l, parts[0]), tensor.Data[int32](l.Contiguous(parts[1])), tensor.Data[T](result)
	l.ForRange(p.outer, p.out.count*p.inner+1, func(start, stop int) {
		for i := start; i < stop; i++ {
			own := sums[i*p.in.count*p.inner:]
			for at := i * p.out.count * p.inner; at < (i+1)*p.out.count*p.inner; at += p.inner {
				for j, place := range places[at:][:p.inner] {
					if input := int(place) - p.in.start; input >= 0 && input < p.in.count {
						own[input*p.inner+j] += x[at+j]
					}
				}
			}
		}
	})
	l.Out[0] = l.Cast(result, l.OutBox(0).DType())
}

func defineReturnToMaxima(d *def) {
	w, x := windowsOf(d), d.In(0)
	w.describe(d, true, x.DType)
	d.Kernel(byPrecision(x.DType, func(l *local) { returnKernel[float32](l, w, x.Shape) },
		func(l *local) { returnKernel[float64](l, w, x.Shape) }))
	form.SetOne(d, func(l form.Local) *node {
		p, parts := w.pair(l.Local, x.Shape, true, 2)
		dtype, others := prim.DType(x.DType.Compute()), p.outer*p.inner
		if parts[0].Size() == 0 || l.OutBox(0).Size() == 0 {
			return prim.Number(dtype, 0)
		}
		// An input of another rank's gives an offset that is out of range.
		inputs := p.axisFirst(l.Local, parts[1]).As(prim.Int64).Sub(p.in.start)
		offsets := flattened(inputs.Mul(others).Add(prim.Positions(inputs.Shape, 1)))
		sums := prim.Full(dtype, []int{p.in.count * others}, 0).
			Scatter(prim.AddAt, offsets, flattened(p.axisFirst(l.Local, parts[0]).As(dtype)))
		return p.axisBack(l.Local, sums.Reshape(p.in.count, others))
	})
	d.Grad(0, usesIn(1), func(c *call) *handle {
		return op.Where(c, op.Less(c, c.Tensor(1), 0), 0, op.TakeAlongAxis(c, c.Grad, c.Tensor(1), op.WithAxis(w.axis)))
	})
}
