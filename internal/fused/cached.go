package fused

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

// AttendToCache writes keys and values into a cache's buffers at a position, and attends causally to all that are
// there. It has no gradient, so backward through it raises.
var AttendToCache = &autograd.Op{
	Name: "attend_to_cache",
	Params: []bridge.Param{
		required("query"), required("key"), required("value"), required("keys"), required("values"),
		attribute("position", bridge.KindOperand), attribute("scale", bridge.KindFloat),
	},
	Define: func(d *autograd.Def) {
		d.Out(d.In(0).DType, d.In(0).Shape)
		labelled(d, [][]int{headLabels, headLabels, headLabels, headLabels, headLabels}, headLabels)
		if d.In(0).DType == tensor.Float64 {
			d.Kernel(cacheKernel[float64](d.Float("scale")))
		} else {
			d.Kernel(cacheKernel[float32](d.Float("scale")))
		}
	},
}

func cacheKernel[T kernel.Float](scale float64) dist.Kernel {
	return func(l *dist.Local) {
		job := headsJob[T]{query: l.In[0], key: l.In[1], value: l.In[2], out: l.NewOut(0), scale: scale, causal: true}
		job.appendTo(l.Stream, l.In[3], l.In[4], l.In[5].Item().Int())
		job.run(l.Stream)
	}
}
