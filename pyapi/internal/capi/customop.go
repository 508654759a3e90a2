package capi

// #include "outcall.h"
import "C"

import (
	"errors"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/customop"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
	"github.com/meshcast/meshcast/pyapi/internal/native"
	"github.com/meshcast/meshcast/tensor"
)

func init() { native.Load = loadLibrary }

// customOp is a native.Op. Of def, it uses only the numbers and the code.
type customOp struct {
	native.Parameters
	def     C.mc_op_def
	op      *customop.Op
	outputs int
	// labelled says that the op has a signature.
	labelled bool
}

func splitList(text *C.char) []string {
	return strings.FieldsFunc(strings.ReplaceAll(C.GoString(text), " ", ""), func(r rune) bool { return r == ',' })
}

func newOp(def *C.mc_op_def) *customOp {
	o := &customOp{def: *def, outputs: max(int(def.noutputs), 1)}
	o.Name, o.Inputs = C.GoString(required("name", def.name)), splitList(def.inputs)
	defer fault.Name(o.Name)
	required("kernel", def.kernel)
	if len(o.Inputs) == 0 || def.noutputs < 0 || def.noutputs > maxTensors {
		fault.Raise(fault.Value, "inputs must name a tensor and noutputs be 0 to %d, got %q and %d", maxTensors, o.Inputs, def.noutputs)
	}
	if def.dtype != 0 {
		handles.DType(int64(def.dtype))
	}
	for _, attribute := range splitList(def.attributes) {
		name, text, _ := strings.Cut(attribute, "=")
		value, err := strconv.ParseFloat(text, 64)
		if err != nil || name == "" {
			fault.Raise(fault.Value, "each attribute must be a name with a default, as in \"gain=1\", got %q", attribute)
		}
		o.Attributes, o.Defaults = append(o.Attributes, name), append(o.Defaults, value)
	}
	requireDistinct("inputs and attributes", slices.Concat(o.Inputs, o.Attributes))
	signature := C.GoString(def.signature)
	o.op = customop.Declare(customop.Declaration{
		Name: o.Name, Inputs: o.Inputs, Signature: signature, Split: C.GoString(def.split), Summed: C.GoString(def.summed),
	})
	if _, outputs, found := strings.Cut(signature, "->"); found {
		o.outputs, o.labelled = strings.Count(outputs, ",")+1, true
	}
	return o
}

func requireDistinct(what string, names []string) {
	if len(slices.Compact(slices.Sorted(slices.Values(names)))) < len(names) {
		fault.Raise(fault.Value, "%s must have distinct names, got %q", what, names)
	}
}

func (o *customOp) Describe() native.Parameters { return o.Parameters }

func (o *customOp) Apply(s *autograd.Scope, inputs []bridge.Arg, attributes []float64) []*autograd.Tensor {
	defer fault.Name(o.Name)
	if len(inputs) != len(o.Inputs) || len(attributes) != len(o.Attributes) {
		fault.Raise(fault.Type, "takes %d tensors and %d attributes, got %d and %d", len(o.Inputs), len(o.Attributes), len(inputs), len(attributes))
	}
	infos := make([]C.mc_tensor_info, len(inputs))
	for i, input := range inputs {
		(&bridge.Param{Name: o.Inputs[i]}).Check(input)
		if infos[i] = infoOf(input.Object.(*autograd.Tensor)); o.def.dtype != 0 && infos[i].dtype != o.def.dtype {
			fault.Raise(fault.Type, "%s must have dtype %v, got %v; cast it with astype", o.Inputs[i], tensor.DType(o.def.dtype), tensor.DType(infos[i].dtype))
		}
	}
	code := customop.Implementation{Fill: func(in, out []tensor.Dense) {
		s.Block()
		o.runKernel(in, out, attributes)
	}}
	if o.def.backward != nil {
		code.Backward = &callback{
			userData: newUserData(o.def.data, nil), role: "backward", function: o.def.backward, results: len(inputs), op: o, attributes: attributes,
		}
	}
	if o.def.infer != nil || !o.labelled {
		code.Outputs = o.infer(infos, attributes)
	}
	return o.op.Apply(s, code, inputs)
}

func (o *customOp) infer(inputs []C.mc_tensor_info, attributes []float64) (outputs []customop.Output) {
	infos := slices.Repeat(inputs[:1], o.outputs)
	if o.def.infer != nil {
		var pinner runtime.Pinner
		defer pinner.Unpin()
		def, call := o.def, C.mc_infer_call{
			data: o.def.data, attributes: (*C.double)(pinned(&pinner, attributes)), ninputs: C.int32_t(len(inputs)), noutputs: C.int32_t(len(infos)),
			inputs: (*C.mc_tensor_info)(pinned(&pinner, inputs)), outputs: (*C.mc_tensor_info)(pinned(&pinner, infos)),
		}
		callOut("infer", func() C.mc_status { return C.mcgo_infer(&def, &call) })
	}
	for _, info := range infos {
		shape := ints("the shape from infer", &info.shape[0], int(info.ndim), tensor.MaxDims)
		outputs = append(outputs, customop.Output{Shape: shape, DType: handles.DType(int64(info.dtype))})
	}
	return outputs
}

