package ops

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/conv"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

// finishedConvolution is relu((conv2d(images, filters) - shift) * scale + offset + residual), with an offset and
// so on for each channel. It does all that to each block of the product while that is in the cache.
var finishedConvolution = step("fused_convolution",
	tensorParam("images"), tensorParam("filters"), tensorParam("bias").Or(nil),
	tensorParam("shift"), tensorParam("scale"), tensorParam("offset"), tensorParam("residual").Or(nil),
	strideParam, param("padding", bridge.KindPadding), dilationParam, groupsParam, param("relu", bridge.KindBool))

// FinishedConvolution returns the op into which inference fuses a float32 conv2d on the CPU, and what follows it.
func (machinery) FinishedConvolution() *record { return finishedConvolution }

func init() {
	const biasAt, shiftAt, scaleAt, offsetAt, residualAt = 2, 3, 4, 5, 6
	finishedConvolution.Define = func(d *def) {
		g, rectifies := convolutionOf(d, 2, false), d.Bool("relu")
		labels := g.labels()
		if g.Groups == 1 {
			// Nothing can be finished while a sum over the channels is pending.
			labels[ofImages] = labelsExcept(4, 1)
			labels[ofFilters] = slices.Replace(labels[ofFilters], 1, 2, labelsExcept(1, 0)...)
		}
		g.describe(d, labels, [][]int{{1}, {1}, {1}, {1}, sequence(4)}, ofImages, ofFilters, ofOutputs)
		onMesh(d, exchangeHalos(1, theResult, g.reads()...))
		d.Kernel(func(l *local) {
			images, s := g.imagesFor(l, l.OutBox(0))
			out, rows, channels := tensor.Data[float32](l.NewOut(0)), kernel.Rows[float32](), s.Groups*s.Outputs
			bias, shift := floatsOr[float32](l, l.In[biasAt], channels, 0), floatsOf[float32](l, l.In[shiftAt])
			scale := floatsOf[float32](l, l.In[scaleAt])
			offset := floatsOf[float32](l, l.In[offsetAt])
			var residual []float32
			if l.In[residualAt].Valid() {
				residual = floatsOf[float32](l, l.In[residualAt])
			}
			finish := func(piece []float32, channel, at int) {
				rows.Affine(piece, piece, shift[channel]-bias[channel], scale[channel], offset[channel])
				if residual != nil {
					// The same piece of later channels comes next, too far away for the processor to foresee.
					if next := at + 2*s.Rows.Out*s.Columns.Out; next < len(residual) {
						kernel.Prefetch(residual[next:][:len(piece)])
					}
					rows.Add(piece, piece, residual[at:][:len(piece)])
				}
				if rectifies {
					vector.ReLU(piece, piece)
				}
			}
			if !s.IsEmpty() {
				conv.Forward(l.Stream, s, out, floatsOf[float32](l, images), floatsOf[float32](l, l.In[1]), finish)
				return
			}
			clear(out)
			for at, size := 0, s.Rows.Out*s.Columns.Out; at < len(out); at += size {
				finish(out[at:][:size], at/size%channels, at)
			}
		})
	}
}
