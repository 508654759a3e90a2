package main

import (
	"fmt"
	"slices"
	"strings"
)

// word is a scalar of C's, as Go and Python's struct module spell it.
type word struct {
	goType, code string
	size         int
}

var (
	narrow   = word{"int32", "i", 4}
	wide     = word{"int64", "q", 8}
	unsigned = word{"uint64", "Q", 8}
	double   = word{"float64", "d", 8}
)

// flat is the type in which the word passes through gopy.
func (w word) flat() string { return strings.Replace(w.goType, "int32", "int64", 1) }

// shape says how one type crosses the boundary: as a word, or for a list, as an address and a count.
// In its expressions, $v is the value or the word, $n the count, and $name the name for errors.
type shape struct {
	word
	// The type in each language. Python's results may be of a narrower type than its arguments.
	c, goName, python, pythonResult string
	// read and write are Go, from words and to a word. put and get are Python, to words and from a word.
	read, write, put, get string

	isAddress, optional bool
	item                *shape
	record              *record
	enum                *enum
}

func fill(expression, name, value, count string) string {
	return strings.NewReplacer("$name", fmt.Sprintf("%q", name), "$v", value, "$n", count).Replace(expression)
}

func number(w word, c, goName, python string) *shape {
	return &shape{
		word: w, c: c, goName: goName, python: python, pythonResult: python,
		read: goName + "($v)", write: w.flat() + "($v)", put: "$v", get: "$v",
	}
}

var plainShapes = map[string]*shape{
	"int":     number(wide, "int64_t", "int", "int"),
	"uint64":  number(unsigned, "uint64_t", "uint64", "int"),
	"float64": number(double, "double", "float64", "float"),
	"int32": {
		word: narrow, c: "int32_t", goName: "int32", python: "int", pythonResult: "int",
		read: "wire.Int32($name, $v)", write: "int64($v)", put: "$v", get: "$v",
	},
	"bool": {
		word: narrow, c: "int32_t", goName: "bool", python: "bool", pythonResult: "bool",
		read: "$v != 0", write: "wire.Flag($v)", put: "$v", get: "bool($v)",
	},
	"string": {
		word: wide, isAddress: true, c: "const char *", goName: "string", python: "str", pythonResult: "str",
		read: "wire.Text($name, $v)", write: "w.Text($v)", put: "kept.text($v)", get: "_wire.text($v)",
	},
	"Path": {
		word: wide, isAddress: true, c: "const char *", goName: "string", python: "bytes",
		read: "wire.Path($name, $v)", put: "kept.hold($v)",
	},
	"DType": {
		word: narrow, c: "mc_dtype", goName: "api.DType", python: "DType", pythonResult: "DType",
		read: "handles.DType($v)", write: "int64($v)", put: "$v._word", get: "_dtypes.ALL[$v - 1]",
	},
	"Value": {
		word: wide, isAddress: true, c: "mc_value", goName: "api.Value", python: "object",
		read: "wire.Value($name, $v)", put: "kept.value($v)",
	},
}

func (s *shape) isValue() bool { return s == plainShapes["Value"] }

func (s *shape) isScope() bool { return s.goName == "api.Scope" }

func handleShape(name, what string, optional bool) *shape {
	s := &shape{
		word: wide, optional: optional, c: "mc_handle", goName: "api." + name, python: "Token", pythonResult: "Handle",
		read:  fmt.Sprintf("handles.Get[api.%s]($v, %q)", name, what),
		write: "wire.Handle($v)", put: "$v._word", get: "Handle($v)",
	}
	switch name {
	case "Scope":
		s.read, s.put, s.get, s.pythonResult = "handles.Scope($v)", "_c.scope()", "$v", "int"
	case "Tensor":
		s.python, s.pythonResult, s.put, s.get = "Tensor", "Tensor", "$v._handle", "_c.adopt($v)"
	}
	if optional {
		s.read = strings.Replace(s.read, "handles.Get", "wire.Optional", 1)
		s.allowNone("0")
	}
	return s
}

func (s *shape) allowNone(words string) {
	s.python, s.pythonResult = s.python+" | None", s.pythonResult+" | None"
	s.put, s.get = "("+words+" if $v is None else "+s.put+")", "("+s.get+" if $v else None)"
}

func enumShape(e *enum) *shape {
	c, names := "mc_"+snake(e.name), pythonConstant(e.name)
	return &shape{
		word: narrow, enum: e, c: c, goName: "api." + e.name, python: e.name, pythonResult: e.name,
		read: fmt.Sprintf("wire.Enum[api.%s]($name, %q, %d, $v)", e.name, c, len(e.constants)), write: "int64($v)",
		put: names + ".index($v)", get: names + "[$v]",
	}
}

