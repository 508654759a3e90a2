package ops

import (
	"fmt"
	"math"
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// requireAll returns x, and raises an error unless holds, which has its shape, is true everywhere.
// For integers that is an index error, which shows the first culprit. No gradient flows through it.
var requireAll = step("require_all", xParam, tensorParam("holds"), param("message", bridge.KindString))

func init() {
	requireAll.Effects = checksIndices
	requireAll.Define = func(d *def) {
		x, message := d.In(0), d.Attr("message").Object.(string)
		fail := func(culprit int64) *fault.Error {
			if x.DType.IsFloat() {
				return fault.New(fault.Value, "%s", message)
			}
			return fault.New(fault.Index, "%s, got %d", message, culprit)
		}
		d.Out(x.DType, x.Shape)
		d.Labels([][]int{sequence(x.NDim()), sequence(x.NDim())}, sequence(x.NDim()))
		d.Constant()
		onlyCopies(d)
		d.Kernel(func(l *local) {
			if at := slices.Index(tensor.Data[bool](l.Contiguous(l.In[1])), false); at >= 0 {
				panic(fail(tensor.Data[int64](l.Contiguous(l.Cast(l.In[0], tensor.Int64)))[at]))
			}
			l.Out[0] = l.In[0]
		})
		form.SetOne(d, func(l form.Local) *node {
			l.Check(l.Node(0), l.Node(1).Eq(false), fail)
			return l.Node(0)
		})
	}
}

func checked(c *call, x, holds *handle, message string) *handle {
	return runFused(c, requireAll, x, holds, message)[0]
}

// asIDs casts integers to int64, so that none that is too large looks like a negative one.
func asIDs(c *call, t *handle) *handle {
	t = settled(c, t)
	if t.Spec().DType == tensor.Uint64 {
		t = op.Minimum(c, t, math.MaxInt64)
	}
	return asDType(c, t, tensor.Int64)
}

// idsBelow returns ids, which must be below a count that the message shows, and not negative.
func idsBelow(c *call, ids *handle, count int, message string) *handle {
	return checked(c, ids, op.LogicalAnd(c, op.GreaterEqual(c, ids, 0), op.Less(c, ids, count)),
		fmt.Sprintf(message, count))
}
