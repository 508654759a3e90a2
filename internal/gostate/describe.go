package gostate

import (
	"encoding/base64"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/internal/gomodel"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/optim"
)

// mostStateValues bounds a state, in which a few shared slices can stand for any number of values.
const mostStateValues = 1 << 25

// mostStateDepth counts pointers too, so it lies well past the depth that a checkpoint can have.
const mostStateDepth = 1000

type describer struct {
	types *Types
	checkpoint.State
	values int
	// described has what is shared and done with, so that it is described once.
	described map[gomodel.Identity]described
}

type described struct {
	node   checkpoint.Node
	values int
}

func (t *Types) describe(state map[string]any) checkpoint.State {
	d := describer{types: t, described: map[gomodel.Identity]described{}}
	d.Root = d.node(reflect.ValueOf(state), nil)
	if d.values > mostStateValues {
		d.Root = refusal("has over %d values; keep large data in tensors", mostStateValues)
	}
	return d.State
}

func leafNode(kind, value string) *checkpoint.Node { return &checkpoint.Node{Type: kind, Value: value} }

func refusal(format string, args ...any) *checkpoint.Node {
	return leafNode(checkpoint.Refused, fmt.Sprintf(format, args...))
}

func isBytes(v reflect.Value) bool {
	return v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8
}

// node describes v. above has the addresses of the maps, slices and pointers that lead to it.
func (d *describer) node(v reflect.Value, above []uintptr) *checkpoint.Node {
	switch kind := v.Kind(); {
	case d.values > mostStateValues:
		return leafNode(checkpoint.None, "")
	case kind == reflect.Bool:
		return leafNode(checkpoint.Bool, strconv.FormatBool(v.Bool()))
	case v.CanInt():
		return leafNode(checkpoint.Int, strconv.FormatInt(v.Int(), 10))
	case v.CanUint():
		return leafNode(checkpoint.Int, strconv.FormatUint(v.Uint(), 10))
	case v.CanFloat():
		return leafNode(checkpoint.Float, strconv.FormatFloat(v.Float(), 'g', -1, 64))
	case kind == reflect.String:
		return leafNode(checkpoint.String, v.String())
	case isBytes(v):
		return leafNode(checkpoint.Bytes, base64.StdEncoding.EncodeToString(v.Bytes()))
	case (kind == reflect.Interface || kind == reflect.Pointer) && v.IsNil():
		return leafNode(checkpoint.None, "")
	case kind == reflect.Interface:
		return d.node(v.Elem(), above)
	case kind == reflect.Pointer || kind == reflect.Map || kind == reflect.Slice:
		// A pointer and the slice that it leads to may share an address, so one repeat is allowed.
		if first := slices.Index(above, v.Pointer()); first >= 0 && slices.Contains(above[first+1:], v.Pointer()) {
			return refusal("holds itself")
		}
		if len(above) > mostStateDepth {
			return refusal("is nested too deep")
		}
		return d.shared(v, append(slices.Clip(above), v.Pointer()))
	}
	return d.container(v, above)
}

// shared describes a map, a slice or a pointer, which may stand in several places.
func (d *describer) shared(v reflect.Value, above []uintptr) *checkpoint.Node {
	id := gomodel.IdentityOf(v)
	if earlier, seen := d.described[id]; seen {
		d.values += earlier.values
		return &earlier.node
	}
	before := d.values
	n := d.container(v, above)
	d.described[id] = described{*n, d.values - before}
	return n
}

func (d *describer) container(v reflect.Value, above []uintptr) *checkpoint.Node {
	n := &checkpoint.Node{Type: checkpoint.Dict}
	add := func(key *checkpoint.Node, value reflect.Value) {
		d.values++
		item := d.node(value, above)
		item.Key = key
		n.Items = append(n.Items, item)
	}
	switch v.Kind() {
	case reflect.Pointer:
		return d.pointer(v, above)
	case reflect.Slice, reflect.Array:
		n.Type = checkpoint.List
		if v.Kind() == reflect.Array {
			n.Type = checkpoint.Tuple
		}
		if v.Len() > mostStateValues {
			d.values += mostStateValues + 1
			break
		}
		for _, item := range v.Seq2() {
			add(nil, item)
		}
	case reflect.Map:
		for key, item := range v.Seq2() {
			add(d.node(key, above), item)
		}
		// Every process must list them in one order.
		slices.SortFunc(n.Items, func(a, b *checkpoint.Node) int {
			return strings.Compare(a.Key.Spelling(), b.Key.Spelling())
		})
	case reflect.Struct:
		for field, value := range v.Fields() {
			if !field.IsExported() {
				return refusal("is a %v, whose field %s is not exported; give a module as a pointer",
					v.Type(), field.Name)
			}
			if !isOptional(v.Type(), field) || !value.IsZero() {
				add(leafNode(checkpoint.String, fieldKey(field)), value)
			}
		}
	default:
		return refusal("is a %v, which cannot be stored", v.Type())
	}
	return n
}

func fieldKey(field reflect.StructField) string {
	if key, _, _ := strings.Cut(field.Tag.Get("json"), ","); key != "" && key != "-" {
		return key
	}
	return gomodel.SnakeCase(field.Name)
}

// ownTensor is a tensor in the state that stands for a module or an optimizer.
type ownTensor autograd.Tensor

func (d *describer) pointer(v reflect.Value, above []uintptr) *checkpoint.Node {
	switch v.Type() {
	case d.types.Models.Tensor, reflect.TypeFor[*ownTensor]():
		d.Tensors = append(d.Tensors, (*autograd.Tensor)(v.UnsafePointer()))
		return leafNode(checkpoint.Tensor, strconv.Itoa(len(d.Tensors)-1))
	case d.types.Generator:
		d.Generators = append(d.Generators, (*random.Generator)(v.UnsafePointer()))
		return leafNode(checkpoint.Generator, strconv.Itoa(len(d.Generators)-1))
	case d.types.Optimizer:
		return d.whole(optimizerState((*optim.Optimizer)(v.UnsafePointer())), above)
	}
	if !d.types.isModule(v) {
		return d.node(v.Elem(), above)
	}
	for _, m := range d.types.Models.Members(v.Interface()) {
		if m.Tensor == nil &&
			(m.Struct.Type() == d.types.Optimizer.Elem() || m.Struct.Type() == d.types.Generator.Elem()) {
			return refusal("is a module, so its %s would be lost; give that a key of its own", m.Name)
		}
	}
	tensors := map[string]*ownTensor{}
	for _, entry := range d.types.Models.State(v.Interface()) {
		tensors[entry.Name] = (*ownTensor)(entry.Tensor)
	}
	return d.whole(tensors, above)
}

// whole describes the contents of a module or an optimizer, which a checkpoint must match in every key.
func (d *describer) whole(contents any, above []uintptr) *checkpoint.Node {
	n := d.node(reflect.ValueOf(contents), above)
	n.Value = checkpoint.Whole
	return n
}
