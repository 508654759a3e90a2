package draw

import (
	"fmt"
	"html"
	"slices"
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/dist"
)

// A drawing shows at most this many blocks each way, and ranks in a list.
const shownBlocks, shownRanks = 16, 8

// Drawing is a table of a tensor's blocks, with the ranks that hold each.
type Drawing struct {
	title string
	// cells has the columns' index ranges in its first row, and the rows' in its first column.
	cells [][]string
	notes []string
}

// New draws a layout.
func New(spec *dist.Spec) Drawing {
	d := Drawing{title: spec.String()}
	if !spec.IsDist() {
		d.notes = []string{"dense: every process has the whole tensor"}
		return d
	}
	d.title += fmt.Sprintf(" with dims %q", spec.Mesh.DimNames())
	down, across := splitAxes(spec)
	var rows, columns headings
	holders, ranks := map[[2]int][]int{}, spec.Mesh.Ranks()
	var idle []int
	for position, box := range spec.Boxes() {
		if box.Shape().Size() == 0 {
			idle = append(idle, ranks[position])
			continue
		}
		cell := [2]int{rows.index(ranges(box, down)), columns.index(ranges(box, across))}
		holders[cell] = append(holders[cell], ranks[position])
	}
	if len(holders) > 0 {
		d.cells = [][]string{append([]string{""}, columns.shown...)}
	}
	for row, heading := range rows.shown {
		line := []string{heading}
		for column := range columns.shown {
			line = append(line, listRanks(holders[[2]int{row, column}]))
		}
		d.cells = append(d.cells, line)
	}
	for dim, p := range spec.Placements {
		if p.IsPartial() {
			d.notes = append(d.notes,
				fmt.Sprintf("along %q, each rank holds an addend of its block", spec.Mesh.DimNames()[dim]))
		}
	}
	if idle != nil {
		d.notes = append(d.notes, "empty on "+listRanks(idle))
	}
	if rows.more || columns.more {
		d.notes = append(d.notes, fmt.Sprintf("only the first %d blocks each way are shown", shownBlocks))
	}
	return d
}

// splitAxes runs the last sharded axis across the page, unless it is a matrix's first, and the other sharded ones down.
func splitAxes(spec *dist.Spec) (down, across []int) {
	var sharded []int
	for axis := range spec.Shape {
		if spec.IsSharded(axis) {
			sharded = append(sharded, axis)
		}
	}
	switch last := len(sharded) - 1; {
	case spec.NDim() == 0:
		return nil, nil
	case spec.NDim() == 1:
		return nil, []int{0}
	case last < 0 || sharded[last] == 0:
		return []int{0}, []int{1}
	case last == 0:
		return []int{0}, sharded
	default:
		return sharded[:last], sharded[last:]
	}
}

// ranges writes a box's extent on some axes as an index, such as [:, 0:3].
func ranges(box dist.Box, axes []int) string {
	if axes == nil {
		return ""
	}
	parts := slices.Repeat([]string{":"}, axes[len(axes)-1]+1)
	for _, axis := range axes {
		parts[axis] = fmt.Sprintf("%d:%d", box.Corner[axis], box.Corner[axis]+box.Shape()[axis])
	}
	return "[" + strings.Join(parts, ", ") + "]"
}

// headings numbers the first few distinct ranges. Mesh order meets an axis's chunks in their own order.
type headings struct {
	shown []string
	more  bool
}

func (h *headings) index(heading string) int {
	if i := slices.Index(h.shown, heading); i >= 0 {
		return i
	}
	if len(h.shown) == shownBlocks {
		h.more = true
		return -1
	}
	h.shown = append(h.shown, heading)
	return len(h.shown) - 1
}

func listRanks(ranks []int) string {
	if len(ranks) == 1 {
		return "rank " + strconv.Itoa(ranks[0])
	}
	var parts []string
	for _, rank := range ranks[:min(len(ranks), shownRanks)] {
		parts = append(parts, strconv.Itoa(rank))
	}
	if len(ranks) > shownRanks {
		parts[shownRanks-1] += fmt.Sprintf(" and %d more", len(ranks)-shownRanks)
	}
	return "ranks " + strings.Join(parts, ", ")
}

// String returns the drawing for a terminal, in ASCII apart from the mesh dims' names.
func (d Drawing) String() string {
	lines := []string{d.title}
	if d.cells != nil {
		widths := make([]int, len(d.cells[0]))
		for _, row := range d.cells {
			for column, cell := range row {
				widths[column] = max(widths[column], len(cell))
			}
		}
		rule := strings.Repeat(" ", widths[0]) + " +"
		for _, width := range widths[1:] {
			rule += strings.Repeat("-", width+2) + "+"
		}
		for i, row := range d.cells {
			line, wall := "", " | "
			if i == 0 {
				wall = "   "
			}
			for column, cell := range row {
				line += fmt.Sprintf("%-*s%s", widths[column], cell, wall)
			}
			line = strings.TrimRight(line, " ")
			if line != "" {
				lines = append(lines, line)
			}
			lines = append(lines, rule)
		}
	}
	return strings.Join(append(lines, d.notes...), "\n")
}

// HTML returns the drawing for a notebook.
func (d Drawing) HTML() string {
	var page strings.Builder
	fmt.Fprintf(&page, `<div><code>%s</code><table style="border-collapse:collapse">`, html.EscapeString(d.title))
	block := 0
	for i, row := range d.cells {
		page.WriteString("<tr>")
		for column, cell := range row {
			if i == 0 || column == 0 {
				fmt.Fprintf(&page, "<th>%s</th>", cell)
				continue
			}
			// Steps of the golden angle keep neighbours' hues apart.
			const style = "background:hsl(%d,60%%,85%%);color:#000;border:1px solid #666;padding:1em;text-align:center"
			fmt.Fprintf(&page, `<td style="`+style+`">%s</td>`, (210+block*137)%360, cell)
			block++
		}
		page.WriteString("</tr>")
	}
	page.WriteString("</table>")
	for _, note := range d.notes {
		fmt.Fprintf(&page, "<div>%s</div>", html.EscapeString(note))
	}
	return page.String() + "</div>"
}
