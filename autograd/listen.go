package autograd

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/recipe"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// Whatever makes a value here tells the thread's listener. A value that it has not heard of stops a capture.

func (t *Tensor) touch() {
	t.touchDry()
	if tap.Any() {
		t.tellTouched()
	}
}

func (t *Tensor) tellTouched() { tap.Tell(func(l tap.Listener) { l.Touched(t) }) }

func (t *Tensor) touchDry() {
	if log := dry.Current(); log != nil {
		log.Owner.(*dryRun).touch(t)
	}
}

func (t *Tensor) useGrad(replaced bool) {
	t.touchDry()
	tap.UsedGrad(t, replaced)
}

// constant returns t, whose value is the same in every call.
func constant(t *Tensor) *Tensor {
	if tap.Any() {
		tap.Tell(func(l tap.Listener) { l.Made(t.value, t, nil) })
	}
	return t
}

// described returns the frame's call as data, with the values of its tensors.
func (f *frame) described(op *Op) (*tap.Call, []*dist.Value) {
	call := &tap.Call{Op: op, Within: f.reporter.Op, Updates: len(f.updated), Confined: values.IsConfining()}
	var operands []*dist.Value
	for i, o := range f.call.Operands {
		if o.Value != nil {
			operands = append(operands, o.Value)
			call.Pins = append(call.Pins, uint8(f.states[i].pinned))
		}
	}
	next := tap.Operand(0)
	call.Args = settings.MapArgs(f.call.Args, func(a bridge.Arg) bridge.Arg {
		if _, ok := a.Object.(*Tensor); ok {
			a.Object = next
			next++
		}
		return a
	})
	return call, operands
}

func (f *frame) tellRan(op *Op, p *plan) {
	tap.Tell(func(l tap.Listener) {
		if p.Plan != nil && p.Out == nil {
			l.Refuse("the shape of the result of " + f.reporter.Op + " depends on the data")
		}
		call, operands := f.described(op)
		call.OnePass = p.onePass && p.work.Exchange == nil &&
			!slices.ContainsFunc(operands, func(v *dist.Value) bool { return !slices.Contains(f.runner.In, v) })
		call.FLOPs, call.Consumes = p.flops, f.target != nil
		if p.Plan != nil {
			call.ExchangeBytes = values.PriceOf(p.Plan)
		}
		l.Ran(call, operands, f.runner.Out)
	})
}

// tellExpanded refuses an expansion that looks at state which no tensor holds.
func (f *frame) tellExpanded() {
	if _, draws := f.call.Payload.(*random.Generator); f.call.Payload != nil && !draws {
		tap.Refuse(f.reporter.Op + " keeps state of its own")
	}
}

// logRecipes lets materialize repeat an op that ran on meta tensors outside autograd.
func (f *frame) logRecipes(op *Op) {
	if f.node != nil || f.call.Payload != nil {
		return
	}
	call, operands := f.described(op)
	recipes := make([]*recipe.Recipe, len(operands))
	for i, v := range operands {
		recipes[i] = values.Recipe(v)
	}
	for slot, v := range f.runner.Out {
		values.SetRecipe(v, recipe.New(v.Spec.DType, v.Spec.Shape, call, slot, recipes...))
	}
}

// ownCopy is how a program holds a copy that was made outside an op.
var ownCopy = &Op{
	Name: "own_copy", Params: []bridge.Param{inputParam},
	Define: func(d *Def) {
		d.Exchange(func(r *dist.Runner) { r.Out = append(r.Out, r.In[0].Clone(&r.Stream)) })
	},
}

func cloned(s *tensor.Stream, v *dist.Value) *dist.Value {
	clone := v.Clone(s)
	if tap.Any() {
		call := &tap.Call{
			Op: ownCopy, Args: []bridge.Arg{{Object: tap.Operand(0)}}, Pins: []uint8{0}, Confined: values.IsConfining(),
		}
		tap.Tell(func(l tap.Listener) { l.Ran(call, []*dist.Value{v}, []*dist.Value{clone}) })
	}
	return clone
}

func owned(s *tensor.Stream, v *dist.Value) *dist.Value {
	if v.IsBorrowed() {
		return cloned(s, v)
	}
	return v.Retain()
}

// conversion is how a program holds what the casting layer did to one operand, so that a replay is traced alike.
var conversion = &Op{Name: "convert", Params: []bridge.Param{
	inputParam, bridge.Param{Name: "mesh", Kind: bridge.KindMesh}.Or(nil), {Name: "device", Kind: bridge.KindInt},
	{Name: "argument", Kind: bridge.KindString}, {Name: "quiet", Kind: bridge.KindBool},
	{Name: "policy", Kind: bridge.KindInt},
}}

func init() {
	conversion.Define = func(d *Def) {
		spec, device := dist.DenseSpec(tensor.Bool, tensor.Shape{1}), tensor.Device(d.Int("device"))
		if mesh, ok := d.Attr("mesh").Object.(*dist.Mesh); ok {
			spec = spec.ReplicatedOn(mesh)
		}
		names := []string{"another argument", d.Attr("argument").Object.(string)}
		quiet, policy := d.Bool("quiet"), bridge.Policy(d.Int("policy"))
		d.Expand(func(c *Call) *Tensor {
			asCaptured := c.Settings
			asCaptured.Quiet, asCaptured.Policy = quiet, policy
			c.workOn(device)
			return c.ConvertAll(&asCaptured, c.within, names, []*Tensor{c.Uniform(spec, 0), c.Tensor(0)})[1]
		})
	}
}

// Warns reports whether a captured call is a conversion that the user asked to hear of.
func (machinery) Warns(op *Op, args []bridge.Arg) bool {
	return op == conversion && bridge.Policy(args[len(args)-1].Scalar.Int()) != bridge.PolicyAuto
}

// convert is bridge.Convert, heard by the thread's listener.
func convert(s *bridge.Settings, op string, operands []bridge.Operand) *dist.Mesh {
	if !tap.Any() {
		return bridge.Convert(s, op, operands)
	}
	before := make([]*dist.Value, len(operands))
	for i, o := range operands {
		before[i] = o.Value
	}
	mesh := bridge.Convert(s, op, operands)
	for i, o := range operands {
		if o.Value == before[i] {
			continue
		}
		operand := bridge.Arg{Object: tap.Operand(0)}
		args := bridge.PackAll([]any{operand, mesh, int(o.Value.Device()), o.Label(), s.Quiet, s.Policy})
		call := &tap.Call{Op: conversion, Args: args, Pins: []uint8{0}, Within: op, Confined: values.IsConfining()}
		tap.Tell(func(l tap.Listener) { l.Ran(call, before[i:i+1], []*dist.Value{o.Value}) })
	}
	return mesh
}
