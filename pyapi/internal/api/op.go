package api

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/customop"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
	"github.com/meshcast/meshcast/tensor"
)

// jsonArg is an mc_value written as JSON. Word holds a float's bits, so that NaN survives.
type jsonArg struct {
	Kind  handles.Kind
	Word  uint64
	Text  string
	Items []jsonArg
}

func toArgs(packed []jsonArg) []bridge.Arg {
	args := make([]bridge.Arg, len(packed))
	for i, p := range packed {
		switch p.Kind {
		case handles.KindString, handles.KindForeign:
			args[i] = handles.TextArg(p.Kind, p.Text)
		case handles.KindList, handles.KindDict, handles.KindSlice:
			args[i] = handles.GroupArg(p.Kind, toArgs(p.Items))
		default:
			args[i] = handles.WordArg(p.Kind, p.Word)
		}
	}
	return args
}

func decodeArgs(text string) []bridge.Arg { return toArgs(decode[[]jsonArg](text)) }

// Apply runs a built-in op by name, and returns its results' ids.
func Apply(scope int64, name, args string) (results string, err error) {
	defer guard(&err)
	return encode(handles.AddTensors(handles.Scope(scope).Apply(nil, handles.Op(name), decodeArgs(args)))), nil
}

// DeclareOp returns the id of a custom op, from a customop.Declaration.
func DeclareOp(declaration string) (op int64, err error) {
	defer guard(&err)
	return handles.Add(customop.Declare(decode[customop.Declaration](declaration))), nil
}

// ApplyCustomOp runs a custom op with the given callbacks. Backward may be 0, and outputs null.
func ApplyCustomOp(scope, op, kernel, backward int64, outputs, inputs string) (results string, err error) {
	defer guard(&err)
	code := customop.Implementation{Kernel: requiredCallback(kernel), Backward: handles.Callback(backward)}
	for _, out := range decode[[]struct {
		Shape tensor.Shape
		DType int64
	}](outputs) {
		code.Outputs = append(code.Outputs, customop.Output{Shape: out.Shape, DType: handles.DType(out.DType)})
	}
	custom := handles.Get[*customop.Op](op, "a custom op")
	return encode(handles.AddTensors(custom.Apply(handles.Scope(scope), code, decodeArgs(inputs)))), nil
}
