package api

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// Sync computes every deferred result that is still held.
func Sync(scope int64) (ok bool, err error) {
	defer guard(&err)
	handles.Scope(scope).Sync()
	return true, nil
}

// FusionEnabled reports whether a scope defers elementwise work.
func FusionEnabled(scope int64) (enabled bool, err error) {
	defer guard(&err)
	return !handles.Scope(scope).NoFusion, nil
}

// WithFusion returns a scope that does or does not defer elementwise work.
func WithFusion(scope int64, enabled bool) (changed int64, err error) {
	defer guard(&err)
	return changeScope(scope, func(s *autograd.Scope) { s.NoFusion = !enabled }), nil
}

// TraceFusedGroups returns the ops, stored results, forwarded reads and site of each fused group.
func TraceFusedGroups(trace int64) (rows string, err error) {
	defer guard(&err)
	all := [][]any{}
	for _, g := range traceOf(trace).FusedGroups() {
		all = append(all, []any{g.Ops, g.Stored, g.Forwarded, g.Site.String()})
	}
	return encode(all), nil
}

// TraceDroppedStores returns the op and site of each op that never had to run.
func TraceDroppedStores(trace int64) (rows string, err error) {
	defer guard(&err)
	all := [][]any{}
	for _, d := range traceOf(trace).DroppedStores() {
		all = append(all, []any{d.Op, d.Site.String()})
	}
	return encode(all), nil
}
