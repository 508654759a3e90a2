package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

const pythonHeading = `# ` + notice + `
# mypy: disable-error-code="no-any-return"
"""%s"""

from __future__ import annotations

from collections.abc import Sequence
from struct import Struct
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

`

const corePreamble = `from . import _c, _wire
from ._api import Handle
from ._c import TensorBase as Tensor
from ._c import Token, call, gopy
`

const wholePreamble = `from . import _c, _dtypes, _go_core, _wire
from ._api import Handle
from ._c import Token, call, gopy
from ._dtypes import DType
from ._tensor import Tensor

`

// inCore has the functions that Python's Tensor class is built on, and those that importing the package calls.
var inCore = strings.Fields(`
	Backward GetGrad SetGrad SetRequiresGrad RegisterHook RemoveHook
	TensorDevice TensorIsLeaf TensorMesh TensorPlacements TensorReadHere TensorShards TensorTemplate TensorUnit
	MeshDim MeshGrid MeshNew MeshSlice GeneratorNew GeneratorPosition GeneratorSeed GeneratorSkip ManualSeed
	ScopeAutocast ScopeDevice ScopeFusion ScopeGrad ScopePolicy
	ScopeWithAutocast ScopeWithDevice ScopeWithFusion ScopeWithGrad ScopeWithPolicy
	StepIsCapturing StepRefuse StepRepeat DeviceCheck DeviceOrdinals Devices SetPackageFolders RequireMemory JobDescribe JobLeave`)

// pythonSources returns the module that lies below the Tensor class, and the one above it.
// That has every function. It takes from the core what would be no different, and says the rest again with the class.
func pythonSources(functions []*function) (core, whole string) {
	spellings := functionSpellings(functions, "")
	below := slices.DeleteFunc(slices.Clone(functions), func(fn *function) bool {
		return !slices.Contains(inCore, fn.name)
	})
	var shared []string
	records, enums := reached(slices.Concat(paramsAndResults(below)))
	for _, e := range enums {
		shared = append(shared, e.name)
	}
	for _, r := range records {
		if !holdsTensors(r.fields...) {
			shared = append(shared, r.name)
		}
	}
	above := slices.DeleteFunc(slices.Clone(functions), func(fn *function) bool {
		isShared := slices.Contains(below, fn) && (fn.result == nil || !holdsTensors(*fn.result))
		if isShared {
			shared = append(shared, snake(fn.name))
		}
		return isShared
	})
	core = fmt.Sprintf(pythonHeading,
		"The part of ``_go`` that lies below the Tensor class, and so knows only its base.") + corePreamble
	whole = fmt.Sprintf(pythonHeading,
		"The handle-level API. Each function is meshcast.h's of the same name, in this thread's scope.") + wholePreamble
	for _, name := range shared {
		whole += fmt.Sprintf("%s = _go_core.%[1]s\n", name)
	}
	return core + pythonDefinitions(below, nil, spellings), whole + pythonDefinitions(above, shared, spellings)
}

func holdsTensors(fields ...field) bool {
	records, _ := reached(fields)
	for _, r := range records {
		fields = slices.Concat(fields, r.fields)
	}
	return slices.ContainsFunc(fields, func(f field) bool { return cmp.Or(f.item, f.shape).goName == "api.Tensor" })
}

