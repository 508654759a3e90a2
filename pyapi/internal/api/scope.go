// Scopes: each "with" function gives a copy of a scope with one setting changed

package api

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
	"github.com/meshcast/meshcast/tensor"
)

// copyOf nests in the root, which keeps a thread's earlier scopes from piling up as parents.
func copyOf(scope Scope) Scope {
	s := handles.RootScope.Nest()
	s.Settings, s.NoGrad, s.Recorder = scope.Settings, scope.NoGrad, scope.Recorder
	return s
}

// ScopeGrad says whether a scope records ops for backward.
func ScopeGrad(scope Scope) (enabled bool) { return !scope.NoGrad }

// ScopeWithGrad does or does not record ops for backward.
func ScopeWithGrad(scope Scope, enabled bool) (changed Scope) {
	changed = copyOf(scope)
	changed.NoGrad = !enabled
	return changed
}

// ScopeFusion says whether a scope defers elementwise work.
func ScopeFusion(scope Scope) (enabled bool) { return !scope.NoFusion }

// ScopeWithFusion does or does not defer elementwise work.
func ScopeWithFusion(scope Scope, enabled bool) (changed Scope) {
	changed = copyOf(scope)
	changed.NoFusion = !enabled
	return changed
}

// Precision is the dtype in which autocast runs products.
type Precision int32

// The precisions. With the first, nothing is cast.
const (
	PrecisionOwn Precision = iota
	PrecisionFloat16
	PrecisionBfloat16
)

var precisions = []DType{0, tensor.Float16, tensor.BFloat16}

// ScopeAutocast gives a scope's autocast.
func ScopeAutocast(scope Scope) (precision Precision) {
	return Precision(slices.Index(precisions, scope.Autocast))
}

// ScopeWithAutocast runs products in a 16-bit dtype, and sums, norms and losses in float32.
func ScopeWithAutocast(scope Scope, precision Precision) (changed Scope) {
	changed = copyOf(scope)
	changed.Autocast = precisions[precision]
	return changed
}

// Policy says what happens when a dense tensor meets a distributed one.
type Policy int32

// The policies, in bridge's order.
const (
	PolicyAuto Policy = iota
	PolicyWarn
	PolicyError
)

// ScopePolicy gives a scope's conversion policy.
func ScopePolicy(scope Scope) (policy Policy) { return Policy(scope.Policy) }

// ScopeWithPolicy has another conversion policy.
func ScopeWithPolicy(scope Scope, policy Policy) (changed Scope) {
	changed = copyOf(scope)
	changed.Policy = bridge.Policy(policy)
	return changed
}

// ScopeDevice gives the device on which a scope makes tensors.
func ScopeDevice(scope Scope) (device Device) {
	if Device(scope.Device) > DeviceCUDA {
		// This says what is wrong with MESHCAST_DEVICE.
		scope.Device.Require()
	}
	return Device(scope.Device)
}

// ScopeWithDevice makes its tensors on another device.
func ScopeWithDevice(scope Scope, device Device) (changed Scope) {
	changed = copyOf(scope)
	changed.Device = device.open()
	return changed
}

// ScopeWithTrace records into one more trace.
func ScopeWithTrace(scope Scope, trace Trace) (changed Scope) {
	changed = ScopeWithoutTrace(scope, trace)
	changed.Record(trace)
	return changed
}

// ScopeWithoutTrace does not record into the trace.
func ScopeWithoutTrace(scope Scope, trace Trace) (changed Scope) {
	changed = copyOf(scope)
	changed.Traces = nil
	for _, other := range scope.Traces {
		if other != trace {
			changed.Record(other)
		}
	}
	return changed
}
