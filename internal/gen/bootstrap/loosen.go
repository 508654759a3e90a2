package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"maps"
	"regexp"
	"slices"
	"strings"
)

const generatedFunctions = "internal/op/op_gen.go"

var standIns = map[string]string{
	"internal/op/stand_ins.go": `package op
func StandIn(...any) *Tensor { return nil }
func StandInForList(...any) []*Tensor { return nil }
`,
	"internal/op/ref/stand_ins.go": `package ref
var StandIn = builtin("")
`,
}

var (
	reference       = regexp.MustCompile(`\bref\.[A-Z]\w*`)
	generatedOption = regexp.MustCompile(`(?m)^func (With\w+)`)
	generatedList   = regexp.MustCompile(`(?m)^func (\w+).* \[\]\*Tensor \{$`)
	recordWithList  = regexp.MustCompile(`Name: +"(\w+)",[^{}]*\bResults:`)
)

// loosen returns the files that replace or join the sources, so that ops compiles whatever ops its formulas call.
func loosen(sources map[string]string) (map[string]string, error) {
	options, lists := map[string]bool{}, map[string]bool{}
	collect := func(into map[string]bool, pattern *regexp.Regexp, source string) {
		for _, match := range pattern.FindAllStringSubmatch(source, -1) {
			into[strings.ToLower(strings.ReplaceAll(match[1], "_", ""))] = true
		}
	}
	collect(options, generatedOption, sources[generatedFunctions])
	collect(lists, generatedList, sources[generatedFunctions])
	for _, source := range sources {
		collect(lists, recordWithList, source)
	}
	files := maps.Clone(standIns)
	for path, source := range sources {
		if path == generatedFunctions {
			continue
		}
		names, err := calledNames(path, source)
		if err != nil {
			return nil, err
		}
		for _, name := range slices.Backward(names) {
			standIn, lower, at := "StandIn", strings.ToLower(name.Name), int(name.Pos())-1
			if lists[lower] {
				standIn = "StandInForList"
			}
			if !options[lower] {
				source = source[:at] + standIn + source[at+len(name.Name):]
			}
		}
		files[path] = reference.ReplaceAllString(source, "ref.StandIn")
	}
	return files, nil
}

// calledNames returns the name in each call of package op, in order. A stand-in cannot take a spread slice of options.
func calledNames(path, source string) (names []*ast.Ident, err error) {
	file, err := parser.ParseFile(token.NewFileSet(), path, source, 0)
	if err != nil {
		return nil, err
	}
	for node := range ast.Preorder(file) {
		if call, ok := node.(*ast.CallExpr); ok && !call.Ellipsis.IsValid() {
			if function, ok := call.Fun.(*ast.SelectorExpr); ok && types.ExprString(function.X) == "op" {
				names = append(names, function.Sel)
			}
		}
	}
	slices.SortFunc(names, func(a, b *ast.Ident) int { return int(a.Pos() - b.Pos()) })
	return names, nil
}
