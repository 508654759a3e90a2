package autoplan

import (
	"cmp"
	_ "embed"
	"fmt"
	"html/template"
	"strings"
	"sync"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/estimate"
	"github.com/meshcast/meshcast/internal/fault"
)

//go:embed page.html
var pageText string

var pageTemplate = sync.OnceValue(func() *template.Template {
	functions := template.FuncMap{"duration": estimate.Duration, "size": estimate.Size}
	return template.Must(template.New("page").Funcs(functions).Parse(pageText))
})

// The charts are drawn in these units, and stretched to the page.
const chartWidth, chartHeight = 1000.0, 200.0

type view struct {
	Plan     *Plan
	Estimate *estimate.Estimate
	Title    string
	Why      []string
	Dims     []string
	Layouts  []layoutRow
	Areas    []area
	Bars     []bar
	Ticks    []string
	Modules  []estimate.Total
}

type layoutRow struct {
	Name, Shape string
	Count       int
	Placements  dist.Placements
}

// area is one use of memory, stacked on those that come after it.
type area struct {
	Class, Name, Points string
	Bytes               int
}

type bar struct {
	Class, Label string
	X, Y, Width  float64
}

// page returns one self-contained HTML page. Either the plan or the estimate may be nil.
func page(p *Plan, e *estimate.Estimate) string {
	v := &view{Plan: p, Estimate: e, Title: "Estimate"}
	if p != nil {
		v.describe(p)
	}
	if e != nil {
		v.drawMemory(e)
		v.drawTimeline(e)
	}
	var text strings.Builder
	if err := pageTemplate().Execute(&text, v); err != nil {
		fault.Raise(fault.Value, "the page cannot be written: %v", err)
	}
	return text.String()
}

func (v *view) describe(p *Plan) {
	v.Title, v.Why, v.Dims = "Plan: "+p.headline(), p.remarks(), p.Mesh.DimNames()
	for i, placements := range p.Inputs {
		v.Layouts = append(v.Layouts, layoutRow{fmt.Sprintf("input %d", i), "", 1, placements})
	}
	for _, g := range grouped(p.Parameters) {
		v.Layouts = append(v.Layouts, layoutRow{g.Name, g.Shape.String(), g.Count, g.Placements})
	}
	for _, g := range grouped(p.Reshards) {
		v.Layouts = append(v.Layouts, layoutRow{g.Name, "its argument", g.Count, g.Placements})
	}
	for _, g := range grouped(p.recomputed()) {
		v.Layouts = append(v.Layouts, layoutRow{g.Name, "recomputed", g.Count, nil})
	}
}

func (v *view) drawMemory(e *estimate.Estimate) {
	stacked := func(s estimate.Split) [4]int {
		return [4]int{s.Activations, s.Gradients, s.State, s.Parameters}
	}
	for i, name := range []string{"activations", "gradients", "optimizer state", "parameters"} {
		points := fmt.Appendf(nil, "0,%g", chartHeight)
		for at, b := range e.Timeline {
			bytes, uses, end := 0, stacked(b.Memory), e.Seconds
			for _, each := range uses[i:] {
				bytes += each
			}
			if at+1 < len(e.Timeline) {
				end = e.Timeline[at+1].Start
			}
			y := chartHeight * (1 - float64(bytes)/float64(max(e.PeakBytes, 1)))
			points = fmt.Appendf(points, " %.1f,%.1f %.1f,%.1f", v.x(b.Start), y, v.x(end), y)
		}
		points = fmt.Appendf(points, " %g,%g", chartWidth, chartHeight)
		v.Areas = append(v.Areas, area{strings.Fields(name)[0], name, string(points), stacked(e.Split)[i]})
	}
}

func (v *view) x(seconds float64) float64 {
	return chartWidth * seconds / cmp.Or(v.Estimate.Seconds, 1)
}

func (v *view) drawTimeline(e *estimate.Estimate) {
	const ticks, secondRow, mostModules = 4, 34, 12
	for _, b := range e.Timeline {
		class := map[bool]string{false: "forward", true: "backward"}[b.Backward]
		v.Bars = append(v.Bars, bar{
			class, b.Name + ": " + estimate.Duration(b.Seconds), v.x(b.Start), 0, v.x(b.Seconds),
		})
	}
	// Of those that are too close to tell apart, only the first is drawn.
	const narrowest = 0.5
	drawn := map[bool]float64{}
	for _, c := range e.Collectives {
		if c.Offstage || v.x(c.Start+c.Seconds) < drawn[c.Overlaps] {
			continue
		}
		drawn[c.Overlaps] = v.x(c.Start+c.Seconds) + narrowest
		class := map[bool]string{false: "waited", true: "hidden"}[c.Overlaps]
		label := fmt.Sprintf("%s on %s, %s: %s", c.Kind, cmp.Or(c.MeshDim, "the mesh"),
			estimate.Size(c.Bytes), estimate.Duration(c.Seconds))
		v.Bars = append(v.Bars, bar{class, label, v.x(c.Start), secondRow, v.x(c.Seconds)})
	}
	for i := range ticks + 1 {
		v.Ticks = append(v.Ticks, estimate.Duration(e.Seconds*float64(i)/ticks))
	}
	v.Modules = e.ByKindOfModule()
	v.Modules = v.Modules[:min(len(v.Modules), mostModules)]
}
