package main

import (
	"fmt"
	"go/format"
	"strings"
)

const flatPreamble = `// ` + notice + `

// Package flat is the handle-level API in C's memory layout, with an address for all but scalars. gopy binds it,
// and the functions of meshcast.h call it. Each returns a value and an error, because gopy leaks with only an error.
package flat

import (
	"github.com/meshcast/meshcast/pyapi/internal/api"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
	"github.com/meshcast/meshcast/pyapi/internal/wire"
)

type reader struct{ wire.Reader }

type writer struct{ wire.Result }
`

func formatted(source string) (string, error) {
	text, err := format.Source([]byte(source))
	return string(text), err
}

func flatSource(functions []*function) (string, error) {
	var b strings.Builder
	b.WriteString(flatPreamble)
	for _, fn := range functions {
		writeFlatFunction(&b, fn)
	}
	params, results := paramsAndResults(functions)
	records, _ := reached(append(params, results...))
	for _, r := range records {
		fmt.Fprintf(&b, "\ntype raw%s struct {\n", r.name)
		for _, f := range r.fields {
			fmt.Fprintf(&b, "%s %s\n", f.name, f.goType)
			if f.item != nil {
				fmt.Fprintf(&b, "n%s int64\n", f.name)
			}
		}
		b.WriteString("}\n")
	}
	records, _ = reached(params)
	for _, r := range records {
		fmt.Fprintf(&b, "\nfunc (r *reader) read%[1]s(raw raw%[1]s) (v api.%[1]s) {\n", r.name)
		for _, f := range r.fields {
			read := f.read
			if f.shape == plainShapes["string"] {
				read = "wire.Field($name, $v)"
			}
			fmt.Fprintf(&b, "v.%s = %s\n", f.name,
				fill(read, snake(f.name), f.flat()+"(raw."+f.name+")", "raw.n"+f.name))
		}
		b.WriteString("return v\n}\n")
	}
	records, _ = reached(results)
	for _, r := range records {
		fmt.Fprintf(&b, "\nfunc (w *writer) write%[1]s(v api.%[1]s) (raw raw%[1]s) {\n", r.name)
		for _, f := range r.fields {
			fmt.Fprintf(&b, "raw.%s = %s(%s)\n", f.name, f.goType, fill(f.write, "", "v."+f.name, ""))
			if f.item != nil {
				fmt.Fprintf(&b, "raw.n%s = int64(len(v.%[1]s))\n", f.name)
			}
		}
		b.WriteString("return raw\n}\n")
	}
	return formatted(b.String())
}

func writeFlatFunction(b *strings.Builder, fn *function) {
	var params, args []string
	for _, p := range fn.params {
		// gopy's C has variables of its own, such as args.
		name := p.name + "_"
		params = append(params, name+" "+p.flat())
		if p.item != nil {
			params = append(params, "n"+name+" int64")
		}
		args = append(args, fill(p.read, snake(p.name), name, "n"+name))
	}
	call, result := fmt.Sprintf("api.%s(%s)", fn.name, strings.Join(args, ", ")), "int64"
	if fn.result != nil {
		result = fn.result.flat()
	}
	fmt.Fprintf(b, "\nfunc %s(%s) (result %s, err error) {\ndefer wire.Guard(&err)\n",
		fn.name, strings.Join(params, ", "), result)
	if strings.Contains(call, "&r.Reader") || strings.Contains(call, "r.Values(") {
		b.WriteString("var r reader\n")
	}
	switch {
	case fn.result == nil:
		fmt.Fprintf(b, "%s\nreturn 0, nil\n}\n", call)
	case fn.result.isAddress:
		fmt.Fprintf(b, "v, w := %s, new(writer)\nreturn w.Give(%s), nil\n}\n", call, fill(fn.result.write, "", "v", ""))
	default:
		fmt.Fprintf(b, "return %s, nil\n}\n", fill(fn.result.write, "", call, ""))
	}
}

const exportPreamble = `// ` + notice + `

package capi

// #include "meshcast.h"
import "C"

import (
	"runtime"
	"unsafe"

	"github.com/meshcast/meshcast/pyapi/internal/flat"
)
`

func cgoType(w word) string { return strings.Replace("C."+w.goType+"_t", "float64_t", "double", 1) }

// exportSource returns the functions of meshcast.h. They take untyped pointers, which only package flat looks behind.
func exportSource(functions []*function) (string, error) {
	var b strings.Builder
	b.WriteString(exportPreamble)
	for _, fn := range functions {
		var params, args []string
		for _, p := range fn.params {
			switch {
			case p.isValue():
				params = append(params, p.name+" C.mc_value")
				args = append(args, "pinnedValue(&pins, "+p.name+")")
			case p.item != nil:
				params = append(params, p.name+" unsafe.Pointer", "n"+p.name+" C.int64_t")
				args = append(args, "addressOf("+p.name+")", "int64(n"+p.name+")")
			case p.isAddress:
				params = append(params, p.name+" unsafe.Pointer")
				args = append(args, "addressOf("+p.name+")")
			default:
				params, args = append(params, p.name+" "+cgoType(p.word)), append(args, p.flat()+"("+p.name+")")
			}
		}
		body := fmt.Sprintf("must(flat.%s(%s))", fn.name, strings.Join(args, ", "))
		if out := fn.result; out != nil {
			check := fmt.Sprintf("required(%q, out)\n", snake(out.name))
			switch {
			case out.item != nil:
				params = append(params, "out, count *C.int64_t")
				body = check + "required(\"count\", count)\ngiveList(out, count, " + body + ")"
			case out.record != nil && out.record.isPlain():
				size, _ := out.record.layout()
				params, body = append(params, "out *C.char"), fmt.Sprintf("%sgiveCopy(out, %d, %s)", check, size, body)
			default:
				params = append(params, "out *"+cgoType(out.word))
				body = fmt.Sprintf("%s*out = %s(%s)", check, cgoType(out.word), body)
			}
		}
		if strings.Contains(body, "&pins") {
			body = "var pins runtime.Pinner\ndefer pins.Unpin()\n" + body
		}
		fmt.Fprintf(&b,
			"\n//export %[1]s\nfunc %[1]s(%s) (status C.mc_status) {\ndefer report(%[1]q, &status)\n%[3]s\nreturn C.MC_OK\n}\n",
			"mc_"+snake(fn.name), strings.Join(params, ", "), body)
	}
	return formatted(b.String())
}
