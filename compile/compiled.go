package compile

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/tap"
)

// maxPrograms is how many programs a Compiled keeps. The one that ran longest ago makes room.
const maxPrograms = 16

// Inputs are the arguments of a call that a replay can vary.
type Inputs struct {
	Tensors []*autograd.Tensor
	Caches  []*KVCache
}

// key describes the inputs' metadata, and which of them are the same object.
func (in Inputs) key() string {
	var key strings.Builder
	for _, t := range in.Tensors {
		spec := t.Spec()
		fmt.Fprintln(&key, slices.Index(in.Tensors, t), spec.DType, []int(spec.Shape), spec.Placements, spec.Mesh.Key(), t.Device())
	}
	for _, cache := range in.Caches {
		fmt.Fprintln(&key, slices.Index(in.Caches, cache))
	}
	return key.String()
}

// Compiled holds the programs of one function. The zero Compiled has none. Goroutines may share one.
type Compiled struct {
	lock sync.Mutex
	// programs has the most recent last.
	programs  []*program
	constants constants
	// report describes the last call.
	report report

	captures, eagerCalls, stepsTaken atomic.Int64
	// stepping is held while a training step is captured or replayed. It guards meshes, which those have used.
	stepping sync.Mutex
	meshes   []*dist.Mesh
}

// Function is what a Compiled calls when it cannot replay.
type Function struct {
	// Body takes the input tensors, and returns tensors. It finds the caches for itself.
	Body autograd.Callback
	// State describes whatever else the body's ops depend on.
	State string
	// Captured, if set, runs after a capture. It returns the state to keep the program
	// under, and a label for its replays to return. An empty label says not to keep it.
	Captured func() (state, label string)
	// Train says that the body is a training step. Its gradients and its writes to tensors are then part of the program.
	Train bool
	// Strict raises an error where the call would otherwise run eagerly.
	Strict bool
}

func (fn Function) captured() (state, label string) {
	if fn.Captured == nil {
		return fn.State, ""
	}
	return fn.Captured()
}

func (fn Function) refuseIfStrict(reason string) {
	if fn.Strict {
		panic(&fault.Error{Kind: fault.Autograd, Op: "compile", Message: "the call cannot be captured, because " + reason})
	}
}

// Call returns the function's results, from a program if there is one for
// these inputs and this state, and then also that program's label.
func (c *Compiled) Call(s *autograd.Scope, fn Function, in Inputs) (results []*autograd.Tensor, label string) {
	s.Block()
	steps := s.Nest()
	steps.Owning, steps.NoGrad = true, s.NoGrad || !fn.Train
	defer steps.Close()
	switch i := slices.IndexFunc(in.Tensors, (*autograd.Tensor).RequiresGrad); {
	case s.Recorder != nil || tap.IsCapturing():
		c.publish(report{refusal: "it was called inside another compiled function, which captured its ops"})
		if i >= 0 {
			steps.NoGrad = s.NoGrad
		}
		results = runEagerly(steps, fn, in)
	case i >= 0:
		steps.NoGrad = s.NoGrad
		results = c.fallBack(steps, fn, in, fmt.Sprintf("tensor argument %d requires a gradient", i))
	case fn.Train && s.Creation != nil:
		results = c.fallBack(steps, fn, in, "it was called inside recompute, local_map or dtensor_from_fn")
	case fn.Train:
		results, label = c.callStep(steps, fn, in)
	default:
		results, label = c.replayOrCapture(steps, fn, in)
	}
	for i, t := range results {
		results[i] = s.Alias(t)
	}
	return results, label
}

func (c *Compiled) fallBack(s *autograd.Scope, fn Function, in Inputs, reason string) []*autograd.Tensor {
	c.publish(report{refusal: reason})
	fn.refuseIfStrict(reason)
	c.eagerCalls.Add(1)
	return runEagerly(s, fn, in)
}

func runEagerly(s *autograd.Scope, fn Function, in Inputs) []*autograd.Tensor {
	user := s.ForUser()
	defer user.Close()
	if fn.Train {
		// A step may use its arguments' gradients, so it gets the tensors themselves.
		return slices.Clone(s.Own(fn.Body.Call(user, retained(in.Tensors))))
	}
	args := aliasesOf(user, in.Tensors)
	defer passWritesOn(s, in.Tensors, args)()
	return slices.Clone(s.Own(fn.Body.Call(user, args)))
}

// retained returns the tensors with a hold on each, for a callback to take over.
func retained(tensors []*autograd.Tensor) []*autograd.Tensor {
	held := make([]*autograd.Tensor, len(tensors))
	for i, t := range tensors {
		held[i] = t.Retain()
	}
	return held
}

