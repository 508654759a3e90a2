package bridge

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

type summaryRow struct {
	site      Site
	op, event string
}

type summaryTotal struct{ count, bytes int }

// Summary returns a table of what was converted and moved, by source line.
func (t *Trace) Summary() string {
	var rows []summaryRow
	totals := map[summaryRow]summaryTotal{}
	add := func(row summaryRow, bytes int) {
		total, seen := totals[row]
		if !seen {
			rows = append(rows, row)
		}
		totals[row] = summaryTotal{total.count + 1, total.bytes + bytes}
	}
	conversions, collectives, moved := t.Conversions(), t.Collectives(), 0
	for _, c := range conversions {
		add(summaryRow{c.Site, c.Op, "convert " + c.Argument}, 0)
	}
	for _, c := range collectives {
		add(summaryRow{c.Site, c.Op, c.describe()}, c.Bytes)
		moved += c.Bytes
	}
	for _, c := range t.Transfers() {
		add(summaryRow{c.Site, c.Op, c.describe()}, c.Bytes)
	}
	for _, f := range t.Fallbacks() {
		add(summaryRow{f.Site, f.Op, "fall back"}, 0)
	}
	for _, g := range t.FusedGroups() {
		add(summaryRow{
			g.Site, g.Ops[len(g.Ops)-1],
			fmt.Sprintf("fuse %d ops: %d stored, %d forwarded", len(g.Ops), g.Stored, g.Forwarded),
		}, 0)
	}
	for _, d := range t.DroppedStores() {
		add(summaryRow{d.Site, d.Op, "drop an unread result"}, 0)
	}
	slices.SortStableFunc(rows, func(a, b summaryRow) int {
		return cmp.Or(cmp.Compare(a.site.File, b.site.File), cmp.Compare(a.site.Line, b.site.Line))
	})

	var files []string
	for _, row := range rows {
		files = append(files, row.site.File)
	}
	files = slices.Compact(files)

	var text strings.Builder
	fmt.Fprintf(&text, "conversions: %d, collectives: %d (%s), launches: %d\n",
		len(conversions), len(collectives), formatBytes(moved), t.Launches())
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	if len(rows) > 0 {
		_, _ = fmt.Fprintln(table, "site\top\tevent\tcount\tmoved")
	}
	for _, row := range rows {
		site := Site{shortName(row.site.File, files), row.site.Line}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%d\t%s\n", printable(site.String()), printable(row.op),
			printable(row.event), totals[row].count, formatBytes(totals[row].bytes))
	}
	_ = table.Flush()
	return strings.TrimSuffix(text.String(), "\n") + drawSchedule(t.Schedule())
}

// shortName leaves out a file's folder, unless another file has the same name.
func shortName(file string, files []string) string {
	name := filepath.Base(file)
	if slices.ContainsFunc(files, func(other string) bool { return other != file && filepath.Base(other) == name }) {
		return file
	}
	return name
}

// printable quotes a user's name if it would break the table or command the terminal.
func printable(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(text)
	}
	return text
}

func (c Collective) describe() string {
	text := string(c.Kind)
	if c.MeshDim != "" {
		text += " on " + c.MeshDim
	}
	if c.NoRule {
		text += " (no sharding rule)"
	}
	return text
}

func (c Transfer) describe() string { return fmt.Sprintf("copy from %v to %v", c.From, c.To) }

func formatBytes(bytes int) string {
	size, unit := float64(bytes), ""
	for _, next := range []string{"KiB", "MiB", "GiB", "TiB"} {
		if size >= 1024 {
			size, unit = size/1024, next
		}
	}
	if unit == "" {
		return fmt.Sprintf("%d B", bytes)
	}
	return fmt.Sprintf("%.1f %s", size, unit)
}

// FormatBytes and Printable write a size and a name as a summary does.
func (machinery) FormatBytes(bytes int) string { return formatBytes(bytes) }

func (machinery) Printable(text string) string { return printable(text) }
