package autoplan

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/internal/estimate"
)

// Notes say how a search came to a plan. Nothing depends on them.
type Notes struct {
	Why []string `json:"why,omitempty"`
	// Recipes has the best form of each of the usual ones.
	Recipes []Recipe `json:"recipes,omitempty"`
	// IsForInference says that no backward pass was planned.
	IsForInference bool `json:"inference,omitempty"`
	// IsCutShort says that the search met its time limit.
	IsCutShort bool `json:"cut_short,omitempty"`
}

// Recipe is what another plan would cost.
type Recipe struct {
	Name      string  `json:"name"`
	Seconds   float64 `json:"seconds"`
	PeakBytes int     `json:"peak_bytes"`
	Fits      bool    `json:"fits"`
}

func (f *search) notes(chosen *verdict) Notes {
	best, found := chosen.candidate, chosen.Estimate
	n := Notes{IsCutShort: f.wasLate.Load(), IsForInference: !f.g.trains}
	say := func(format string, args ...any) { n.Why = append(n.Why, fmt.Sprintf(format, args...)) }
	rows := map[string][]*candidate{}
	var names []string
	for _, c := range f.tried {
		name := c.recipe
		if name == dataParallel && c.stage == 3 {
			name = "stage 3"
		}
		rows[name] = append(rows[name], c)
		if len(rows[name]) == 1 && name != "" {
			names = append(names, name)
		}
	}
	for _, name := range names {
		leanest := slices.MinFunc(rows[name], func(a, b *candidate) int {
			return cmp.Compare(a.PeakBytes, b.PeakBytes)
		})
		c := cmp.Or(f.quickest(rows[name], f.limit), leanest)
		row := Recipe{name + c.options(name), c.Seconds, c.PeakBytes, f.fits(c, f.limit)}
		if c == best {
			row.Seconds, row.PeakBytes = found.Seconds, found.PeakBytes
		}
		n.Recipes = append(n.Recipes, row)
	}
	if f.piped != nil && f.piped != chosen {
		n.Recipes = append(n.Recipes, Recipe{f.piped.plan.headline(), f.piped.Seconds, f.piped.PeakBytes, true})
	}
	slices.SortStableFunc(n.Recipes, func(a, b Recipe) int { return cmp.Compare(a.Seconds, b.Seconds) })
	var among []string
	if f.tried != nil {
		among = append(among, fmt.Sprintf("%d plans that were simulated on %d shapes of mesh", len(f.tried), f.meshes))
	}
	if priced := f.priced.Load(); priced > 0 && f.refusal == "" {
		among = append(among, fmt.Sprintf("%d that were worked out for micro-batches", priced))
	}
	say("It is the quickest that fits in %s a rank, of %s.",
		estimate.Size(int(min(f.limit, 1<<62))), strings.Join(among, " and "))
	if f.refusal != "" {
		say("It has no pipeline: %s.", f.refusal)
	}
	i := slices.IndexFunc(n.Recipes, func(r Recipe) bool { return r.Fits })
	if best != nil && best.recipe != "" {
		say("Its layouts are those of a usual recipe: %s.", best.recipe)
	} else if i >= 0 {
		say("It takes %.2f of the time of the best usual recipe, %s.",
			found.Seconds/cmp.Or(n.Recipes[i].Seconds, 1), n.Recipes[i].Name)
	}
	for _, c := range slices.SortedStableFunc(slices.Values(f.tried), bySeconds) {
		if best != nil && c.mesh == best.mesh && c.Seconds < best.Seconds &&
			!f.fits(c, f.limit) && f.g.samePlaces(c, best) {
			say("At stage %d with %d blocks recomputed it would take %s, but need %s.",
				c.stage, c.recomputed, estimate.Duration(c.Seconds), estimate.Size(c.PeakBytes))
			break
		}
	}
	if f.g.isImpure && f.g.trains {
		say("Nothing is recomputed, since the call changes attributes or draws from a generator of its own.")
	}
	if !f.g.trains {
		say("It is for inference.")
	}
	return n
}

func (c *candidate) options(name string) (text string) {
	if c.stage > 0 && name != "stage 3" {
		text += fmt.Sprintf(", stage %d", c.stage)
	}
	if c.recomputed > 0 {
		text += fmt.Sprintf(", %d blocks recomputed", c.recomputed)
	}
	return text
}

