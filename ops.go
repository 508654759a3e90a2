package meshcast

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/op/ref"
	_ "github.com/meshcast/meshcast/ops" // Registers the built-in ops.
)

// Operand is a *Tensor, a bool, or a number of any Go type. A number never widens a tensor's dtype.
type Operand = any

// Option sets an optional argument of an op. Each op's comment lists those that it takes.
type Option struct {
	name  string
	value any
}

// oneOrMany lets one option serve ops that take an axis and ops that take several.
func oneOrMany(values []int) any {
	if len(values) == 1 {
		return values[0]
	}
	return values
}

func pack(value any) bridge.Arg {
	switch v := value.(type) {
	case *Tensor:
		if v == nil {
			return bridge.Arg{}
		}
		return bridge.Arg{Object: v.inner()}
	case []*Tensor:
		return bridge.Pack(toInner(v))
	case *Generator:
		return bridge.Pack(v.inner())
	default:
		return bridge.Pack(value)
	}
}

// bind lays out an op's required arguments and its options by position.
func bind(op *autograd.Op, options []Option, required ...any) []bridge.Arg {
	args := make([]bridge.Arg, len(op.Params))
	for i, p := range op.Params {
		args[i] = p.Default
		if !p.Optional {
			args[i], required = pack(required[0]), required[1:]
		}
	}
	signature := op.Signature()
	for _, option := range options {
		i := signature.Find(option.name)
		if i < 0 || !op.Params[i].Optional {
			panic(&Error{Kind: fault.Type, Op: op.Name, Message: "takes no option " + option.name})
		}
		args[i] = pack(option.value)
	}
	return args
}

// nameApart is deferred by an op that shares its name in Python, but has its own in Go.
func nameApart(op *autograd.Op) {
	if r := recover(); r != nil {
		if e, ok := r.(*Error); ok && e.Op == op.Called {
			e.Op = op.Name
		}
		panic(r)
	}
}

func applyAll(op *autograd.Op, options []Option, required ...any) []*Tensor {
	if op.Called != "" {
		defer nameApart(op)
	}
	args := bind(op, options, required...)
	return fromInner(autograd.ScopeOf(args).Apply(nil, op, args))
}

func apply(op *autograd.Op, options []Option, required ...any) *Tensor {
	if slices.ContainsFunc(options, Option.places) {
		return create(op, options, required)
	}
	if op.Called != "" {
		defer nameApart(op)
	}
	args := bind(op, options, required...)
	var results [1]*autograd.Tensor
	return (*Tensor)(autograd.ScopeOf(args).Apply(results[:0], op, args)[0])
}

// tape is what autograd offers to the project's other packages.
var tape = autograd.Internal(friend.Key{})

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
	placed := steps.FromFunction(creator{op: op, args: args}, true, bridge.Pack(on.mesh), bridge.Pack(on.placements))
	return (*Tensor)(s.Wrap(placed.Value()))
}

const deviceOption = "OnDevice"

// OnDevice has a creator, such as [Zeros] or [Randn], make its result on a device.
func OnDevice(device Device) Option { return Option{deviceOption, device} }

func scopeOf(tensors ...*Tensor) *autograd.Scope {
	return autograd.ScopeOf([]bridge.Arg{pack(tensors)})
}

// callback adapts a function of public tensors.
func callback(f func([]*Tensor) []*Tensor) autograd.Func {
	return func(args []*autograd.Tensor) []*autograd.Tensor { return toInner(f(fromInner(args))) }
}

func numberedInputs(count int) []string {
	names := make([]string, count)
	for i := range names {
		names[i] = fmt.Sprintf("inputs[%d]", i)
	}
	return names
}

func (t *Tensor) write(op *autograd.Op, operand Operand) *Tensor {
	args := bind(op, nil, t, operand)
	autograd.ScopeOf(args).ApplyInPlace(op, args)
	return t
}

// AddInPlace is t += x. Like every write, it changes no other tensor, keeps t's
// shape, dtype and layout, is differentiable, and returns t.
func (t *Tensor) AddInPlace(x Operand) *Tensor { return t.write(ref.Add, x) }

// SubInPlace is t -= x.
func (t *Tensor) SubInPlace(x Operand) *Tensor { return t.write(ref.Subtract, x) }

// MulInPlace is t *= x.
func (t *Tensor) MulInPlace(x Operand) *Tensor { return t.write(ref.Multiply, x) }

// DivInPlace is t /= x.
func (t *Tensor) DivInPlace(x Operand) *Tensor { return t.write(ref.Divide, x) }

// SqueezeInPlace gives t the shape and layout of [Tensor.Squeeze], and returns t. Options: [WithAxis].
func (t *Tensor) SqueezeInPlace(options ...Option) *Tensor {
	args := bind(ref.Squeeze, options, t)
	autograd.ScopeOf(args).ApplyInPlace(ref.Squeeze, args)
	return t
}

// UnsqueezeInPlace gives t a new axis of length 1 at that position, and returns t.
func (t *Tensor) UnsqueezeInPlace(axis int) *Tensor {
	args := bind(ref.ExpandDims, []Option{WithAxis(axis)}, t)
	autograd.ScopeOf(args).ApplyInPlace(ref.ExpandDims, args)
	return t
}

// CopyFrom gives t the values of src, broadcast and cast.
func (t *Tensor) CopyFrom(src Operand) *Tensor { return t.write(ref.Copy, src) }

// Update is CopyFrom without gradients, which is how a weight takes its next value.
func (t *Tensor) Update(src Operand) *Tensor {
	op := ref.Copy
	args := bind(op, nil, t, src)
	s := autograd.ScopeOf(args).Nest()
	s.NoGrad = true
	s.ApplyInPlace(op, args)
	return t
}