// recordShape is a record's address. In a list, records lie side by side.
func recordShape(r *record, optional bool) *shape {
	name, layout := snake(r.name), pythonConstant(r.name)
	s := &shape{
		word: wide, isAddress: true, optional: optional, record: r,
		c: "const mc_" + name + " *", goName: "api." + r.name, python: r.name, pythonResult: r.name,
		read:  fmt.Sprintf("wire.Record(&r.Reader, $name, $v, r.read%s)", r.name),
		write: fmt.Sprintf("wire.PutRecord(&w.Result, &$v, w.write%s)", r.name),
		put:   fmt.Sprintf("kept.record(%s, _put_%s(kept, $v))", layout, name),
		get:   fmt.Sprintf("_get_%s(_wire.record(%s, $v))", name, layout),
	}
	if optional {
		s.read, s.write = strings.Replace(s.read, "Record", "OptionalRecord", 1),
			strings.Replace(s.write, "&$v", "$v", 1)
		s.allowNone("0")
	}
	return s
}

func listShape(item *shape, optional bool) *shape {
	s := &shape{
		word: wide, isAddress: true, optional: optional, item: item,
		python: "Sequence[" + item.python + "]", pythonResult: "tuple[" + item.pythonResult + ", ...]",
	}
	var readItem, writeItem string
	if r := item.record; r != nil {
		name, layout := snake(r.name), pythonConstant(r.name)
		s.c, readItem, writeItem = item.c, "r.read"+r.name, "w.write"+r.name
		s.put = fmt.Sprintf("kept.records(%s, [_put_%s(kept, item) for item in $v])", layout, name)
		s.get = fmt.Sprintf("tuple(map(_get_%s, _wire.records(%s, $v)))", name, layout)
	} else {
		s.c = "const " + item.c + " *"
		if item.isAddress {
			s.c = item.c + "const *"
		}
		read := strings.Replace(item.read, "$v", item.flat()+"(item)", 1)
		readItem = fmt.Sprintf("func(item %s) %s { return %s }", item.goType, item.goName, read)
		writeItem = fmt.Sprintf("func(item %s) %s { return %[2]s(%s) }",
			item.goName, item.goType, fill(item.write, "", "item", ""))
		s.put = fmt.Sprintf("kept.numbers(%q, %s)", item.code, eachInPython(item.put, "$v"))
		s.get = "tuple(" + eachInPython(item.get, fmt.Sprintf("_wire.numbers(%q, $v)", item.code)) + ")"
	}
	s.read = "wire.List(&r.Reader, $name, $v, $n, " + readItem + ")"
	s.write = "wire.PutList(&w.Result, $v, " + writeItem + ")"
	if item.isValue() {
		s.c, s.read, s.put = "const mc_value *", "r.Values($name, $v, $n)", "kept.values($v)"
	}
	if optional {
		s.read = strings.Replace(s.read, "wire.List", "wire.OptionalList", 1)
		s.allowNone("(0, 0)")
	}
	s.put = "*" + s.put
	return s
}

func eachInPython(expression, items string) string {
	if expression == "$v" {
		return items
	}
	return "[" + fill(expression, "", "item", "") + " for item in " + items + "]"
}

// isPlain reports whether a record points at nothing, so that C can hold it by value.
func (r *record) isPlain() bool {
	for _, f := range r.fields {
		if f.isAddress {
			return false
		}
	}
	return true
}

// words lists a record's scalars in order.
func (r *record) words() (all []word) {
	for _, f := range r.fields {
		all = append(all, f.word)
		if f.item != nil {
			all = append(all, wide)
		}
	}
	return all
}

// layout returns a record's size and its alignment, in bytes.
func (r *record) layout() (size, alignment int) {
	roundUp := func(n, multiple int) int { return (n + multiple - 1) / multiple * multiple }
	for _, w := range r.words() {
		size, alignment = roundUp(size, w.size)+w.size, max(alignment, w.size)
	}
	return roundUp(size, alignment), alignment
}

func (s *shape) canBeWritten() bool {
	fields := []field{{shape: s}}
	records, _ := reached(fields)
	for _, r := range records {
		fields = append(fields, r.fields...)
	}
	return !slices.ContainsFunc(fields, func(f field) bool {
		return f.write == "" || (f.item != nil && f.item.write == "")
	})
}