func (o *customOp) runKernel(in, out []tensor.Dense, attributes []float64) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pieces := make([]C.mc_piece, len(in)+len(out))
	for i, d := range slices.Concat(in, out) {
		pinner.Pin(d.Pointer())
		pieces[i] = C.mc_piece{data: d.Pointer(), size: C.int64_t(d.Shape().Size()), dtype: C.mc_dtype(d.DType()), ndim: C.int32_t(d.NDim())}
		writeShape(pieces[i].shape[:], d.Shape())
	}
	def, call := o.def, C.mc_kernel_call{
		data: o.def.data, attributes: (*C.double)(pinned(&pinner, attributes)), ninputs: C.int32_t(len(in)), noutputs: C.int32_t(len(out)),
		inputs: (*C.mc_piece)(pinned(&pinner, pieces)), outputs: &pieces[len(in)],
	}
	callOut("the kernel", func() C.mc_status { return C.mcgo_kernel(&def, &call) })
}

func loadLibrary(path string) (ops []native.Op) {
	// The loader would search the system for a bare name.
	file := C.CString(must(filepath.Abs(path)))
	defer C.free(unsafe.Pointer(file))
	var library *C.mc_op_library
	callOut("loading "+path, func() C.mc_status { return C.mcgo_open_library(file, &library) })
	if library.abi_version < 1 || library.abi_version > C.MC_ABI_VERSION {
		fault.Raise(fault.Value, "%s needs ABI version %d, but this meshcast has %d; rebuild it with this meshcast.h", path, library.abi_version, C.MC_ABI_VERSION)
	}
	var names []string
	for _, def := range array("ops", library.ops, int(library.count), maxTensors) {
		op := newOp(&def)
		ops, names = append(ops, op), append(names, op.Name)
	}
	requireDistinct("a library's ops", names)
	return ops
}

//export mc_op_new
func mc_op_new(def *C.mc_op_def, op *C.mc_handle) (status C.mc_status) {
	defer report("mc_op_new", &status)
	required("op", op)
	*op = C.mc_handle(handles.Add(newOp(required("def", def))))
	return C.MC_OK
}

//export mc_op_load
func mc_op_load(path, name *C.char, op *C.mc_handle) (status C.mc_status) {
	defer report("mc_op_load", &status)
	required("op", op)
	wanted := C.GoString(required("name", name))
	ops := loadLibrary(C.GoString(required("path", path)))
	i := slices.IndexFunc(ops, func(o native.Op) bool { return o.Describe().Name == wanted })
	if i < 0 {
		fault.Raise(fault.Value, "%s has no op named %q", C.GoString(path), wanted)
	}
	*op = C.mc_handle(handles.Add(ops[i]))
	return C.MC_OK
}

// boundOp is an op with its attributes, as an autograd.Callback.
type boundOp struct {
	*customOp
	attributes []float64
}

func bindOp(op C.mc_handle, attributes *C.double) boundOp {
	o := handles.Get[*customOp](handles.ID(op), "a custom op")
	if attributes == nil {
		return boundOp{o, slices.Clone(o.Defaults)}
	}
	return boundOp{o, slices.Clone(unsafe.Slice((*float64)(attributes), len(o.Defaults)))}
}

func (b boundOp) run(s *autograd.Scope, inputs []*autograd.Tensor) []*autograd.Tensor {
	return b.Apply(s, bridge.Pack(inputs).Object.(bridge.List), b.attributes)
}

func (b boundOp) Call(s *autograd.Scope, inputs []*autograd.Tensor) []*autograd.Tensor {
	defer autograd.ReleaseAll(inputs)
	return b.run(s, inputs)
}

func (boundOp) Retain()  {}
func (boundOp) Release() {}

//export mc_op_apply
func mc_op_apply(scope, op C.mc_handle, inputs *C.mc_handle, ninputs C.int32_t, attributes *C.double, results *C.mc_handle, count *C.int32_t) (status C.mc_status) {
	defer report("mc_op_apply", &status)
	giveResults(results, count, func() []*autograd.Tensor {
		return bindOp(op, attributes).run(handles.Scope(handles.ID(scope)), tensorsOf("inputs", inputs, ninputs))
	})
	return C.MC_OK
}

//export mc_op_check
func mc_op_check(scope, op C.mc_handle, inputs *C.mc_handle, ninputs C.int32_t, attributes *C.double) (status C.mc_status) {
	defer report("mc_op_check", &status)
	bound := bindOp(op, attributes)
	err := customop.Check(handles.Scope(handles.ID(scope)), bound.Name, bound, tensorsOf("inputs", inputs, ninputs))
	if mismatch := new(customop.Mismatch); errors.As(err, &mismatch) {
		fault.Raise(fault.Value, "%v", mismatch)
	}
	must(true, err)
	return C.MC_OK
}
