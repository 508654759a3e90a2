package meshcast

import (
	"encoding/base64"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint"
)

// State is what a checkpoint holds: tensors, generators, modules, optimizers and plain
// values, in maps with string or integer keys, slices, structs and pointers. A pointer to a
// struct that has tensors is a Module, of which only the tensors count.
type State = map[string]any

// SaveState writes a checkpoint into a folder, where it replaces any old one whole or
// not at all. The default generator's position is saved too. Every process must call it.
func SaveState(state State, path string, options ...ScopeOption) error {
	return Try(func() { checkpoint.SaveState(NewScope(options...).inner(), describeState(state), path) })
}

// LoadOption is a choice of LoadState.
type LoadOption struct{ random checkpoint.Random }

// RestoreRandom says whether LoadState restores the default generator. Without
// it, that happens if the state takes every top-level key that holds tensors.
func RestoreRandom(restore bool) LoadOption {
	if restore {
		return LoadOption{checkpoint.RandomRestored}
	}
	return LoadOption{checkpoint.RandomKept}
}

// LoadState fills state in place. Tensors keep their layouts, and a plain value keeps its Go
// type, so give a pointer or read the map again. A failed load changes nothing, and if nothing
// was saved at path, the error is an fs.ErrNotExist. Every process must call it.
func LoadState(state State, path string, options ...LoadOption) error {
	return Try(func() {
		random := checkpoint.RandomIfResuming
		for _, option := range options {
			random = option.random
		}
		loaded := checkpoint.LoadState(autograd.Default, describeState(state), path, random)
		defer loaded.Release()
		f := filler{filled: map[uintptr]bool{}}
		problem := ""
		if err := Try(func() { f.fill("state", loaded.Root, reflect.ValueOf(state)) }); err != nil {
			problem = err.Error()
		}
		checkpoint.Confirm(autograd.Default, path, problem)
		loaded.Place(true)
		for _, write := range f.writes {
			write()
		}
	})
}

// mostStateValues bounds a state, in which a few shared slices can stand for any number of values.
const mostStateValues = 1 << 25

// mostStateDepth counts pointers too, so it lies well past the depth that a checkpoint can have.
const mostStateDepth = 1000

type describer struct {
	checkpoint.State
	values int
	// described has what is shared and done with, so that it is described once.
	described map[identity]described
}

// identity is the same only for maps, slices and pointers that have the same contents.
type identity struct {
	kind    reflect.Type
	address unsafe.Pointer
	length  int
}

type described struct {
	node   checkpoint.Node
	values int
}

func describeState(state State) checkpoint.State {
	d := describer{described: map[identity]described{}}
	d.Root = d.node(reflect.ValueOf(state), nil)
	if d.values > mostStateValues {
		d.Root = leafNode(checkpoint.Refused, fmt.Sprintf("has over %d values; keep large data in tensors", mostStateValues))
	}
	return d.State
}

func leafNode(kind, value string) *checkpoint.Node { return &checkpoint.Node{Type: kind, Value: value} }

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
			return leafNode(checkpoint.Refused, "holds itself")
		}
		if len(above) > mostStateDepth {
			return leafNode(checkpoint.Refused, "is nested too deep")
		}
		return d.shared(v, append(slices.Clip(above), v.Pointer()))
	}
	return d.container(v, above)
}

// shared describes a map, a slice or a pointer, which may stand in several places.
func (d *describer) shared(v reflect.Value, above []uintptr) *checkpoint.Node {
	id := identity{kind: v.Type(), address: v.UnsafePointer()}
	if v.Kind() == reflect.Slice {
		id.length = v.Len()
	}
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
		item.Key, n.Items = key, append(n.Items, item)
	}
	switch v.Kind() {
	case reflect.Pointer:
		return d.pointer(v, above)
	case reflect.Slice, reflect.Array:
		if n.Type = checkpoint.List; v.Kind() == reflect.Array {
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
		slices.SortFunc(n.Items, func(a, b *checkpoint.Node) int { return strings.Compare(a.Key.Spelling(), b.Key.Spelling()) })
	case reflect.Struct:
		for i := range v.NumField() {
			if field := v.Type().Field(i); isOptional(v.Type(), field) && v.Field(i).IsZero() {
				continue
			} else if field.IsExported() {
				add(leafNode(checkpoint.String, fieldKey(field)), v.Field(i))
			} else {
				return leafNode(checkpoint.Refused, fmt.Sprintf("is a %v, whose field %s is not exported; give a module as a pointer", v.Type(), field.Name))
			}
		}
	default:
		return leafNode(checkpoint.Refused, fmt.Sprintf("is a %v, which cannot be stored", v.Type()))
	}
	return n
}

func fieldKey(field reflect.StructField) string {
	if key, _, _ := strings.Cut(field.Tag.Get("json"), ","); key != "" && key != "-" {
		return key
	}
	return snakeCase(field.Name)
}

// isModule reports whether a pointer leads to a struct that has tensors, or is a layer.
func isModule(v reflect.Value) bool {
	_, isLayer := v.Interface().(follower)
	return v.Elem().Kind() == reflect.Struct && (isLayer || len(stateOf(v.Interface())) > 0)
}

func (d *describer) pointer(v reflect.Value, above []uintptr) *checkpoint.Node {
	var contents any
	switch object := v.Interface().(type) {
	case *Tensor:
		d.Tensors = append(d.Tensors, object.inner())
		return leafNode(checkpoint.Tensor, strconv.Itoa(len(d.Tensors)-1))
	case *Generator:
		d.Generators = append(d.Generators, object.inner())
		return leafNode(checkpoint.Generator, strconv.Itoa(len(d.Generators)-1))
	case *Optimizer:
		contents = optimizerState(object)
	default:
		if !isModule(v) {
			return d.node(v.Elem(), above)
		}
		for _, m := range members(object) {
			if m.Tensor == nil && (m.module.Type() == reflect.TypeFor[Optimizer]() || m.module.Type() == reflect.TypeFor[Generator]()) {
				return leafNode(checkpoint.Refused, fmt.Sprintf("is a module, so its %s would be lost; give that a key of its own", m.Name))
			}
		}
		contents = StateDict(object)
	}
	n := d.node(reflect.ValueOf(contents), above)
	n.Value = checkpoint.Whole
	return n
}

// optimizerState has the form of Python's state dict, so that either language resumes the other's run.
const decayAsKey, decoupledKey = "decay_as", "decoupled_weight_decay"

func optimizerState(o *Optimizer) State {
	var groups []State
	for _, options := range o.Options() {
		group := State{"params": []int{}}
		for field, value := range reflect.ValueOf(options).Fields() {
			group[fieldKey(field)] = value.Interface()
		}
		// This one has PyTorch's form.
		delete(group, decayAsKey)
		if o.inner().Algorithm() != SGD {
			group[decoupledKey] = o.decayOf(options) == AdamW
		}
		groups = append(groups, group)
	}
	tensors := map[int]map[string]*Tensor{}
	for _, e := range o.inner().State(autograd.Default) {
		if tensors[e.Index] == nil {
			tensors[e.Index] = map[string]*Tensor{}
			groups[e.Group]["params"] = append(groups[e.Group]["params"].([]int), e.Index)
		}
		tensors[e.Index][e.Key] = (*Tensor)(e.Tensor)
	}
	return State{"state": tensors, "param_groups": groups}
}
