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

const hiddenWarning = "the field %s of %v has a layer or a parameter, but is not exported, so it is not " +
	"trained, saved, loaded or sharded with the module; export it, or tag it `mc:\"-\"`"

// unexportedField is one whose type allows for a layer or a parameter.
type unexportedField struct {
	reflect.StructField
	reported atomic.Bool
}

// reportHidden warns, once for each field of a type, of layers and parameters that only unexported fields lead to.
func (w *Walker) reportHidden(found []Member) {
	var search *hiddenSearch
	for _, m := range found {
		if m.Tensor != nil {
			continue
		}
		for _, field := range w.unexportedFieldsOf(m.Struct.Type()) {
			if search == nil {
				search = w.newHiddenSearch(found)
			}
			if field.reported.Load() || !search.finds(m.Struct.FieldByIndex(field.Index), m.Struct.Type().PkgPath()) {
				continue
			}
			if field.reported.CompareAndSwap(false, true) {
				autograd.Default.Warn(fmt.Sprintf(hiddenWarning, field.Name, m.Struct.Type()))
			}
		}
	}
}

// isOurs reports whether the Go API declares a type.
func (w *Walker) isOurs(t reflect.Type) bool { return t.PkgPath() == w.Tensor.Elem().PkgPath() }

func (w *Walker) unexportedFieldsOf(t reflect.Type) []*unexportedField {
	known, ok := w.unexported.Load(t)
	if !ok {
		var fields []*unexportedField
		for field := range t.Fields() {
			if !field.IsExported() && !isSkipped(field) && !w.isOurs(t) && w.mayHide(field.Type, t.PkgPath()) {
				fields = append(fields, &unexportedField{StructField: field})
			}
		}
		known, _ = w.unexported.LoadOrStore(t, fields)
	}
	return known.([]*unexportedField)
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
		element := v.Type().Elem()
		if element.Kind() == reflect.Pointer {
			element = element.Elem()
		}
		return slices.Contains(h.Layers, element) && v.Len() > 0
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

// isTrained tells a parameter from a constant, such as a mask, and from a result that was kept.
func isTrained(t *autograd.Tensor) (trained bool) {
	_ = fault.Try(func() { trained = t.RequiresGrad() && t.IsLeaf() })
	return trained
}
