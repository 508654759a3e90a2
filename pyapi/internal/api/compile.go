package api

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/compile"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/kvcache"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

func compiledOf(id int64) *compile.Compiled {
	return handles.Get[*compile.Compiled](id, "a compiled function")
}

func cacheOf(id int64) *kvcache.Cache { return handles.Get[*kvcache.Cache](id, "a KVCache") }

// NewCompiled returns the id of an empty set of programs.
func NewCompiled() (compiled int64, err error) { return handles.Add(&compile.Compiled{}), nil }

// callState is what the host says that a call depends on, besides its tensors.
type callState struct {
	text, label   string
	train, strict bool
}

// NewCallState returns the id of the state for one CallCompiled.
func NewCallState(text string, train, strict bool) (state int64, err error) {
	return handles.Add(&callState{text: text, train: train, strict: strict}), nil
}

// SetCallState lets the body of a call revise the state, by what it saw while it ran, and label its program.
func SetCallState(state int64, text, label string) (ok bool, err error) {
	defer guard(&err)
	current := handles.Get[*callState](state, "a call's state")
	current.text, current.label = text, label
	return true, nil
}

// CallCompiled returns the ids of the Results, and after a replay, the Label of their program.
func CallCompiled(scope, compiled, body, state int64, tensors, caches string) (outcome string, err error) {
	defer guard(&err)
	in, current := compile.Inputs{}, handles.Get[*callState](state, "a call's state")
	for _, id := range decode[[]handles.ID](tensors) {
		in.Tensors = append(in.Tensors, handles.Tensor(id))
	}
	for _, id := range decode[[]handles.ID](caches) {
		in.Caches = append(in.Caches, cacheOf(id))
	}
	fn := compile.Function{
		Body: requiredCallback(body), State: current.text, Train: current.train, Strict: current.strict,
		Captured: func() (string, string) { return current.text, current.label },
	}
	results, label := compiledOf(compiled).Call(handles.Scope(scope), fn, in)
	return encode(map[string]any{"Results": handles.AddTensors(results), "Label": label}), nil
}

// CompiledOpCounts returns how often each op runs in the last call's program.
func CompiledOpCounts(compiled int64) (counts string, err error) {
	defer guard(&err)
	return encode(compiledOf(compiled).OpCounts()), nil
}

// ExplainCompiled says how the last call ran.
func ExplainCompiled(compiled int64) (text string, err error) {
	defer guard(&err)
	return compiledOf(compiled).Explain(), nil
}

// CompiledCounts returns the numbers of captures, of eager calls, and of compiled steps that were taken.
func CompiledCounts(compiled int64) (counts string, err error) {
	defer guard(&err)
	c := compiledOf(compiled)
	return encode([]int{c.Captures(), c.EagerCalls(), c.StepsTaken(friend.Key{})}), nil
}

// IsCapturingStep reports whether this thread is capturing a training step.
func IsCapturingStep() (capturing bool, err error) { return tap.IsCapturing(), nil }

// RefuseStep says why the training step that this thread is capturing cannot be replayed.
func RefuseStep(reason string) (ok bool, err error) {
	defer guard(&err)
	tap.Refuse(reason)
	return true, nil
}

// hostEffect is a callback without tensors, as a tap.Effect.
type hostEffect struct{ autograd.Callback }

func (e hostEffect) Run() { e.Call(handles.RootScope, nil) }

// RepeatInReplays runs a callback, and has each replay of the training step that this thread is capturing run it too.
func RepeatInReplays(callback int64) (ok bool, err error) {
	defer guard(&err)
	effect := hostEffect{requiredCallback(callback)}
	tap.Unheard(effect.Run)
	tap.Tell(func(l tap.Listener) {
		effect.Retain()
		l.Repeat(effect)
	})
	return true, nil
}

// NewKVCache returns the id of an empty cache.
func NewKVCache() (cache int64, err error) { return handles.Add(&kvcache.Cache{}), nil }

// KVCacheLength returns the number of tokens in a cache.
func KVCacheLength(scope, cache int64) (length int64, err error) {
	defer guard(&err)
	return int64(cacheOf(cache).Len(handles.Scope(scope))), nil
}

// TruncateKVCache keeps only the first tokens of a cache.
func TruncateKVCache(scope, cache, length int64) (ok bool, err error) {
	defer guard(&err)
	cacheOf(cache).Truncate(handles.Scope(scope), int(length))
	return true, nil
}

// KVCachePositions takes a count and a limit, and returns the id of the next tokens' positions.
func KVCachePositions(scope, cache int64, args string) (positions int64, err error) {
	defer guard(&err)
	given := decodeArgs(args)
	return handles.Add(cacheOf(cache).Positions(handles.Scope(scope), given[0], given[1])), nil
}

// AttendToKVCache takes queries, keys, values and a scale, and returns the id of the result.
func AttendToKVCache(scope, cache int64, args string) (result int64, err error) {
	defer guard(&err)
	given := decodeArgs(args)
	return handles.Add(cacheOf(cache).Attend(handles.Scope(scope), given[0], given[1], given[2], given[3])), nil
}