func (c *Compiled) replayOrCapture(s *autograd.Scope, fn Function, in Inputs) ([]*autograd.Tensor, string) {
	key := fmt.Sprint(in.key(), s.Device)
	var known map[*value]any
	p := c.find(key+fn.State, func(p *program) bool {
		if p.fitsExternals() {
			known = c.constants.resolve(s, p)
		}
		return known != nil
	})
	if p == nil {
		return c.capture(s, fn, in, key), ""
	}
	refusal := p.refusal
	if refusal == "" {
		var results []*autograd.Tensor
		if results, refusal = p.replay(s, in, known); refusal == "" {
			return results, p.label
		}
		c.store(s, &program{key: p.key, report: report{refusal: refusal}})
	}
	return c.fallBack(s, fn, in, refusal), ""
}

func (c *Compiled) capture(s *autograd.Scope, fn Function, in Inputs, key string) []*autograd.Tensor {
	r := newRecorder()
	defer r.releaseExternals()
	results := slices.Clone(r.capture(s, in, fn.Body))
	state, label := fn.captured()
	if fn.Captured != nil && label == "" {
		c.eagerCalls.Add(1)
		return results
	}
	if r.refusal != "" {
		c.publish(report{refusal: r.refusal})
		fn.refuseIfStrict(r.refusal)
	}
	p := newProgram(s, key+state, r)
	p.label = label
	c.keep(s, p)
	return results
}

// find returns the most recent program for a key that is still good. The test runs with c locked.
func (c *Compiled) find(key string, isGood func(*program) bool) *program {
	c.lock.Lock()
	defer c.lock.Unlock()
	for i, p := range slices.Backward(c.programs) {
		if p.key == key && isGood(p) {
			c.programs, c.report = append(slices.Delete(c.programs, i, i+1), p), p.report
			return p
		}
	}
	return nil
}

// keep stores what came of a capture, and counts it.
func (c *Compiled) keep(s *autograd.Scope, p *program) {
	if p.refusal == "" {
		c.captures.Add(1)
	} else {
		c.eagerCalls.Add(1)
	}
	c.store(s, p)
}

// store adds a program, and computes its constants now so that its first replay is like the rest.
// A step may have several for one key, such as with gradients to add to and without.
func (c *Compiled) store(s *autograd.Scope, p *program) {
	c.lock.Lock()
	defer c.lock.Unlock()
	c.report = p.report
	if i := slices.IndexFunc(c.programs, func(old *program) bool { return old.key == p.key }); i >= 0 && p.step == nil {
		c.evict(i)
	} else if len(c.programs) == maxPrograms {
		c.evict(0)
	}
	c.programs = append(c.programs, p)
	c.constants.sweep(c.programs)
	c.constants.resolve(s, p)
}

func (c *Compiled) evict(i int) {
	c.programs[i].release()
	c.programs = slices.Delete(c.programs, i, i+1)
}

func (c *Compiled) publish(r report) {
	c.lock.Lock()
	defer c.lock.Unlock()
	c.report = r
}

// Release frees the programs and the packed weights. The next call captures again.
func (c *Compiled) Release() {
	c.stepping.Lock()
	defer c.stepping.Unlock()
	c.lock.Lock()
	defer c.lock.Unlock()
	for len(c.programs) > 0 {
		c.evict(0)
	}
	c.constants.sweep(nil)
}

// Captures counts the programs that have been captured so far.
func (c *Compiled) Captures() int { return int(c.captures.Load()) }

// EagerCalls counts the calls that could not be captured, and so ran eagerly.
func (c *Compiled) EagerCalls() int { return int(c.eagerCalls.Load()) }

// StepsTaken serves meshcast's own packages. It counts the captures and replays of a step that can no longer be undone.
func (c *Compiled) StepsTaken(friend.Key) int { return int(c.stepsTaken.Load()) }

// report says how a call ran.
type report struct {
	refusal string
	notes   []string
	counts  map[string]int
}

// OpCounts returns how often each op runs in the last call's program. It is empty if that call ran eagerly.
func (c *Compiled) OpCounts() map[string]int {
	c.lock.Lock()
	defer c.lock.Unlock()
	counts := map[string]int{}
	maps.Copy(counts, c.report.counts)
	return counts
}

// Explain says what each pass did to the last call's program, or why the call ran eagerly.
func (c *Compiled) Explain() string {
	c.lock.Lock()
	defer c.lock.Unlock()
	switch {
	case c.report.refusal != "":
		return "ran eagerly, because " + c.report.refusal
	case c.report.notes == nil:
		return "not called yet"
	default:
		return strings.Join(c.report.notes, "\n")
	}
}
