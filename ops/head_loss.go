package ops

import (
	"math"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/tensor"
)

// Internal serves meshcast's own packages.
func Internal(friend.Key) machinery { return machinery{} }

type machinery struct{}

// ClassSums returns the ops that a cross entropy of class ids runs on its logits, forward and backward.
func (machinery) ClassSums() (sums, grad *record) { return classSums, classSumsGrad }

// HeadLoss returns the ops with which a compiled step fuses a head, its cross entropy and their gradients.
func (machinery) HeadLoss() (sums, scale *record) { return headSums, scaleHeadGrad }

// A block of logits has at least this many rows, so that packing the weight again for each costs little.
const headBlockRows = 512

var (
	// headSums is classSums of a linear layer, in float32 with whole classes. It also returns the gradients
	// that the sum of the rows' losses gives the input and the weight, so it needs only a block of the logits at a time.
	headSums = &record{
		Name: "head_sums", Results: 3, Define: defineHeadSums, Effects: checksIndices,
		Params: append(classOperands[:3:3], tensorParam("head"), ignoreIndexParam, smoothingParam),
	}
	// scaleHeadGrad multiplies such a gradient by the one that each row's loss got, which the sums' gradient tells.
	scaleHeadGrad = &record{Name: "scale_head_grad", Params: []bridge.Param{xParam, tensorParam("grad")}, Define: defineScaleHeadGrad}
)

func defineHeadSums(d *def) {
	target, head := d.In(1), d.In(3)
	e := classLoss{head.Shape[0], d.Int("ignore_index"), d.Float("label_smoothing"), tensor.Float32}
	keepRowsInPlace(d)
	costsProduct(d, 3*target.Shape.Size()*e.classes, head.Shape[1])
	d.Kernel(e.sumHead)
}

func (e classLoss) sumHead(l *local) {
	x, head, h := asRows(l, l.In[0]), l.In[3], classesFrom[float32](l, e, 0, e.classes)
	n, sums := len(h.ids), tensor.Data[float32](l.NewOut(0))
	ofX, ofHead := asRows(l, l.NewOut(1)), l.NewOut(2)
	if n == 0 {
		clear(tensor.Data[float32](ofHead))
		return
	}
	size := parallel.CeilDiv(n, max(n/headBlockRows, 1))
	block := l.New(tensor.Float32, tensor.Shape{size, e.classes})
	for first := 0; first < n; first += size {
		count := min(size, n-first)
		input, logits := x.Slice(0, first, count, 1), block.Slice(0, 0, count, 1)
		tensors.MultiplyInto(l.Stream, logits, input, head.SwapAxes(0, 1), false)
		forEachRow(l, count*e.classes, e.classes, func(start, stop int) {
			i, z, row := first+start/e.classes, tensor.Data[float32](block)[start:stop], ignoredRow[float32]()
			if h.ids[i] == int64(e.ignored) {
				clear(z)
			} else {
				peak := h.rows.Max(z)
				row = h.sumRow(z, i, peak)
				h.gradOfRow(z, z, i, peak, row[sumOfQ]/row[sumOfExp], -1)
			}
			for which, sum := range row {
				sums[which*n+i] = sum
			}
		})
		tensors.MultiplyInto(l.Stream, ofX.Slice(0, first, count, 1), logits, head, false)
		tensors.MultiplyInto(l.Stream, ofHead, logits.SwapAxes(0, 1), input, first > 0)
	}
}

func defineScaleHeadGrad(d *def) {
	tape.FixLayouts(d, d.In(0))
	multiply := tensor.Product.Pairwise(tensor.Float32)
	d.Kernel(func(l *local) {
		grads := floatsOf[float32](l, l.In[1])
		if len(grads) == 0 {
			l.Out[0] = l.In[0]
			return
		}
		scale, x := -grads[sumOfQZ*len(grads)/classSumCount], l.In[0]
		if math.Abs(float64(scale)) <= math.MaxFloat32 {
			l.Map(multiply, l.ReuseOut(), x, tensor.FloatScalar(float64(scale)).Dense(tensor.Float32))
			return
		}
		// A mean over no targets divides by zero, and yet ignored rows give no gradient.
		out := tensor.Data[float32](l.NewOut(0))
		for i, unscaled := range floatsOf[float32](l, x) {
			if out[i] = 0; unscaled != 0 {
				out[i] = unscaled * scale
			}
		}
	})
}