// Group is some parameters or modules that differ only by their index in a list, and have one layout.
type Group struct {
	Entry
	Count int
}

func grouped(entries []Entry) (groups []Group) {
	places := map[string]int{}
	for _, entry := range entries {
		key := fmt.Sprint(estimate.Starred(entry.Name), entry.Placements, entry.Shape)
		if at, isKnown := places[key]; isKnown {
			groups[at].Name, groups[at].Count = estimate.Starred(entry.Name), groups[at].Count+1
		} else {
			places[key] = len(groups)
			groups = append(groups, Group{entry, 1})
		}
	}
	return groups
}

func (p *Plan) recomputed() (entries []Entry) {
	for _, name := range p.Recompute {
		entries = append(entries, Entry{Name: name})
	}
	return entries
}

func (p *Plan) headline() string {
	var dims []string
	for dim, name := range p.Mesh.DimNames() {
		dims = append(dims, fmt.Sprintf("%s=%d", estimate.Printable(name), p.Mesh.Shape()[dim]))
	}
	text := fmt.Sprintf("mesh %s, stage %d, %d modules recomputed",
		strings.Join(dims, " x "), p.Stage, len(p.Recompute))
	if p.Pipeline != nil {
		text += fmt.Sprintf(", %d micro-batches", p.Pipeline.Microbatches)
		if cuts := len(p.Pipeline.SplitAt); cuts > 0 {
			text += fmt.Sprintf(" through %d cuts by %s", cuts, p.Pipeline.Schedule)
		}
	}
	return text
}

// remarks returns the sentences that follow the headline.
func (p *Plan) remarks() (lines []string) {
	if p.Notes.IsCutShort {
		lines = append(lines, "The search met its time limit, so this is the best plan so far.")
	}
	if p.Pipeline != nil {
		lines = append(lines, "Take each step with the plan's step method, which runs the micro-batches.")
		if names := p.Pipeline.SplitAt; len(names) > 0 {
			const mostNames = 8
			if len(names) > mostNames {
				names = slices.Concat(names[:mostNames-2], []string{"..."}, names[len(names)-1:])
			}
			lines = append(lines, "The pipeline is cut before "+strings.Join(names, ", ")+".")
		}
	}
	return append(lines, p.Notes.Why...)
}

// Summary says what was chosen and why, and how the usual recipes compare. The estimate may be nil.
func (p *Plan) Summary(e *estimate.Estimate) string {
	lines := []string{p.headline()}
	for _, why := range p.remarks() {
		lines = append(lines, estimate.Printable(why))
	}
	rows := [][]string{nil, {"tensor", "count", "shape", "placements"}}
	for i, placements := range p.Inputs {
		rows = append(rows, []string{fmt.Sprintf("input %d", i), "1", "", placements.String()})
	}
	for _, g := range grouped(p.Parameters) {
		rows = append(rows, []string{g.Name, strconv.Itoa(g.Count), g.Shape.String(), g.Placements.String()})
	}
	for _, g := range grouped(p.Reshards) {
		rows = append(rows, []string{"into " + g.Name, strconv.Itoa(g.Count), "", g.Placements.String()})
	}
	for _, g := range grouped(p.recomputed()) {
		rows = append(rows, []string{"inside " + g.Name, strconv.Itoa(g.Count), "", "recomputed"})
	}
	if len(p.Notes.Recipes) > 0 {
		rows = append(rows, nil, []string{"recipe", "time", "peak"})
	}
	if e != nil && len(p.Notes.Recipes) > 0 {
		rows = append(rows, []string{"this plan", estimate.Duration(e.Seconds), estimate.Size(e.PeakBytes)})
	}
	for _, r := range p.Notes.Recipes {
		rows = append(rows, []string{
			r.Name, estimate.Duration(r.Seconds),
			estimate.Size(r.PeakBytes) + map[bool]string{false: ", too much"}[r.Fits],
		})
	}
	lines = append(lines, estimate.Table(rows))
	if e != nil {
		lines = append(lines, "", e.Summary())
	}
	return strings.Join(lines, "\n")
}
