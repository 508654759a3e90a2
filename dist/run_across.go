package dist

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/tensor"
)

// allZeroD reports whether every process has the inputs and needs the results, and so can run the op itself.
func (p *Plan) allZeroD() bool {
	return p.Out != nil &&
		!slices.ContainsFunc(slices.Concat(p.In, p.Out), func(s *Spec) bool { return s != nil && s.NDim() > 0 })
}

// runAcross is Run's work in a job of several processes.
func (r *Runner) runAcross(plan *Plan, kernel Kernel, parallel bool) {
	from := r.originOf(plan)
	r.sharingErrors(func() {
		if plan.Out != nil {
			r.runPlanned(plan, kernel, parallel)
		} else if len(plan.positions()) > 0 {
			r.runUnplanned(plan, kernel)
		}
	})
	if plan.Out == nil {
		r.spreadSpecs(plan.mesh, from)
	}
	for slot, v := range r.Out {
		v.origin.Store(from.result(slot))
		if spec := v.Spec; spec.NDim() == 0 && !spec.IsPartial() && !plan.everywhere {
			v.shards[spec.distinct[0]] = r.spread(spec, v.shards[spec.distinct[0]], from)
		}
	}
}

// sharingErrors runs kernels, whose errors may depend on data that only this process has.
func (c *Context) sharingErrors(work func()) {
	defer func() {
		recovered := recover()
		if recovered == nil {
			return
		}
		e := fault.From(recovered)
		if _, told := errors.AsType[*device.Herald](e.Cause); !told && e.Kind != fault.Interrupted {
			kind, call := e.Kind, job.Call{Op: "an op"}
			// The host cannot be asked for the line while it has an exception to raise.
			if kind == fault.Callback {
				kind = fault.Distributed
			} else {
				call = c.call("")
			}
			job.Fail(kind, failedIn(call.Op+call.At(), e.Message), c.waiter())
		}
		panic(recovered)
	}()
	work()
}

func failedIn(call, message string) string {
	return fmt.Sprintf("process %d failed in %s: %s", job.Here.Index, call, message)
}

// spreadSpecs tells processes outside the mesh what an unplanned kernel made.
func (r *Runner) spreadSpecs(mesh *Mesh, from *origin) {
	group := mesh.reach.outsiders
	if !group.Involves() {
		return
	}
	type result struct {
		DType tensor.DType
		Shape tensor.Shape
	}
	var results []result
	for _, v := range r.Out {
		results = append(results, result{v.Spec.DType, v.Spec.Shape})
	}
	encoded, _ := json.Marshal(results)
	l := r.connect(group, fmt.Sprintf("a broadcast of shapes from mesh %v", mesh), from)
	defer l.end()
	fromFirst := l.AllGatherBytes(encoded)[slices.Index(group.Processes, mesh.process(0))]
	if err := json.Unmarshal(fromFirst, &results); err != nil {
		panic(err)
	}
	for _, each := range results[len(r.Out):] {
		r.Out = append(r.Out, newValue(DenseSpec(each.DType, each.Shape).ReplicatedOn(mesh)))
	}
}
