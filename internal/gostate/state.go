// Package gostate saves Go values in a checkpoint, and loads them back with the types that they have.
package gostate

import (
	"reflect"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/gomodel"
)

// Types tells the Go API's objects from plain values, since that package imports this one.
type Types struct {
	Models *gomodel.Walker
	// These are pointers to types that are defined as random.Generator and optim.Optimizer.
	Generator, Optimizer reflect.Type
	// Layer is an interface. A pointer that implements it is a module even if it leads to no tensor.
	Layer reflect.Type
}

// isModule reports whether a pointer leads to a struct that has tensors, or is a layer.
func (t *Types) isModule(p reflect.Value) bool {
	return p.Elem().Kind() == reflect.Struct && (p.Type().Implements(t.Layer) || len(t.Models.Named(p.Interface())) > 0)
}

// Save writes a checkpoint of the state.
func (t *Types) Save(s *autograd.Scope, state map[string]any, path string) {
	checkpoint.SaveState(s, t.describe(state), path)
}

// Load fills the state in place. If it fails on any process, it changes nothing on all.
func (t *Types) Load(state map[string]any, path string, random checkpoint.Random) {
	loaded := checkpoint.LoadState(autograd.Default, t.describe(state), path, random)
	defer loaded.Release()
	f := filler{types: t, filled: map[uintptr]bool{}}
	problem := ""
	if err := fault.Try(func() { f.fill("state", loaded.Root, reflect.ValueOf(state)) }); err != nil {
		problem = err.Error()
	}
	checkpoint.Confirm(autograd.Default, path, problem)
	loaded.Place(true)
	for _, write := range f.writes {
		write()
	}
}
