package autoplan

import (
	"html"

	"github.com/meshcast/meshcast/internal/estimate"
)

// page returns one self-contained HTML page. Either the plan or the estimate may be nil.
func page(p *Plan, e *estimate.Estimate) string {
	if p == nil {
		return "<pre>" + html.EscapeString(e.Summary())
	}
	return "<pre>" + html.EscapeString(p.Summary(e))
}
