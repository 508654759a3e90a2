package meshcast

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
)

const onOption = "On"

type layout struct {
	mesh       *Mesh
	placements []Placement
}

// On has a creator, such as [Zeros] or [Randn], place its result on a mesh. It builds only this process's shards.
func On(mesh *Mesh, placements ...Placement) Option {
	return Option{onOption, layout{mesh, placements}}
}

// creator is a call of a built-in op, as a callback.
type creator struct {
	autograd.Func
	op   *autograd.Op
	args []bridge.Arg
}

func (c creator) Call(s *autograd.Scope, _ []*autograd.Tensor) []*autograd.Tensor {
	return s.Apply(nil, c.op, c.args)
}

func (o Option) places() bool { return o.name == onOption || o.name == deviceOption }

// create runs a creator with the options that say where its result goes.
func create(op *autograd.Op, options []Option, required []any) *Tensor {
	args := bind(op, slices.DeleteFunc(slices.Clone(options), Option.places), required...)
	s := autograd.ScopeOf(args)
	steps := s.Nest()
	steps.Owning = true
	defer steps.Close()
	var on *layout
	for _, option := range options {
		if option.places() && !op.Creates {
			panic(&Error{Kind: fault.Type, Op: op.Name, Message: "takes no option " + option.name})
		}
		switch value := option.value.(type) {
		case layout:
			on = &value
		case Device:
			steps.Device = value
			if like, ok := args[0].Object.(*autograd.Tensor); ok {
				args[0].Object = tape.Template(steps, like, value)
			}
		}
	}
	if on == nil {
		return (*Tensor)(s.Alias(steps.Apply(nil, op, args)[0]))
	}
	return (*Tensor)(s.Wrap(steps.FromFunction(creator{op: op, args: args}, true, bridge.Pack(on.mesh), bridge.Pack(on.placements)).Value()))
}

// FromLocal returns the tensor whose pieces are the given dense ones, by rank. A process uses those of its
// own ranks. Pieces that break the chunk rule, and replicas that differ, are refused. Gradients flow through it.
func FromLocal(shards map[int]*Tensor, mesh *Mesh, placements ...Placement) *Tensor {
	pieces, all := map[int]*autograd.Tensor{}, []*Tensor{}
	for rank, t := range shards {
		pieces[rank], all = t.inner(), append(all, t)
	}
	return (*Tensor)(scopeOf(all...).FromLocal(pieces, bridge.Pack(mesh), bridge.Pack(placements), nil))
}

// LocalMap is a function on each rank's dense pieces. Pending sums are reduced first. Fn must not
// close over a tensor that requires a gradient, nor draw from the default generator.
type LocalMap struct {
	Fn func(pieces []*Tensor) []*Tensor
	// In, if set, has for each input the placements that it is given first, or nil.
	In [][]Placement
	// Out has the placements of each result.
	Out [][]Placement
}

// Apply runs Fn once for each of this process's ranks, and returns the tensors that its results are pieces of.
func (m LocalMap) Apply(inputs ...*Tensor) []*Tensor {
	if m.Fn == nil {
		panic(&Error{Kind: fault.Type, Op: "local_map", Message: "Fn must be set"})
	}
	in := make([]bridge.Arg, len(m.In))
	for i, placements := range m.In {
		if placements != nil {
			in[i] = bridge.Pack(placements)
		}
	}
	mapped := autograd.LocalMap{Fn: callback(m.Fn), Inputs: numberedInputs(len(inputs)), In: in, Out: bridge.Pack(m.Out).Entries()}
	return fromInner(scopeOf(inputs...).ApplyLocalMap(mapped, toInner(inputs)))
}

// Recompute returns fn's results, and keeps only its inputs for backward, which runs fn again. The default
// generator is wound back for that, so no other goroutine may draw from it meanwhile.
func Recompute(fn func(inputs []*Tensor) []*Tensor, inputs ...*Tensor) []*Tensor {
	if fn == nil {
		panic(&Error{Kind: fault.Type, Op: "recompute", Message: "fn must not be nil"})
	}
	return fromInner(scopeOf(inputs...).Recompute(callback(fn), toInner(inputs)))
}
