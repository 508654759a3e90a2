package compile

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/meshcast/meshcast/autograd"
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
		fmt.Fprintln(&key, slices.Index(in.Tensors, t), spec.DType, []int(spec.Shape), spec.Placements, spec.Mesh.Key())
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
}

// Call returns the function's results, from a program if there is one for
// these inputs and this state, and then also that program's label.
func (c *Compiled) Call(s *autograd.Scope, fn Function, in Inputs) (results []*autograd.Tensor, label string) {
	s.Block()
	steps := s.Nest()
	steps.Owning, steps.NoGrad = true, true
	defer steps.Close()
	switch i := slices.IndexFunc(in.Tensors, (*autograd.Tensor).RequiresGrad); {
	case i >= 0:
		c.publish(report{refusal: fmt.Sprintf("tensor argument %d requires a gradient", i)})
		steps.NoGrad = s.NoGrad
		results = runEagerly(steps, fn.Body, in)
	case s.Recorder != nil:
		c.publish(report{refusal: "it was called inside another compiled function, which captured its ops"})
		results = runEagerly(steps, fn.Body, in)
	default:
		results, label = c.replayOrCapture(steps, fn, in)
	}
	for i, t := range results {
		results[i] = s.Alias(t)
	}
	return results, label
}

func runEagerly(s *autograd.Scope, body autograd.Callback, in Inputs) []*autograd.Tensor {
	user := s.ForUser()
	defer user.Close()
	args := aliasesOf(user, in.Tensors)
	defer passWritesOn(s, in.Tensors, args)()
	return slices.Clone(s.Own(body.Call(user, args)))
}

func (c *Compiled) replayOrCapture(s *autograd.Scope, fn Function, in Inputs) ([]*autograd.Tensor, string) {
	key := in.key()
	p, known := c.find(s, key+fn.State)
	if p == nil {
		r := newRecorder()
		defer r.releaseExternals()
		results, state, label := slices.Clone(r.capture(s, in, fn.Body)), fn.State, ""
		if fn.Captured != nil {
			if state, label = fn.Captured(); label == "" {
				return results, ""
			}
		}
		p = newProgram(key+state, r)
		p.label = label
		c.keep(s, p)
		return results, ""
	}
	if p.refusal == "" {
		results, refusal := p.replay(s, in, known)
		if refusal == "" {
			return results, p.label
		}
		c.keep(s, &program{key: p.key, report: report{refusal: refusal}})
	}
	return runEagerly(s, fn.Body, in), ""
}

// find returns the program for a key, if it is still good, with its externals and constants. The scope holds those.
func (c *Compiled) find(s *autograd.Scope, key string) (*program, map[*value]any) {
	c.lock.Lock()
	defer c.lock.Unlock()
	i := slices.IndexFunc(c.programs, func(p *program) bool { return p.key == key })
	if i < 0 || !c.programs[i].fitsExternals() {
		return nil, nil
	}
	p := c.programs[i]
	c.programs, c.report = append(slices.Delete(c.programs, i, i+1), p), p.report
	return p, c.constants.resolve(s, p)
}

// keep stores a program, and computes its constants now so that its first replay is like the rest.
func (c *Compiled) keep(s *autograd.Scope, p *program) {
	c.lock.Lock()
	defer c.lock.Unlock()
	c.report = p.report
	if i := slices.IndexFunc(c.programs, func(old *program) bool { return old.key == p.key }); i >= 0 {
		c.evict(i)
	} else if len(c.programs) == maxPrograms {
		c.evict(0)
	}
	c.programs = append(c.programs, p)
	c.constants.sweep(c.programs)
	c.constants.resolve(s, p)
}

func (c *Compiled) evict(i int) {
	c.programs[i].releaseExternals()
	c.programs = slices.Delete(c.programs, i, i+1)
}

func (c *Compiled) publish(r report) {
	c.lock.Lock()
	defer c.lock.Unlock()
	c.report = r
}

// Release frees the programs and the packed weights. The next call captures again.
func (c *Compiled) Release() {
	c.lock.Lock()
	defer c.lock.Unlock()
	for len(c.programs) > 0 {
		c.evict(0)
	}
	c.constants.sweep(nil)
}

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
