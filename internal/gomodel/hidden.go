package gomodel

import (
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
)

const hiddenWarning = "the field %s of %v has a layer or a parameter, but %s, so unless another field has it " +
	"too, it is not trained, saved, loaded or sharded with the module; %s, or tag it `mc:\"-\"`"

// hiddenField is one that a walk does not follow to its end, and whose type allows for a layer or a parameter.
type hiddenField struct {
	reflect.StructField
	reported atomic.Bool
}

func (f *hiddenField) warning(owner reflect.Type) string {
	if f.IsExported() {
		return fmt.Sprintf(hiddenWarning, f.Name, owner, "in a map whose keys are not strings", "give it string keys")
	}
	return fmt.Sprintf(hiddenWarning, f.Name, owner, "is not exported", "export it")
}

// contents returns what a type holds inside any pointers, slices and maps, and whether all their keys give names.
func contents(t reflect.Type) (inner reflect.Type, isNamed bool) {
	containers := []reflect.Kind{reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map}
	isNamed = true
	for seen := map[reflect.Type]bool{}; slices.Contains(containers, t.Kind()) && !seen[t]; t = t.Elem() {
		seen[t] = true
		isNamed = isNamed && (t.Kind() != reflect.Map || t.Key().Kind() == reflect.String)
	}
	return t, isNamed
}

// reportHidden warns, once for each field of a type, of layers and parameters that only hidden fields lead to.
func (w *Walker) reportHidden(found []Member) {
	var search *hiddenSearch
	for _, m := range found {
		if m.Tensor != nil {
			continue
		}
		for _, field := range w.hiddenFieldsOf(m.Struct.Type()) {
			if search == nil {
				search = w.newHiddenSearch(found)
			}
			if field.reported.Load() || !search.finds(m.Struct.FieldByIndex(field.Index), m.Struct.Type().PkgPath()) {
				continue
			}
			if field.reported.CompareAndSwap(false, true) {
				autograd.Default.Warn(field.warning(m.Struct.Type()))
			}
		}
	}
}

// isOurs reports whether the Go API declares a type.
func (w *Walker) isOurs(t reflect.Type) bool { return t.PkgPath() == w.Tensor.Elem().PkgPath() }

func (w *Walker) hiddenFieldsOf(t reflect.Type) []*hiddenField {
	known, ok := w.hidden.Load(t)
	if !ok {
		var fields []*hiddenField
		for field := range t.Fields() {
			if _, isNamed := contents(field.Type); isNamed && field.IsExported() {
				continue
			}
			if !isSkipped(field) && !w.isOurs(t) && w.mayHide(field.Type, t.PkgPath()) {
				fields = append(fields, &hiddenField{StructField: field})
			}
		}
		known, _ = w.hidden.LoadOrStore(t, fields)
	}
	return known.([]*hiddenField)
}

// mayHide reports whether a type can lead to a layer or a tensor. It follows the interfaces in the structs of
// one package only, so that no search reads a server's or a logger's memory, which other goroutines write.
func (w *Walker) mayHide(t reflect.Type, home string) bool {
	seen := map[reflect.Type]bool{}
	var leads func(t reflect.Type, atHome bool) bool
	leads = func(t reflect.Type, atHome bool) bool {
		switch {
		case t == w.Tensor || slices.Contains(w.Layers, t):
			return true
		case t.Kind() == reflect.Interface:
			return atHome
		case seen[t]:
			return false
		}
		seen[t] = true
		switch t.Kind() {
		case reflect.Pointer, reflect.Slice, reflect.Array, reflect.Map:
			return leads(t.Elem(), atHome)
		case reflect.Struct:
			for field := range t.Fields() {
				if !w.isOurs(t) && !isSkipped(field) && leads(field.Type, t.PkgPath() == home) {
					return true
				}
			}
		}
		return false
	}
	return leads(t, true)
}

// mostSearched bounds the values that one search reads, since a field may hold a whole data set.
const mostSearched = 1 << 12

type hiddenSearch struct {
	*Walker
	// seen starts with what the exported fields lead to.
	seen  map[Identity]bool
	steps int
}

func (w *Walker) newHiddenSearch(found []Member) *hiddenSearch {
	search := &hiddenSearch{Walker: w, seen: map[Identity]bool{}}
	for _, m := range found {
		if m.Tensor != nil {
			search.seen[Identity{kind: w.Tensor, address: unsafe.Pointer(m.Tensor)}] = true
		} else if m.Struct.CanAddr() {
			search.seen[IdentityOf(m.Struct.Addr())] = true
		}
	}
	return search
}

func (h *hiddenSearch) finds(field reflect.Value, home string) bool {
	h.steps = 0
	return h.reaches(field, home)
}

func (h *hiddenSearch) reaches(v reflect.Value, home string) bool {
	h.steps++
	if h.steps > mostSearched || !v.IsValid() {
		return false
	}
	switch v.Kind() {
	case reflect.Interface:
		return !v.IsNil() && h.mayHide(v.Elem().Type(), home) && h.reaches(v.Elem(), home)
	case reflect.Pointer:
		id := IdentityOf(v)
		if v.IsNil() || h.seen[id] {
			return false
		}
		h.seen[id] = true
		if v.Type() == h.Tensor {
			return isTrained((*autograd.Tensor)(id.address))
		}
		return h.reaches(v.Elem(), home)
	case reflect.Slice, reflect.Array:
		for i := range min(v.Len(), mostSearched) {
			if h.reaches(v.Index(i), home) {
				return true
			}
		}
	case reflect.Map:
		// Ranging over a map that another goroutine writes would end the program, so its type has to tell.
		return h.hasLayer(v.Type(), map[reflect.Type]bool{}) && v.Len() > 0
	case reflect.Struct:
		if slices.Contains(h.Layers, v.Type()) {
			return true
		}
		for field, value := range v.Fields() {
			if !isSkipped(field) && h.mayHide(field.Type, home) && h.reaches(value, home) {
				return true
			}
		}
	}
	return false
}

// hasLayer reports whether a type holds a built-in layer or an interface for layers, itself or in its exported fields.
func (w *Walker) hasLayer(t reflect.Type, seen map[reflect.Type]bool) bool {
	t, _ = contents(t)
	if t.Kind() == reflect.Interface {
		forward, ok := t.MethodByName("Forward")
		return ok && forward.Type.NumOut() > 0 && forward.Type.Out(0) == w.Tensor
	}
	if t.Kind() != reflect.Struct || seen[t] || w.isOurs(t) {
		return slices.Contains(w.Layers, t)
	}
	seen[t] = true
	for field := range t.Fields() {
		if field.IsExported() && !isSkipped(field) && w.hasLayer(field.Type, seen) {
			return true
		}
	}
	return false
}

// isTrained tells a parameter from a constant, such as a mask, and from a result that was kept.
func isTrained(t *autograd.Tensor) (trained bool) {
	_ = fault.Try(func() { trained = t.RequiresGrad() && t.IsLeaf() })
	return trained
}
