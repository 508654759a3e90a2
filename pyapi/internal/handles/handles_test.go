package handles

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAVacancyReusesASlotButNeverAnID(t *testing.T) {
	before, first, second := Count(), Add("first"), Add("second")
	var vacancy Vacancy
	vacancy.Release(first)
	vacancy.Release(second)
	third := vacancy.Add("third")
	require.Equal(t, uint32(second), uint32(third))
	for _, gone := range []ID{first, second} {
		require.Panics(t, func() { Get[string](gone, "a string") })
		require.Panics(t, func() { vacancy.Release(gone) })
	}
	require.Equal(t, "third", Get[string](third, "a string"))
	vacancy.Release(third)
	vacancy.Close()
	require.Equal(t, before, Count())
}