// pythonDefinitions writes functions, and the types that they need, apart from those that the module has already.
func pythonDefinitions(functions []*function, has []string, spellings map[string]string) string {
	var b strings.Builder
	params, results := paramsAndResults(functions)
	records, enums := reached(append(params, results...))
	for _, e := range enums {
		var names []string
		for _, constant := range e.constants {
			_, name, _ := strings.Cut(snake(constant), "_")
			names = append(names, fmt.Sprintf("%q", name))
		}
		if !slices.Contains(has, e.name) {
			fmt.Fprintf(&b, "\n%s: TypeAlias = Literal[%s]", e.name, strings.Join(names, ", "))
		}
		fmt.Fprintf(&b, "\n%s: tuple[%s, ...] = get_args(%[2]s)\n", pythonConstant(e.name), e.name)
	}
	for _, r := range records {
		if !slices.Contains(has, r.name) {
			writeNamedTuple(&b, r, spellings)
		}
		writeLayout(&b, r)
	}
	records, _ = reached(params)
	for _, r := range records {
		fmt.Fprintf(&b, "\n\ndef _put_%s(kept: _wire.Memory, value: %s) -> tuple[Any, ...]:\n    return (\n",
			snake(r.name), r.name)
		for _, f := range r.fields {
			fmt.Fprintf(&b, "        %s,\n", bare(fill(f.put, "", "value."+snake(f.name), "")))
		}
		b.WriteString("    )\n")
	}
	records, _ = reached(results)
	for _, r := range records {
		fmt.Fprintf(&b, "\n\ndef _get_%s(words: tuple[Any, ...]) -> %s:\n    return %[2]s(\n", snake(r.name), r.name)
		position := 0
		for _, f := range r.fields {
			fmt.Fprintf(&b, "        %s,\n", bare(fill(f.get, "", fmt.Sprintf("words[%d]", position), "")))
			position++
			if f.item != nil {
				position++
			}
		}
		b.WriteString("    )\n")
	}
	for _, fn := range functions {
		writePythonFunction(&b, fn, spellings)
	}
	return b.String()
}

// bare drops the brackets around a conditional expression that stands alone.
func bare(expression string) string {
	if strings.HasPrefix(expression, "(") {
		return expression[1 : len(expression)-1]
	}
	return expression
}

func docstring(text string) string {
	return fold(strings.Fields(`"""`+text), "    ") + `"""`
}

// zero returns Python's value for a field that C would leave as 0, or "" if that would be refused.
func (s *shape) zero() string {
	switch {
	case s.optional:
		return "None"
	case s.item != nil:
		return "()"
	default:
		return map[string]string{"bool": "False", "int": "0", "float": "0.0", "str": `""`}[s.python]
	}
}

func writeNamedTuple(b *strings.Builder, r *record, spellings map[string]string) {
	fmt.Fprintf(b, "\n\nclass %s(NamedTuple):\n    %s\n\n", r.name, docstring(sentence(r.name, r.doc, spellings)))
	firstDefault := len(r.fields)
	for firstDefault > 0 && r.fields[firstDefault-1].zero() != "" {
		firstDefault--
	}
	for i, f := range r.fields {
		fmt.Fprintf(b, "    %s: %s", snake(f.name), f.python)
		if i >= firstDefault {
			b.WriteString(" = " + f.zero())
		}
		b.WriteString("\n")
	}
}

func writeLayout(b *strings.Builder, r *record) {
	codes := ""
	for _, w := range r.words() {
		codes += w.code
	}
	if _, alignment := r.layout(); alignment == wide.size {
		codes += "0" + wide.code
	}
	fmt.Fprintf(b, "\n\n%s = Struct(%q)\n", pythonConstant(r.name), codes)
}

func writePythonFunction(b *strings.Builder, fn *function, spellings map[string]string) {
	var params []string
	args := []string{"gopy.flat_" + fn.name}
	for _, p := range fn.params {
		args = append(args, bare(fill(p.put, "", snake(p.name), "")))
		if !p.isScope() {
			params = append(params, snake(p.name)+": "+p.python)
		}
	}
	call, result := "call("+strings.Join(args, ", ")+")", "None"
	if fn.result != nil {
		result = fn.result.pythonResult
	}
	fmt.Fprintf(b, "\n\ndef %s(%s) -> %s:\n    %s\n",
		snake(fn.name), strings.Join(params, ", "), result, docstring(sentence(fn.name, fn.doc, spellings)))
	if strings.Contains(call, "kept.") {
		b.WriteString("    kept = _wire.Memory()\n")
	}
	switch {
	case fn.result == nil:
		fmt.Fprintf(b, "    %s\n", call)
	case fn.result.isAddress:
		get := bare(fill(fn.result.get, "", "address", ""))
		fmt.Fprintf(b, "    address = %s\n    try:\n        return %s\n    finally:\n        _c.free(address)\n",
			call, get)
	default:
		fmt.Fprintf(b, "    word = %s\n    return %s\n", call, bare(fill(fn.result.get, "", "word", "")))
	}
}
