package api

import (
	"strconv"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
	"github.com/meshcast/meshcast/pyapi/internal/native"
)

// LoadOpLibrary returns the id, name, inputs and attributes of each op in a shared library.
func LoadOpLibrary(path string) (ops string, err error) {
	defer guard(&err)
	defer fault.Name("load_op_library")
	rows := [][]any{}
	for _, op := range native.Load(decodePath(path)) {
		p, attributes := op.Describe(), [][2]string{}
		for i, name := range p.Attributes {
			// JSON has no number for an infinite default.
			attributes = append(attributes, [2]string{name, strconv.FormatFloat(p.Defaults[i], 'g', -1, 64)})
		}
		rows = append(rows, []any{handles.Add(op), p.Name, p.Inputs, attributes})
	}
	return encode(rows), nil
}

// ApplyLibraryOp runs such an op on its tensors and then all its attributes, and returns its results' ids.
func ApplyLibraryOp(scope, op int64, args string) (results string, err error) {
	defer guard(&err)
	loaded := handles.Get[native.Op](op, "a custom op")
	p, given := loaded.Describe(), decodeArgs(args)
	defer fault.Name(p.Name)
	var attributes []float64
	for i, name := range p.Attributes {
		value := given[len(p.Inputs)+i]
		(&bridge.Param{Name: name, Kind: bridge.KindScalar}).Check(value)
		attributes = append(attributes, value.Scalar.Float())
	}
	return encode(handles.AddTensors(loaded.Apply(handles.Scope(scope), given[:len(p.Inputs)], attributes))), nil
}
