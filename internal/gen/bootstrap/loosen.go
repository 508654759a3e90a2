package main

import (
	"regexp"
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
	typedCall       = regexp.MustCompile(`\bop\.[A-Z]\w*\(`)
	reference       = regexp.MustCompile(`\bref\.[A-Z]\w*`)
	generatedOption = regexp.MustCompile(`(?m)^func (With\w+)`)
	generatedList   = regexp.MustCompile(`(?m)^func (\w+).* \[\]\*Tensor \{$`)
	recordWithList  = regexp.MustCompile(`Name: +"(\w+)",[^{}]*\bResults:`)
)

// loosen returns the files that replace or join the sources, so that ops compiles whatever ops its formulas call.
func loosen(sources map[string]string) map[string]string {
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
	standIn := func(call string) string {
		switch name := strings.ToLower(call[len("op.") : len(call)-1]); {
		case options[name]:
			return call
		case lists[name]:
			return "op.StandInForList("
		default:
			return "op.StandIn("
		}
	}
	files := map[string]string{}
	for path, source := range sources {
		if path != generatedFunctions {
			files[path] = reference.ReplaceAllString(typedCall.ReplaceAllStringFunc(source, standIn), "ref.StandIn")
		}
	}
	for path, source := range standIns {
		files[path] = source
	}
	return files
}
