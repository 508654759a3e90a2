package main

import (
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"strings"
)

// field is a parameter, a result or a member of a record.
type field struct {
	name, doc string
	*shape
}

type function struct {
	name, doc string
	// section is the first comment of its file.
	section string
	params  []field
	result  *field
}

type record struct {
	name, doc string
	fields    []field
}

type enum struct {
	name, doc string
	constants []string
}

// description is what package api declares.
type description struct {
	functions []*function
	types     map[string]*ast.TypeSpec
	constants map[string][]string
	records   map[string]*record
	enums     map[string]*enum
	problems  []error
	positions *token.FileSet
}

func describe(folder string) (*description, error) {
	d := &description{
		types: map[string]*ast.TypeSpec{}, constants: map[string][]string{},
		records: map[string]*record{}, enums: map[string]*enum{}, positions: token.NewFileSet(),
	}
	paths, err := filepath.Glob(filepath.Join(folder, "*.go"))
	if err != nil {
		return nil, err
	}
	var files []*ast.File
	for _, path := range paths {
		if strings.HasSuffix(path, "_test.go") {
			continue
		}
		file, err := parser.ParseFile(d.positions, path, nil, parser.ParseComments)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
		d.addDeclarations(file)
	}
	for _, file := range files {
		for _, declaration := range file.Decls {
			if fn, ok := declaration.(*ast.FuncDecl); ok && fn.Recv == nil && fn.Name.IsExported() {
				d.addFunction(fn, strings.TrimSpace(file.Comments[0].Text()))
			}
		}
	}
	return d, errors.Join(d.problems...)
}

func (d *description) refuse(at ast.Node, format string, args ...any) {
	d.problems = append(d.problems, fmt.Errorf("%v: %s", d.positions.Position(at.Pos()), fmt.Sprintf(format, args...)))
}

func (d *description) addDeclarations(file *ast.File) {
	for _, declaration := range file.Decls {
		group, ok := declaration.(*ast.GenDecl)
		if !ok {
			continue
		}
		of := ""
		for _, spec := range group.Specs {
			switch spec := spec.(type) {
			case *ast.TypeSpec:
				if spec.Doc == nil {
					spec.Doc = group.Doc
				}
				d.types[spec.Name.Name] = spec
			case *ast.ValueSpec:
				if spec.Type != nil {
					of = types.ExprString(spec.Type)
				}
				d.constants[of] = append(d.constants[of], spec.Names[0].Name)
			}
		}
	}
}

func (d *description) addFunction(fn *ast.FuncDecl, section string) {
	described := &function{name: fn.Name.Name, doc: fn.Doc.Text(), section: section, params: d.fields(fn.Type.Params)}
	if !strings.HasPrefix(described.doc, described.name+" ") {
		d.refuse(fn, "%s needs a comment that starts with its name", fn.Name)
	}
	if results := d.fields(fn.Type.Results); len(results) != fn.Type.Results.NumFields() || len(results) > 1 {
		d.refuse(fn, "%s must have at most one result, with a name; several make a record", fn.Name)
	} else if len(results) == 1 {
		described.result = &results[0]
		if !described.result.canBeWritten() {
			d.refuse(fn, "a Path or a Value can be only an argument of %s", fn.Name)
		}
	}
	d.functions = append(d.functions, described)
}

func (d *description) fields(list *ast.FieldList) (all []field) {
	if list == nil {
		return nil
	}
	for _, group := range list.List {
		doc := group.Doc.Text()
		for _, name := range group.Names {
			all = append(all, field{name.Name, doc, d.shapeOf(group.Type)})
			doc = ""
		}
	}
	return all
}

func (d *description) shapeOf(expr ast.Expr) *shape {
	switch expr := expr.(type) {
	case *ast.Ident:
		if found := d.named(expr.Name); found != nil {
			return found
		}
	case *ast.StarExpr:
		if inner := d.shapeOf(expr.X); inner.record != nil {
			return recordShape(inner.record, true)
		}
	case *ast.ArrayType:
		if inner := d.shapeOf(expr.Elt); expr.Len == nil && inner.item == nil &&
			(inner.record == nil || !inner.optional) {
			return listShape(inner, false)
		}
	case *ast.IndexExpr:
		if inner := d.shapeOf(expr.Index); types.ExprString(expr.X) == "OptionalList" && inner.item == nil {
			return listShape(inner, true)
		}
	}
	d.refuse(expr, "%s cannot cross to C; pyapi/internal/api/doc.go lists the types that can", types.ExprString(expr))
	return plainShapes["int"]
}

func (d *description) named(name string) *shape {
	spec := d.types[name]
	switch base, optional := strings.CutPrefix(name, "Optional"); {
	case plainShapes[name] != nil:
		return plainShapes[name]
	case spec == nil || !ast.IsExported(name):
		return nil
	case spec.Assign.IsValid() && d.types[base] != nil:
		what := strings.TrimPrefix(d.types[base].Doc.Text(), base+" is ")
		return handleShape(base, strings.TrimSuffix(what, ".\n"), optional)
	case types.ExprString(spec.Type) == "int32":
		if d.enums[name] == nil {
			d.enums[name] = &enum{name, spec.Doc.Text(), d.constants[name]}
		}
		return enumShape(d.enums[name])
	}
	members, ok := spec.Type.(*ast.StructType)
	if !ok {
		return nil
	}
	if d.records[name] == nil {
		// It is known before its fields are, because they may hold it.
		d.records[name] = &record{name: name, doc: spec.Doc.Text()}
		d.records[name].fields = d.fields(members.Fields)
	}
	return recordShape(d.records[name], false)
}

// reached returns the records and enumerations that the fields use, each after those that it uses itself.
func reached(fields []field) (records []*record, enums []*enum) {
	seen := map[any]bool{}
	var visit func(*shape)
	visit = func(s *shape) {
		switch {
		case s.item != nil:
			visit(s.item)
		case s.enum != nil && !seen[s.enum]:
			seen[s.enum] = true
			enums = append(enums, s.enum)
		case s.record != nil && !seen[s.record]:
			seen[s.record] = true
			for _, f := range s.record.fields {
				visit(f.shape)
			}
			records = append(records, s.record)
		}
	}
	for _, f := range fields {
		visit(f.shape)
	}
	return records, enums
}

func paramsAndResults(functions []*function) (params, results []field) {
	for _, fn := range functions {
		params = append(params, fn.params...)
		if fn.result != nil {
			results = append(results, *fn.result)
		}
	}
	return params, results
}
