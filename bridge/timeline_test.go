package bridge

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSpansThatCrossGoOnSeparateTracks(t *testing.T) {
	tracks := map[string]int{}
	for _, e := range spanEvents([]span{
		{op: "step", start: 1, end: 4}, {op: "outer", start: 1, end: 10}, {op: "crossing", start: 5, end: 12}, {op: "later", start: 10, end: 11},
	}) {
		if e.Phase == "X" {
			tracks[e.Name] = e.Track - firstOpTrack
		}
	}
	require.Equal(t, map[string]int{"outer": 0, "step": 0, "crossing": 1, "later": 0}, tracks)
}

func TestSummaryTellsFilesApartAndQuotesControlCharacters(t *testing.T) {
	trace := Trace{conversions: []Conversion{
		{Op: "a\x1b[2J", Argument: "x", Site: Site{"one/model.py", 3}},
		{Op: "add", Argument: "x", Site: Site{"two/model.py", 3}},
		{Op: "add", Argument: "x", Site: Site{"two/train.py", 3}},
	}}
	require.Regexp(t, `\none/model.py:3 +"a\\x1b\[2J" .*\ntwo/model.py:3 .*\ntrain.py:3 `, trace.Summary())
}
