package estimate

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

// Summary returns the time and the peak, and what they are made of.
func (e *Estimate) Summary() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%s on %s, with a peak of %s a rank",
		Duration(e.Seconds), Printable(e.Cluster.String()), Size(e.PeakBytes))
	if float64(e.PeakBytes) > e.Cluster.Memory {
		fmt.Fprintf(&text, ", which does not fit in %s", Size(int(e.Cluster.Memory)))
	}
	fmt.Fprintf(&text, "\n%.3g FLOPs; collectives take %s, and kernels wait for %s of that\n",
		e.FLOPs, Duration(e.LinkSeconds), Duration(e.ExposedSeconds))
	if e.Positions > 0 {
		fmt.Fprintf(&text,
			"the first of the pipeline's %d positions is idle for %s; the times below are those of all together\n",
			e.Positions, Duration(e.IdleSeconds))
	}
	if e.Reads > 0 {
		fmt.Fprintf(&text, "the call read %d values, which were taken to be zero\n", e.Reads)
	}
	rows := [][]string{
		{}, {"at the peak", "bytes"},
		{"parameters", Size(e.Split.Parameters)}, {"gradients", Size(e.Split.Gradients)},
		{"optimizer state", Size(e.Split.State)}, {"activations", Size(e.Split.Activations)},
		{}, {"kernels", "time", "share"},
	}
	const mostRows = 12
	modules := e.ByKindOfModule()
	for _, t := range modules[:min(len(modules), mostRows)] {
		rows = append(rows, []string{t.Name, Duration(t.Seconds), e.share(t.Seconds)})
	}
	if len(e.ByCollective) > 0 {
		rows = append(rows, nil, []string{"collectives", "time", "share", "count", "moved"})
	}
	for _, t := range e.ByCollective {
		rows = append(rows, []string{
			t.Name, Duration(t.Seconds), e.share(t.Seconds), strconv.Itoa(t.Count), Size(t.Bytes),
		})
	}
	return text.String() + Table(rows)
}

func (e *Estimate) share(seconds float64) string {
	return fmt.Sprintf("%.0f%%", 100*seconds/cmp.Or(e.Seconds, 1)/float64(max(e.Positions, 1)))
}

// ByKindOfModule is ByModule with the layers of a list added together.
func (e *Estimate) ByKindOfModule() []Total {
	return totals(slices.Clone(e.ByModule), func(t Total) Total { return Total{Starred(t.Name), t.Seconds, 1, 0} })
}

var index = regexp.MustCompile(`\.\d+(\.|$)`)

// Starred puts a star in the place of a dotted name's first index.
func Starred(name string) string {
	if at := index.FindStringSubmatchIndex(name); at != nil {
		return name[:at[0]] + ".*" + name[at[2]:]
	}
	return name
}

// Table lines up rows of cells. An empty row starts another table.
func Table(rows [][]string) string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = Printable(cell)
		}
		_, _ = fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	_ = table.Flush()
	return strings.TrimSuffix(text.String(), "\n")
}

// Printable quotes a user's name if it would break a table or command the terminal.
func Printable(text string) string { return settings.Printable(text) }

// Duration writes seconds with three digits.
func Duration(seconds float64) string {
	switch {
	case seconds >= 100:
		return fmt.Sprintf("%.0f s", seconds)
	case seconds >= 0.9995 || seconds == 0:
		return fmt.Sprintf("%.3g s", seconds)
	case seconds >= 0.9995e-3:
		return fmt.Sprintf("%.3g ms", seconds*1e3)
	default:
		return fmt.Sprintf("%.3g us", seconds*1e6)
	}
}

// Size writes bytes as a trace does.
func Size(bytes int) string { return settings.FormatBytes(bytes) }
