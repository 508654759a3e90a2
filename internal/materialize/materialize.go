// Package materialize builds meta tensors for real, from their recipes. A process makes only its own shards.
package materialize

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/recipe"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

var (
	values   = dist.Internal(friend.Key{})
	settings = bridge.Internal(friend.Key{})
	tape     = autograd.Internal(friend.Key{})
)

// DeviceFor returns where a tensor goes that is given real values: where it is, or if that is meta, the default.
func DeviceFor(s *autograd.Scope, t *autograd.Tensor) tensor.Device {
	for _, device := range []tensor.Device{t.Device(), s.Device} {
		if device != tensor.Meta {
			return device
		}
	}
	return tensor.CPU
}

// Check raises an error unless Build can build t.
func Check(name string, t *autograd.Tensor) {
	v := t.Value()
	defer v.Release()
	values.RaiseIfLost(v)
	if v.Device() == tensor.Meta && values.Recipe(v) == nil {
		fault.Raise(fault.Device,
			"%s has no values to build: it was moved to meta, computed under autograd, by an optimizer or a "+
				"custom op, or in more than %d steps; load weights into it", name, recipe.Deepest)
	}
}

// Build returns the value that the meta tensor t stands for, in t's layout. The caller holds it.
func Build(s *autograd.Scope, name string, t *autograd.Tensor, device tensor.Device) *dist.Value {
	Check(name, t)
	v := t.Value()
	defer v.Release()
	// The CPU builds for every device: normal draws are then exactly its own, and nothing has to be compiled.
	b := &builder{Scope: s.Nest(), uses: map[*recipe.Recipe]int{}, shared: map[built]*autograd.Tensor{}}
	b.NoGrad, b.Quiet, b.Creation = true, true, nil
	tape.WorkOn(b.Scope, tensor.CPU)
	defer b.release()
	b.count(values.Recipe(v))
	result := b.build(values.Recipe(v), v.Spec.Mesh, v.Spec.Placements.Reduced())
	result = replaced(result, tape.MoveTo(b.Scope, result, device))
	defer result.Release()
	// Otherwise the temporaries of many tensors would wait together.
	b.Sync()
	return result.Value()
}

type builder struct {
	*autograd.Scope
	// uses counts the readers of each recipe, and shared keeps the results that have several.
	uses   map[*recipe.Recipe]int
	shared map[built]*autograd.Tensor
}

type built struct {
	*recipe.Recipe
	placements string
}

func (b *builder) release() {
	for _, t := range b.shared {
		t.Release()
	}
}

func (b *builder) count(r *recipe.Recipe) {
	b.uses[r]++
	if b.uses[r] == 1 {
		for _, operand := range r.Operands {
			b.count(operand)
		}
	}
}

// build returns a recipe's value in a layout. The caller holds it.
func (b *builder) build(r *recipe.Recipe, mesh *dist.Mesh, placements dist.Placements) *autograd.Tensor {
	key, want := built{r, fmt.Sprint(placements)}, dist.DenseSpec(r.DType, r.Shape).On(mesh, placements)
	if t := b.shared[key]; t != nil {
		return b.Alias(t)
	}
	var t *autograd.Tensor
	switch step := r.Step.(type) {
	case tensor.Scalar:
		t = b.Wrap(values.Uniform(want, step, tensor.CPU))
	case *dist.Value:
		t = b.Wrap(step.Retain())
	default:
		t = b.run(r, step.(*tap.Call), want)
	}
	if !t.Spec().SameLayout(want) {
		// The copy keeps a shard from holding on to the whole that it was cut from.
		t = replaced(t, b.MoveLike(t, want))
		t = replaced(t, tape.Copy(b.Scope, t))
	}
	t = replaced(t, tape.MoveTo(b.Scope, t, tensor.CPU))
	if b.uses[r] > 1 {
		b.shared[key] = b.Alias(t)
	}
	return t
}

func replaced(old, next *autograd.Tensor) *autograd.Tensor {
	if next != old {
		old.Release()
	}
	return next
}

// run builds the operands in the layouts from which the op gives the wanted one with nothing moved, where it has such.
func (b *builder) run(r *recipe.Recipe, call *tap.Call, want *dist.Spec) *autograd.Tensor {
	op, layouts := call.Op.(*autograd.Op), make([]dist.Placements, len(r.Operands))
	operands := make([]*autograd.Tensor, len(r.Operands))
	defer func() { autograd.ReleaseAll(operands) }()
	args := func() []bridge.Arg {
		return settings.MapArgs(call.Args, func(a bridge.Arg) bridge.Arg {
			if i, ok := a.Object.(tap.Operand); ok {
				a.Object = operands[i]
			}
			return a
		})
	}
	if want.IsDist() {
		for i, operand := range r.Operands {
			operands[i] = b.Uniform(dist.DenseSpec(operand.DType, operand.Shape).ReplicatedOn(want.Mesh), 0)
		}
		layouts = operandLayouts(tape.Rule(op, args(), want.Mesh), len(operands), r.Slot, want.Placements)
	}
	for i, operand := range r.Operands {
		operands[i] = replaced(operands[i], b.build(operand, want.Mesh, layouts[i]))
	}
	results := b.Apply(nil, op, args())
	defer autograd.ReleaseAll(results)
	return results[r.Slot].Retain()
}

func operandLayouts(rule []dist.Signature, operands, slot int, want dist.Placements) []dist.Placements {
	layouts := make([]dist.Placements, operands)
	for _, placement := range want {
		chosen := slices.IndexFunc(rule, func(s dist.Signature) bool {
			return placement.IsShard() && s.Out[slot] == placement && !slices.Contains(s.In, dist.Partial())
		})
		for i := range layouts {
			layouts[i] = append(layouts[i], dist.Replicate())
			if chosen >= 0 {
				layouts[i][len(layouts[i])-1] = rule[chosen].In[i]
			}
		}
	}
	return layouts
}
