package api

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

func decodeTensors(ids string) []*autograd.Tensor { return handles.Tensors(decode[[]handles.ID](ids)) }

func requiredCallback(id int64) autograd.Callback {
	return handles.Get[autograd.Callback](id, "a callback")
}

// RequiresGrad reports whether backward reaches the tensor.
func RequiresGrad(tensor int64) (on bool, err error) {
	defer guard(&err)
	return handles.Tensor(tensor).RequiresGrad(), nil
}

// SetRequiresGrad says whether backward should give a leaf a gradient.
func SetRequiresGrad(tensor int64, on bool) (ok bool, err error) {
	defer guard(&err)
	handles.Tensor(tensor).SetRequiresGrad(on)
	return true, nil
}

// IsLeaf reports whether the tensor was not computed from one that requires a gradient.
func IsLeaf(tensor int64) (leaf bool, err error) {
	defer guard(&err)
	return handles.Tensor(tensor).IsLeaf(), nil
}

// GetGrad returns the id of a leaf's gradient, or 0.
func GetGrad(tensor int64) (grad int64, err error) {
	defer guard(&err)
	return handles.AddTensor(handles.Tensor(tensor).Grad()), nil
}

// SetGrad replaces a tensor's gradient, or with 0, clears it.
func SetGrad(scope, tensor, grad int64) (ok bool, err error) {
	defer guard(&err)
	handles.Scope(scope).SetGrad(handles.Tensor(tensor), handles.OptionalTensor(grad))
	return true, nil
}

// Backward adds the output's gradient to the leaves. The seed may be 0.
func Backward(scope, output, seed int64, retainGraph, createGraph bool) (ok bool, err error) {
	defer guard(&err)
	options := autograd.GradOptions{RetainGraph: retainGraph, CreateGraph: createGraph}
	handles.Scope(scope).Backward(handles.Tensor(output), handles.OptionalTensor(seed), options)
	return true, nil
}

// Grad returns the ids of the inputs' gradients. Seeds may be null, or hold 0.
func Grad(scope int64, outputs, inputs, seeds string, retainGraph, createGraph, allowUnused bool) (grads string, err error) {
	defer guard(&err)
	options := autograd.GradOptions{RetainGraph: retainGraph, CreateGraph: createGraph, AllowUnused: allowUnused}
	return encode(handles.AddTensors(handles.Scope(scope).Grad(decodeTensors(outputs), decodeTensors(inputs), decodeTensors(seeds), options))), nil
}

type hookRemover func()

// RegisterHook adds a hook to a tensor, and returns an id for RemoveHook. Releasing that id leaves the hook on.
func RegisterHook(tensor, callback int64) (hook int64, err error) {
	defer guard(&err)
	return handles.Add(hookRemover(handles.Tensor(tensor).RegisterHook(requiredCallback(callback)))), nil
}

// RemoveHook takes a hook off its tensor.
func RemoveHook(hook int64) (ok bool, err error) {
	defer guard(&err)
	handles.Get[hookRemover](hook, "a hook")()
	return true, nil
}

// ApplyFunction runs an autograd.Function, and returns its results' ids.
func ApplyFunction(scope int64, name, inputNames, inputs string, forward, backward int64) (results string, err error) {
	defer guard(&err)
	fn := autograd.Function{Name: name, Inputs: decode[[]string](inputNames), Forward: requiredCallback(forward), Backward: requiredCallback(backward)}
	return encode(handles.AddTensors(handles.Scope(scope).ApplyFunction(fn, decodeTensors(inputs)))), nil
}

// MakeLeaf has the new result of a creation function require a gradient. Errors name that function.
func MakeLeaf(op string, tensor int64) (ok bool, err error) {
	defer guard(&err)
	if failure := fault.Try(func() { handles.Tensor(tensor).SetRequiresGrad(true) }); failure != nil {
		renamed := fault.From(failure)
		renamed.Op = op
		panic(renamed)
	}
	return true, nil
}
