// Compiling

package api

import (
	"maps"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/compile"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// CompiledNew makes an empty set of programs, for one function.
func CompiledNew() (compiled Compiled) { return &compile.Compiled{} }

type callState struct {
	text, label   string
	train, strict bool
}

// CallStateNew describes what a call depends on besides its tensors: another text captures another program.
// With train the call is a whole training step. With strict it fails where it would run eagerly.
func CallStateNew(text string, train, strict bool) (state CallState) {
	return &callState{text: text, label: "program", train: train, strict: strict}
}

// CallStateRevise lets the body of a call change the text, by what it saw while it ran, and label its program.
// An empty label says not to keep the program.
func CallStateRevise(state CallState, text, label string) { state.text, state.label = text, label }

// Outcome is a call's results, and after a replay, the label of their program.
type Outcome struct {
	Results []Tensor
	Label   string
}

// CompiledCall replays a program, or runs the body on the inputs and captures one. The caches are those that the body uses.
func CompiledCall(scope Scope, compiled Compiled, body Callback, state CallState, inputs []Tensor, caches []KVCache) (outcome Outcome) {
	fn := compile.Function{
		Body: body, State: state.text, Train: state.train, Strict: state.strict,
		Captured: func() (string, string) { return state.text, state.label },
	}
	outcome.Results, outcome.Label = compiled.Call(scope, fn, compile.Inputs{Tensors: inputs, Caches: caches})
	return outcome
}

// OpCount says how often an op runs.
type OpCount struct {
	Op    string
	Times int
}

// CompiledOpCounts lists the ops of the last call's program, by name.
func CompiledOpCounts(compiled Compiled) (ops []OpCount) {
	counts := compiled.OpCounts()
	for _, op := range slices.Sorted(maps.Keys(counts)) {
		ops = append(ops, OpCount{op, counts[op]})
	}
	return ops
}

// CompiledExplain says what each pass did to the last call's program, or why that call ran eagerly.
func CompiledExplain(compiled Compiled) (text string) { return compiled.Explain() }

// CallCounts counts the captures, the calls that ran eagerly, and the compiled steps that were taken.
type CallCounts struct{ Captures, EagerCalls, StepsTaken int }

// CompiledCounts gives those counts.
func CompiledCounts(compiled Compiled) (counts CallCounts) {
	return CallCounts{compiled.Captures(), compiled.EagerCalls(), compiled.StepsTaken(friend.Key{})}
}

// CompiledForget frees the programs for a state's text that cannot come back. During a call it may leave them.
func CompiledForget(compiled Compiled, text string) { compiled.Forget(friend.Key{}, text) }

// TensorsMetadataDigest sums up the tensors' dtypes, shapes, layouts and devices, and which require a gradient,
// for a state's text. It holds in this process only.
func TensorsMetadataDigest(tensors []Tensor) (digest uint64) {
	return autograd.Internal(friend.Key{}).DigestOfMetadata(tensors)
}

// StepIsCapturing says whether this thread is capturing a training step.
func StepIsCapturing() (capturing bool) { return tap.IsCapturing() }

// StepRefuse says why the training step that this thread is capturing cannot be replayed.
func StepRefuse(reason string) { tap.Refuse(reason) }

// hostEffect is a callback without tensors, as a tap.Effect.
type hostEffect struct{ Callback }

func (e hostEffect) Run() { e.Call(handles.RootScope, nil) }

// StepRepeat runs a callback, and has each replay of the training step that this thread is capturing run it first.
func StepRepeat(callback Callback) {
	effect := hostEffect{callback}
	tap.Unheard(effect.Run)
	tap.Tell(func(l tap.Listener) {
		effect.Retain()
		l.Repeat(effect)
	})
}

// StepOnce says that the training step that this thread is capturing does what no later one will, such as making state.
func StepOnce() { tap.Tell(func(l tap.Listener) { l.Guard("once", func() bool { return false }) }) }

// StepGenerator makes a generator that a captured step may draw from, though it is made during the capture.
// The caller must seed it before each replay.
func StepGenerator(seed uint64) (generator Generator) {
	generator = &random.Generator{}
	generator.Rewind(random.Draw{Seed: seed})
	return generator
}

// heldCallback keeps a callback for as long as a program does.
type heldCallback struct{ Callback }

func (heldCallback) Run() {}

// StepInput gives the one tensor that a callback makes from the host's own values. Each replay of the training step
// that this thread is capturing calls it again, and it must keep its shape and dtype.
func StepInput(callback Callback) (input Tensor) {
	again := func() *dist.Value {
		made := callback.Call(handles.RootScope, nil)
		defer autograd.ReleaseAll(made)
		if len(made) != 1 || made[0] == nil {
			fault.Raise(fault.Value, "the callback must give one tensor")
		}
		return made[0].Value()
	}
	var first *dist.Value
	tap.Unheard(func() { first = again() })
	input = handles.RootScope.Wrap(first)
	tap.Tell(func(l tap.Listener) {
		callback.Retain()
		l.Repeat(heldCallback{callback})
		l.Made(first, input, again)
	})
	return input
}
