package api

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// changeScope returns the id of a scope that differs by one change. It is 0
// whenever the settings are the root's again, so that a thread holds nothing between blocks.
func changeScope(scope int64, change func(*autograd.Scope)) int64 {
	old, root := handles.Scope(scope), handles.RootScope
	// Nesting in the root keeps a thread's earlier scopes from piling up as parents.
	s := root.Nest()
	s.Settings, s.NoGrad, s.Recorder = old.Settings, old.NoGrad, old.Recorder
	change(s)
	if s.NoGrad == root.NoGrad && s.Policy == root.Policy && s.NoFusion == root.NoFusion && s.Device == root.Device && s.Traces == nil && s.Creation == nil && s.Recorder == nil {
		return 0
	}
	return handles.Add(s)
}

// GradEnabled reports whether a scope records ops for backward.
func GradEnabled(scope int64) (enabled bool, err error) {
	defer guard(&err)
	return !handles.Scope(scope).NoGrad, nil
}

// WithGradEnabled returns a scope that does or does not record ops for backward.
func WithGradEnabled(scope int64, enabled bool) (changed int64, err error) {
	defer guard(&err)
	return changeScope(scope, func(s *autograd.Scope) { s.NoGrad = !enabled }), nil
}

var policyNames = []string{bridge.PolicyAuto: "auto", bridge.PolicyWarn: "warn", bridge.PolicyError: "error"}

// Policy returns the name of a scope's conversion policy.
func Policy(scope int64) (name string, err error) {
	defer guard(&err)
	return policyNames[handles.Scope(scope).Policy], nil
}

// WithPolicy returns a scope with the named conversion policy.
func WithPolicy(scope int64, name string) (changed int64, err error) {
	defer guard(&err)
	defer fault.Name("conversion_policy")
	policy := slices.Index(policyNames, name)
	if policy < 0 {
		fault.Raise(fault.Value, "policy must be one of %q, got %q", policyNames, name)
	}
	return changeScope(scope, func(s *autograd.Scope) { s.Policy = bridge.Policy(policy) }), nil
}

// WithTrace returns a scope that does or does not record into the trace.
func WithTrace(scope, trace int64, on bool) (changed int64, err error) {
	defer guard(&err)
	t := traceOf(trace)
	return changeScope(scope, func(s *autograd.Scope) {
		open := s.Traces
		s.Traces = nil
		for _, other := range open {
			if other != t {
				s.Record(other)
			}
		}
		if on {
			s.Record(t)
		}
	}), nil
}
