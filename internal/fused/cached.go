package fused

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// AttendToCache writes keys and values into a cache's buffers at a position, and attends causally to all that are
// there. It has no gradient, so backward through it raises.
var AttendToCache = &autograd.Op{
	Name: "attend_to_cache", Results: autograd.ListResult,
	Params: []bridge.Param{
		required("query"), required("key"), required("value"), required("keys"), required("values"),
		attribute("position", bridge.KindOperand), attribute("scale", bridge.KindFloat), returnsBuffers,
	},
	Define: func(d *autograd.Def) {
		d.Out(d.In(0).DType, d.In(0).Shape)
		scale, out := d.Float("scale"), withBuffers(d, 3, headLabels)
		labelled(d, [][]int{headLabels, headLabels, headLabels, headLabels, headLabels}, out...)
		if d.In(0).DType == tensor.Float64 {
			d.Kernel(cacheKernel[float64](scale))
		} else {
			d.Kernel(cacheKernel[float32](scale))
		}
		setCachedForm(d, 3, func(l form.Local) []*prim.Node {
			return throughCache(l, 3, prim.Attention{Query: l.Node(0), Key: l.Node(1), Value: l.Node(2), Scale: scale})
		})
	},
}

// RunsPrograms reports whether a device's ops are forms. Those cannot write in place, so an op that adds to a cache
// there returns the cache's new buffers after its own result.
func RunsPrograms(device tensor.Device) bool { return device != tensor.CPU && device != tensor.Meta }

var returnsBuffers = attribute("returns_buffers", bridge.KindBool)

// withBuffers adds a result for each buffer, if the op returns them, and lists the labels of all its results.
// The buffers are its operands from first on.
func withBuffers(d *autograd.Def, first int, own []int) (labels [][]int) {
	if !d.Bool(returnsBuffers.Name) {
		return [][]int{own}
	}
	d.Out(d.In(first).DType, d.In(first).Shape)
	d.Out(d.In(first+1).DType, d.In(first+1).Shape)
	return [][]int{own, headLabels, headLabels}
}

// setCachedForm is form.Set for an op withBuffers. The new buffers take the memory of the old.
func setCachedForm(d *autograd.Def, first int, results func(l form.Local) []*prim.Node) {
	compute := form.Of(results)
	tape.SetForm(d, func(l *dist.Local) {
		compute(l)
		for i, buffer := range l.Out[1:] {
			tensors.Replaces(buffer, l.In[first+i])
		}
	})
}

func cacheKernel[T kernel.Float](scale float64) dist.Kernel {
	return func(l *dist.Local) {
		job := headsJob[T]{query: l.In[0], key: l.In[1], value: l.In[2], out: l.NewOut(0), scale: scale, causal: true}
		job.appendTo(l.Stream, l.In[3], l.In[4], l.In[5].Item().Int())
		job.run(l.Stream)
	}
}
