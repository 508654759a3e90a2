//go:build cpython

package cpython

// #include <stdlib.h>
// #include "exchange.h"
import "C"

import (
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// Each new callback pays for this many steps of a survey, so that young collections stay cheap beside a large graph.
const stepsPerCallback = 32

var liveCallbacks, newCallbacks atomic.Int64

// lastSurveySteps is guarded by the GIL.
var lastSurveySteps int

func (c *callback) Holders() int { return int(c.holders.Load()) }

// mcpy_plan_mirror describes which callbacks the tensors keep alive, if that is worth finding out now.
//
//export mcpy_plan_mirror
func mcpy_plan_mirror(isFull C.int32_t, plan *C.mcpy_mirror) {
	if liveCallbacks.Load() == 0 || (isFull == 0 && int(newCallbacks.Load())*stepsPerCallback <= lastSurveySteps) {
		return
	}
	tensors := handles.TensorsBySlot()
	holdings, roots := autograd.Holdings(tensors)
	lastSurveySteps = len(tensors) + len(holdings)
	newCallbacks.Store(0)

	var m mirror
	objects := m.describe(holdings)
	for slot, root := range roots {
		if root >= 0 && objects[root] != none {
			m.steps = append(m.steps, C.mcpy_mirror_step{kind: C.MCPY_MIRROR_TENSOR, slot: C.uint32_t(slot), object: C.intptr_t(objects[root])})
		}
	}
	if len(m.steps) == 0 {
		return
	}
	plan.slots, plan.count = C.int64_t(len(tensors)), C.int64_t(len(m.steps))
	plan.steps = (*C.mcpy_mirror_step)(C.malloc(C.size_t(len(m.steps)) * C.sizeof_mcpy_mirror_step))
	copy(unsafe.Slice(plan.steps, len(m.steps)), m.steps)
}

// mirror lists the steps by which C makes Python objects that hold each other as the graph's parts do.
type mirror struct {
	steps   []C.mcpy_mirror_step
	objects int
}

const none = -1

// describe returns the object for each holding. One that leads to no callback
// has none, and one that leads to a single object shares that.
func (m *mirror) describe(holdings []autograd.Holding) []int {
	objects := slices.Repeat([]int{none}, len(holdings))
	for i, holding := range slices.Backward(holdings) {
		var held []int
		for _, part := range holding.Parts {
			if objects[part] != none {
				held = append(held, objects[part])
			}
		}
		held = slices.Compact(held)
		if c, ok := holding.Object.(*callback); ok {
			objects[i] = m.add(C.mcpy_mirror_step{kind: C.MCPY_MIRROR_FUNCTION, object: C.intptr_t(c.function)})
		} else if len(held) == 1 {
			objects[i] = held[0]
		} else if len(held) > 1 {
			objects[i] = m.add(C.mcpy_mirror_step{kind: C.MCPY_MIRROR_GROUP})
			for _, object := range held {
				m.steps = append(m.steps, C.mcpy_mirror_step{kind: C.MCPY_MIRROR_LINK, object: C.intptr_t(object)})
			}
		}
	}
	return objects
}

func (m *mirror) add(step C.mcpy_mirror_step) int {
	m.steps = append(m.steps, step)
	m.objects++
	return m.objects - 1
}
