package goapi

import (
	"cmp"
	"path"
	"reflect"
	"runtime"
	"slices"
	"strings"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/sample"
)

// generated has the generated functions and methods by name. A method takes its receiver first.
func generated() map[string]reflect.Value {
	all := map[string]reflect.Value{}
	for _, function := range functions {
		value := reflect.ValueOf(function)
		all[strings.TrimPrefix(path.Ext(runtime.FuncForPC(value.Pointer()).Name()), ".")] = value
	}
	for method := range reflect.TypeFor[*mc.Tensor]().Methods() {
		all["Tensor."+method.Name] = method.Func
	}
	return all
}

// recordEntries makes a case for each sample of each op, as a function and as a method.
func recordEntries() (entries []entry) {
	all := generated()
	options := map[string]reflect.Value{}
	for name, function := range all {
		options[strings.ToLower(name)] = function
	}
	for _, op := range autograd.Ops() {
		for _, c := range sample.Cases(op) {
			var conversions []string
			for _, label := range c.Labels() {
				conversions = append(conversions, cmp.Or(op.Called, op.Name)+" "+label)
			}
			for _, name := range []string{op.Go, "Tensor." + op.Go} {
				_, hasReceiver := c.Values[0].(autograd.Sample)
				if function, found := all[name]; found && conversions != nil && expressible(c, options) && (name == op.Go || hasReceiver) {
					entries = append(entries, entry{
						family: familyOf(op), covers: name, samples: c.Samples(), conversions: conversions,
						call: func(t tensors) tensors { return callOp(function, options, c, t) },
					})
				}
			}
		}
	}
	return entries
}

func optionKey(param string) string { return "with" + strings.ReplaceAll(param, "_", "") }

// expressible is false for a sample that gives None to an option whose Go type has no nil.
func expressible(c sample.Case, options map[string]reflect.Value) bool {
	for i, value := range c.Values {
		if p := c.Op.Params[i]; value == nil && !p.Default.IsNone() && options[optionKey(p.Name)].Type().In(0).Kind() != reflect.Interface {
			return false
		}
	}
	return true
}

func familyOf(op *autograd.Op) string {
	if sample.Indexes(op) {
		return indexing
	}
	return plainFunctions
}

func callOp(function reflect.Value, options map[string]reflect.Value, c sample.Case, t tensors) (results tensors) {
	var args, chosen []any
	for i, value := range c.Replace(func(autograd.Sample) any { defer func() { t = t[1:] }(); return t[0] }) {
		if p := c.Op.Params[i]; !p.Optional {
			args = append(args, value)
		} else if value != nil || !p.Default.IsNone() {
			chosen = append(chosen, callWith(options[optionKey(p.Name)], []any{value})[0].Interface())
		}
	}
	if len(args) < function.Type().NumIn() {
		args = append(args, chosen)
	}
	for _, result := range callWith(function, args) {
		if many, ok := result.Interface().(tensors); ok {
			results = slices.Concat(results, many)
		} else {
			results = append(results, result.Interface().(*mc.Tensor))
		}
	}
	return results
}

func callWith(function reflect.Value, args []any) []reflect.Value {
	values := make([]reflect.Value, len(args))
	for i, arg := range args {
		values[i] = convert(arg, function.Type().In(i))
	}
	if function.Type().IsVariadic() {
		return function.CallSlice(values)
	}
	return function.Call(values)
}

func convert(arg any, to reflect.Type) reflect.Value {
	value := reflect.ValueOf(arg)
	switch {
	case arg == nil:
		return reflect.Zero(to)
	case to.Kind() != reflect.Slice:
		return value.Convert(to)
	case value.Kind() != reflect.Slice:
		return convert([]any{arg}, to)
	}
	items := reflect.MakeSlice(to, 0, value.Len())
	for _, item := range value.Seq2() {
		items = reflect.Append(items, convert(item.Interface(), to.Elem()))
	}
	return items
}
