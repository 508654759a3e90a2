package optim

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/launch"
)

// own is the algorithm of an optimizer whose user writes the update from ops, and keeps the state.
// Its Step only brings each gradient to the layout of that state.
const own Algorithm = "Optimizer"

// NewOwn returns an optimizer with that algorithm.
func (machinery) NewOwn() *Optimizer {
	return &Optimizer{algorithm: own, byTensor: map[*autograd.Tensor]*slot{}}
}

// Adopt makes t a part of the state of the parameter at a position.
// If it has the parameter's shape, it moves to the state's layout.
func (machinery) Adopt(s *autograd.Scope, o *Optimizer, position int, t *autograd.Tensor) {
	s, leave := o.enter(s, "state")
	defer leave()
	if position < 0 || position >= len(o.slots) {
		fault.Raise(fault.Index, "the optimizer has %d parameters, so none is at %d", len(o.slots), position)
	}
	slot := o.slots[position]
	if layout := o.stateLayout(slot); layout.Shape.Equal(t.Spec().Shape) {
		s.Relocate("", t, t.Spec().On(layout.Mesh, layout.Placements))
	}
	t.MarkOptimized(autograd.Optimized{Parameter: slot.parameter, Movable: o.stage != nil && o.stage.BalancedSaveLoad})
}

// readyGradients sums each pending gradient once, and raises any fault that has spoiled one.
func (o *Optimizer) readyGradients(s *autograd.Scope, op string) {
	var meshes []*dist.Mesh
	for _, slot := range o.withGrads() {
		layout, g := o.stateLayout(slot), s.Own([]*autograd.Tensor{slot.parameter.Grad()})[0]
		if !g.Spec().SameLayout(layout) {
			g.Replace(s.MoveLike(g, layout).Value())
		}
		if !slices.ContainsFunc(meshes, layout.Mesh.Equal) {
			meshes = append(meshes, layout.Mesh)
		}
	}
	launch.BeforeUpdate(&s.Settings, op, meshes, func() int {
		for _, slot := range o.withGrads() {
			tape.RaiseIfSpoiled(s.Own([]*autograd.Tensor{slot.parameter.Grad()})[0])
		}
		return 0
	})
}
