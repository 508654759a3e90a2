package main

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

const (
	regionStart = "/* ======== From here, make generate writes what pyapi/internal/api describes. ======== */\n"
	regionEnd   = "/* ======== It ends here. ======== */\n"
)

var (
	prototype  = regexp.MustCompile(`(?m)^(?:mc_status |int32_t |const char \*)mc_(\w+)\(`)
	tableEntry = regexp.MustCompile(`\bX\((\w+)\)`)
)

// header is meshcast.h, around the part that is generated.
type header struct{ before, old, after string }

func splitHeader(text string) (h header, err error) {
	var started, ended bool
	h.before, text, started = strings.Cut(text, regionStart)
	h.old, h.after, ended = strings.Cut(text, regionEnd)
	if !started || !ended {
		err = fmt.Errorf("%s must have the lines\n%s%s", headerPath, regionStart, regionEnd)
	}
	return h, err
}

func captures(pattern *regexp.Regexp, text string) (names []string) {
	for _, match := range pattern.FindAllStringSubmatch(text, -1) {
		names = append(names, match[1])
	}
	return names
}

// undeclared returns the functions that the header does not declare by hand.
func (h header) undeclared(functions []*function) []*function {
	byHand := captures(prototype, h.before)
	return slices.DeleteFunc(slices.Clone(functions), func(fn *function) bool {
		return slices.Contains(byHand, snake(fn.name))
	})
}

func (h header) with(functions []*function) string {
	var b strings.Builder
	spellings, declared, section := functionSpellings(functions, "mc_"), map[any]bool{}, ""
	for _, fn := range functions {
		if fn.section != section {
			section = fn.section
			fmt.Fprintf(&b, "\n/* ---- %s ---- */\n", section)
		}
		params, results := paramsAndResults([]*function{fn})
		records, enums := reached(append(params, results...))
		for _, e := range enums {
			if !declared[e] {
				declared[e] = true
				writeEnum(&b, e, spellings)
			}
		}
		for _, r := range records {
			if !declared[r] {
				declared[r] = true
				writeStruct(&b, r, spellings)
			}
		}
		writePrototype(&b, fn, spellings)
	}
	return h.before + regionStart + b.String() + h.table(captures(prototype, h.before+b.String())) + regionEnd + h.after
}

// table lists the entries of mc_api. Op libraries have their positions compiled in, so new ones go last.
func (h header) table(declared []string) string {
	order := slices.DeleteFunc(captures(tableEntry, h.old), func(name string) bool {
		return !slices.Contains(declared, name)
	})
	entries, listed := []string{"   "}, map[string]bool{}
	for _, name := range slices.Concat(order, declared) {
		if !listed[name] {
			entries = append(entries, "X("+name+")")
			listed[name] = true
		}
	}
	return "\n#define MC_FUNCTIONS(X) \\\n" + strings.ReplaceAll(fold(entries, "    "), "\n", " \\\n") + "\n\n"
}

func cComment(indent, text string) string {
	return fold(slices.Concat([]string{indent + "/*"}, strings.Fields(text)), indent+" * ") + " */\n"
}

func declare(cType, name string) string {
	if strings.HasSuffix(cType, "*") {
		return cType + name
	}
	return cType + " " + name
}

func declarations(f field) []string {
	if name := snake(f.name); f.item != nil {
		return []string{declare(f.c, name), "int64_t n" + name}
	}
	return []string{declare(f.c, snake(f.name))}
}

func writeEnum(b *strings.Builder, e *enum, spellings map[string]string) {
	parts := []string{"enum {"}
	for _, constant := range e.constants {
		parts = append(parts, "MC_"+strings.ToUpper(snake(constant))+",")
	}
	list := strings.TrimSuffix(fold(parts, "       "), ",")
	fmt.Fprintf(b, "\n%stypedef int32_t mc_%s;\n%s };\n",
		cComment("", sentence(e.name, e.doc, spellings)), snake(e.name), list)
}

func writeStruct(b *strings.Builder, r *record, spellings map[string]string) {
	name, members := "mc_"+snake(r.name), maps.Clone(spellings)
	for _, f := range r.fields {
		members[f.name] = snake(f.name)
	}
	fmt.Fprintf(b, "\n%stypedef struct %s {\n", cComment("", sentence(r.name, r.doc, spellings)), name)
	for _, f := range r.fields {
		if f.doc != "" {
			b.WriteString(cComment("    ", respell(f.doc, members)))
		}
		for _, member := range declarations(f) {
			fmt.Fprintf(b, "    %s;\n", strings.Replace(member, name+" ", "struct "+name+" ", 1))
		}
	}
	fmt.Fprintf(b, "} %s;\n", name)
}

func writePrototype(b *strings.Builder, fn *function, spellings map[string]string) {
	doc := sentence(fn.name, fn.doc, spellings)
	var params []string
	for _, p := range fn.params {
		params = append(params, declarations(p)...)
		if p.optional && p.isAddress {
			doc += " " + snake(p.name) + " may be NULL."
		} else if p.optional {
			doc += " " + snake(p.name) + " may be 0."
		}
	}
	if out := fn.result; out != nil {
		cType := out.c
		if out.record != nil && out.record.isPlain() {
			cType = "mc_" + snake(out.record.name)
		}
		params = append(params, declare(cType, "*"+snake(out.name)))
		if out.item != nil {
			params = append(params, "int64_t *count")
		}
	}
	if params == nil {
		params = []string{"void"}
	}
	head := "mc_status mc_" + snake(fn.name) + "("
	parts := strings.SplitAfter(head+strings.Join(params, ",")+");", ",")
	fmt.Fprintf(b, "\n%s%s\n", cComment("", doc), fold(parts, strings.Repeat(" ", len(head))))
}
