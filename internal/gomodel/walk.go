// Package gomodel reads a model that is a Go struct: it finds the tensors and the structs in it, and names them.
package gomodel

import (
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/nn"
)

// Walker walks models. It is told the Go API's types, since that package imports this one.
type Walker struct {
	// Tensor is a pointer to a type that is defined as autograd.Tensor.
	Tensor reflect.Type
	// Layers are the built-in layers' structs.
	Layers []reflect.Type
	// hidden has a []*hiddenField for each struct type that a model has had.
	hidden sync.Map
}

// Member is a tensor or a struct in a model, with its dotted name.
type Member struct {
	Name string
	// Tensor is nil for a struct.
	Tensor   *autograd.Tensor
	IsBuffer bool
	Struct   reflect.Value
}

// IsParameter reports whether m is a tensor that is not a buffer.
func (m Member) IsParameter() bool { return m.Tensor != nil && !m.IsBuffer }

// Pointer returns the address of a struct, or nil.
func (m Member) Pointer() any {
	if !m.Struct.CanAddr() {
		return nil
	}
	return m.Struct.Addr().Interface()
}

// Members lists the model and all that its exported fields lead to, in field order.
func (w *Walker) Members(model any) []Member {
	v := reflect.ValueOf(model)
	if v.Kind() != reflect.Pointer || v.IsNil() {
		fault.Raise(fault.Type, "the module must be a pointer to a struct, got %T", model)
	}
	found := w.walk(nil, "", v, false, nil)
	w.reportHidden(found)
	return found
}

// Named lists the model's parameters and buffers, a tied one under each name.
func (w *Walker) Named(model any) (named []nn.Named) {
	for _, m := range w.Members(model) {
		if m.Tensor != nil {
			named = append(named, nn.Named{Name: m.Name, Tensor: m.Tensor})
		}
	}
	return named
}

// Tensors is Named without the names.
func (w *Walker) Tensors(model any) (tensors []*autograd.Tensor) {
	for _, entry := range w.Named(model) {
		tensors = append(tensors, entry.Tensor)
	}
	return tensors
}

// State is Named for saving and loading, which would lose one of two tensors that have the same name.
func (w *Walker) State(model any) []nn.Named {
	named := w.Named(model)
	byName := make(map[string]*autograd.Tensor, len(named))
	for _, entry := range named {
		if earlier, seen := byName[entry.Name]; seen && earlier != entry.Tensor {
			fault.Raise(fault.Value,
				"the module has two tensors named %q; rename one with a tag such as `mc:\"other\"`", entry.Name)
		}
		byName[entry.Name] = entry.Tensor
	}
	return named
}

// Identity is the same only for maps, slices and pointers that have the same contents.
type Identity struct {
	kind    reflect.Type
	address unsafe.Pointer
	length  int
}

// IdentityOf takes a map, a slice or a pointer.
func IdentityOf(v reflect.Value) Identity {
	id := Identity{kind: v.Type(), address: v.UnsafePointer()}
	if v.Kind() == reflect.Slice {
		id.length = v.Len()
	}
	return id
}

// walk appends what lies under v. It does not go back into the maps, slices and pointers above v.
func (w *Walker) walk(found []Member, name string, v reflect.Value, isBuffer bool, above []Identity) []Member {
	switch v.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Map:
		id := IdentityOf(v)
		if v.IsNil() || slices.Contains(above, id) {
			return found
		}
		above = append(above, id)
	}
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		if v.Type() == w.Tensor {
			return append(found, Member{Name: name, Tensor: (*autograd.Tensor)(v.UnsafePointer()), IsBuffer: isBuffer})
		}
		return w.walk(found, name, v.Elem(), isBuffer, above)
	case reflect.Struct:
		found = append(found, Member{Name: name, Struct: v})
		for field, value := range v.Fields() {
			if !field.IsExported() || isSkipped(field) {
				continue
			}
			key, flag, _ := strings.Cut(field.Tag.Get("mc"), ",")
			if key == "" && !field.Anonymous {
				key = SnakeCase(field.Name)
			}
			found = w.walk(found, dotted(name, key), value, flag == "buffer", above)
		}
	case reflect.Slice, reflect.Array:
		// The kinds before Array are numbers, of which a field may hold millions.
		if v.Type().Elem().Kind() < reflect.Array {
			break
		}
		for i := range v.Len() {
			found = w.walk(found, dotted(name, strconv.Itoa(i)), v.Index(i), isBuffer, above)
		}
	case reflect.Map:
		if v.Type().Key().Kind() != reflect.String {
			break
		}
		keys := v.MapKeys()
		slices.SortFunc(keys, func(a, b reflect.Value) int { return strings.Compare(a.String(), b.String()) })
		for _, key := range keys {
			found = w.walk(found, dotted(name, key.String()), v.MapIndex(key), isBuffer, above)
		}
	}
	return found
}

func isSkipped(field reflect.StructField) bool {
	key, _, _ := strings.Cut(field.Tag.Get("mc"), ",")
	return key == "-"
}

func dotted(prefix, name string) string { return strings.Trim(prefix+"."+name, ".") }

var (
	afterAcronym = regexp.MustCompile(`([A-Z])([A-Z][a-z])`)
	afterWord    = regexp.MustCompile(`([a-z0-9])([A-Z])`)
)

// SnakeCase returns a field's name as Python would spell it.
func SnakeCase(name string) string {
	return strings.ToLower(afterWord.ReplaceAllString(afterAcronym.ReplaceAllString(name, "${1}_$2"), "${1}_$2"))
}
