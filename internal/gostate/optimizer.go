package gostate

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/optim"
)

// Go's options name the algorithm whose weight decay a group follows, where PyTorch's have a bool.
const decayAsKey, decoupledKey = "decay_as", "decoupled_weight_decay"

// isOptional reports whether a field is stored only if it is set, since earlier checkpoints lack it.
func isOptional(holder reflect.Type, field reflect.StructField) bool {
	return holder == reflect.TypeFor[optim.Options]() && fieldKey(field) == decayAsKey
}

// optimizerState has the form of Python's state dict, so that either language resumes the other's run.
func optimizerState(o *optim.Optimizer) map[string]any {
	var groups []map[string]any
	for _, options := range o.Options() {
		group := map[string]any{"params": []int{}}
		for field, value := range reflect.ValueOf(options).Fields() {
			group[fieldKey(field)] = value.Interface()
		}
		delete(group, decayAsKey)
		if o.Algorithm() != optim.SGD {
			group[decoupledKey] = decayOf(o, options) == optim.AdamW
		}
		groups = append(groups, group)
	}
	tensors := map[int]map[string]*ownTensor{}
	for _, e := range o.State(autograd.Default) {
		if tensors[e.Index] == nil {
			tensors[e.Index] = map[string]*ownTensor{}
			groups[e.Group]["params"] = append(groups[e.Group]["params"].([]int), e.Index)
		}
		tensors[e.Index][e.Key] = (*ownTensor)(e.Tensor)
	}
	return map[string]any{"state": tensors, "param_groups": groups}
}

func (f *filler) fillOptimizer(at string, saved *checkpoint.Node, o *optim.Optimizer) {
	type group struct{ Params []int }
	ours := optimizerState(o)["param_groups"].([]map[string]any)
	theirs := f.fill(at, saved, reflect.ValueOf([]group{})).Interface().([]group)
	sameSize := func(a map[string]any, b group) bool { return len(a["params"].([]int)) == len(b.Params) }
	if !slices.EqualFunc(ours, theirs, sameSize) {
		fault.Raise(fault.Checkpoint, "%s must have as many groups, of the same sizes, as the checkpoint's %v",
			at, theirs)
	}
	// Python saves only the options that its algorithm uses.
	lenient := filler{types: f.types, partial: true}
	options := lenient.fill(at, saved, reflect.ValueOf(o.Options())).Interface().([]optim.Options)
	for i, group := range saved.Items {
		if item := group.Item(decoupledKey); item != nil {
			followDecay(o, &options[i], f.fill(at+"."+decoupledKey, item, reflect.ValueOf(false)).Bool())
		}
	}
	o.CheckOptions(options)
	f.writes = append(f.writes, func() { o.SetOptions(autograd.Default, options) })
}

func decayOf(o *optim.Optimizer, group optim.Options) optim.Algorithm {
	return cmp.Or(group.DecayAs, o.Algorithm())
}

// followDecay gives a group the kind of decay that it was saved with. As in PyTorch, AdamW does not give up its own.
func followDecay(o *optim.Optimizer, group *optim.Options, decoupled bool) {
	saved, own := optim.Adam, decayOf(o, *group)
	if decoupled {
		saved = optim.AdamW
	}
	if own == saved || own == optim.SGD {
		return
	}
	if decoupled || o.Algorithm() == optim.Adam {
		group.DecayAs = saved
	}
	const warning = "LoadState: the state is %s's, but the group was %s's; its weights now decay as in %s"
	autograd.Default.Warn(fmt.Sprintf(warning, saved, own, decayOf(o, *group)))
}
