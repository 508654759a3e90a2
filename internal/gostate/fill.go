package gostate

import (
	"encoding/base64"
	"reflect"
	"slices"
	"strconv"

	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/optim"
)

// filler works out the plain values of a load. Nothing changes until its writes, which cannot fail, are run.
type filler struct {
	types  *Types
	writes []func()
	// filled has the addresses of the maps that the writes go to.
	filled map[uintptr]bool
	// partial lets a struct keep the fields that were not saved.
	partial bool
}

// The Go types of values that take the place of nil.
var naturalValues = map[string]any{
	checkpoint.Bool: false, checkpoint.Int: 0, checkpoint.Float: 0.0, checkpoint.String: "", checkpoint.Bytes: []byte{},
	checkpoint.List: []any{}, checkpoint.Tuple: []any{}, checkpoint.Dict: map[string]any(nil),
}

// fill returns the value of n, with the type of old.
func (f *filler) fill(at string, n *checkpoint.Node, old reflect.Value) reflect.Value {
	v := reflect.New(old.Type()).Elem()
	var err error
	switch kind := old.Kind(); {
	case n.Type == checkpoint.Tensor || n.Type == checkpoint.Generator:
		return old
	case n.Type == checkpoint.None && (kind == reflect.Interface || kind == reflect.Pointer && old.IsNil()):
	case kind == reflect.Interface && !old.IsNil():
		v.Set(f.fill(at, n, old.Elem()))
	case kind == reflect.Interface && old.NumMethod() == 0:
		v.Set(f.fill(at, n, naturalValue(n)))
	case kind == reflect.Pointer:
		return f.fillPointer(at, n, old)
	case n.Type == checkpoint.Bool && kind == reflect.Bool:
		v.SetBool(n.Value == "true")
	case n.Type == checkpoint.Int && v.CanInt():
		var number int64
		number, err = strconv.ParseInt(n.Value, 10, v.Type().Bits())
		v.SetInt(number)
	case n.Type == checkpoint.Int && v.CanUint():
		var number uint64
		number, err = strconv.ParseUint(n.Value, 10, v.Type().Bits())
		v.SetUint(number)
	case (n.Type == checkpoint.Float || n.Type == checkpoint.Int) && v.CanFloat():
		var number float64
		number, err = strconv.ParseFloat(n.Value, v.Type().Bits())
		v.SetFloat(number)
	case n.Type == checkpoint.String && kind == reflect.String:
		v.SetString(n.Value)
	case n.Type == checkpoint.Bytes && isBytes(v):
		var data []byte
		data, err = base64.StdEncoding.DecodeString(n.Value)
		v.SetBytes(data)
	case n.IsSequence() && (kind == reflect.Slice || kind == reflect.Array && old.Len() == len(n.Items)):
		f.fillSequence(at, n, old, v)
	case n.Type == checkpoint.Dict && kind == reflect.Map:
		return f.fillMap(at, n, old)
	case n.Type == checkpoint.Dict && kind == reflect.Struct:
		f.fillStruct(at, n, old, v)
	default:
		err = strconv.ErrSyntax
	}
	if err != nil {
		fault.Raise(fault.Checkpoint, "%s has type %v, which cannot take the checkpoint's %s %.40s",
			at, old.Type(), n.Type, n.Value)
	}
	return v
}

func naturalValue(n *checkpoint.Node) reflect.Value {
	if n.Type == checkpoint.Dict &&
		slices.ContainsFunc(n.Items, func(item *checkpoint.Node) bool { return item.Key.Type == checkpoint.Int }) {
		return reflect.ValueOf(map[any]any(nil))
	}
	return reflect.ValueOf(naturalValues[n.Type])
}

func (f *filler) fillSequence(at string, n *checkpoint.Node, old, v reflect.Value) {
	if v.Kind() == reflect.Slice {
		v.Set(reflect.MakeSlice(v.Type(), len(n.Items), len(n.Items)))
	}
	for i, item := range n.Items {
		before := v.Index(i)
		if i < old.Len() {
			before = old.Index(i)
		}
		v.Index(i).Set(f.fill(at+"["+strconv.Itoa(i)+"]", item, before))
	}
}

func (f *filler) fillMap(at string, n *checkpoint.Node, m reflect.Value) reflect.Value {
	loaded := reflect.MakeMap(m.Type())
	for _, item := range n.Items {
		key := f.fill("a key of "+at, item.Key, reflect.Zero(m.Type().Key()))
		before := m.MapIndex(key)
		if !before.IsValid() {
			before = reflect.Zero(m.Type().Elem())
		}
		loaded.SetMapIndex(key, f.fill(at+"["+item.Key.Spelling()+"]", item, before))
	}
	// One placeholder may stand in several places.
	if m.IsNil() || f.filled[m.Pointer()] {
		return loaded
	}
	f.filled[m.Pointer()] = true
	f.writes = append(f.writes, func() {
		m.Clear()
		for key, value := range loaded.Seq2() {
			m.SetMapIndex(key, value)
		}
	})
	return m
}

func (f *filler) fillStruct(at string, n *checkpoint.Node, old, v reflect.Value) {
	v.Set(old)
	for field, value := range v.Fields() {
		if item := n.Item(fieldKey(field)); item != nil && field.IsExported() {
			value.Set(f.fill(at+"."+field.Name, item, value))
		} else if !f.partial && !isOptional(v.Type(), field) {
			fault.Raise(fault.Checkpoint, "%s.%s is missing from the checkpoint", at, field.Name)
		}
	}
}

func (f *filler) fillPointer(at string, n *checkpoint.Node, p reflect.Value) reflect.Value {
	switch kind := p.Type(); {
	case kind == f.types.Models.Tensor || kind == f.types.Generator || kind == f.types.Optimizer && p.IsNil():
		fault.Raise(fault.Checkpoint, "%s has type %v, which cannot take the checkpoint's %s", at, kind, n.Type)
	case kind == f.types.Optimizer:
		f.fillOptimizer(at+".param_groups", n.Item("param_groups"), (*optim.Optimizer)(p.UnsafePointer()))
	case p.IsNil():
		fresh := reflect.New(kind.Elem())
		fresh.Elem().Set(f.fill(at, n, fresh.Elem()))
		return fresh
	case !f.types.isModule(p):
		value := f.fill(at, n, p.Elem())
		f.writes = append(f.writes, func() { p.Elem().Set(value) })
	}
	return p
}
