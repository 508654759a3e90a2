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

// Inputs are the arguments of a call that a replay can vary.
type Inputs struct {
	Tensors []*autograd.Tensor
	Caches  []*KVCache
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
	// Train says that the body is a training step.
	// Its gradients and its writes to tensors are then part of the program.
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
		panic(&fault.Error{
			Kind: fault.Autograd, Op: "compile", Message: "the call cannot be captured, because " + reason,
		})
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
	if fn.Train || s.Host != nil {
		// The body may use its arguments' gradients. Only in Go does it need handles that carry the scope.
		return slices.Clone(s.Own(fn.Body.Call(user, retained(in.Tensors))))
	}
	args := aliasesOf(user, in.Tensors)
	shareGrads(in.Tensors, args)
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
	k := in.key(fn.State, s.Device, s.Autocast)
	var known map[*value]any
	p, v := c.find(k, func(p *program, v *variant) bool {
		if p.fits(v) {
			known = c.constants.resolve(s, p, v)
		}
		return known != nil
	})
	if p == nil {
		return c.capture(s, fn, in, k), ""
	}
	refusal, label := p.refusal, p.label
	if v != nil {
		label = v.label
	}
	if refusal == "" {
		var results []*autograd.Tensor
		results, refusal = p.replay(s, in, known, v)
		if refusal == "" {
			return results, label
		}
		c.store(s, &program{key: k, report: report{refusal: refusal}})
	}
	return c.fallBack(s, fn, in, refusal), ""
}

func (c *Compiled) capture(s *autograd.Scope, fn Function, in Inputs, k key) []*autograd.Tensor {
	r := newRecorder()
	defer r.release()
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
	p := newProgram(s, k.withState(state), r)
	p.label = label
	c.keep(s, p)
	return results
}

func (c *Compiled) publish(r report) {
	c.lock.Lock()
	defer c.lock.Unlock()
	c.report = r
}

// Captures counts the programs that have been captured so far. A transformer's lengths share one.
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
	// served counts the shapes that the program serves.
	served int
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
	case c.report.served > 1:
		return strings.Join(c.report.notes, "\n") +
			fmt.Sprintf("\nlengths: the program serves %d shapes", c.report.served)
	default:
		return strings.Join(c.report.notes, "\n")
	}
}
