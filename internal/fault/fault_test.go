package fault

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheInnermostOpNamesAnError(t *testing.T) {
	err := Try(func() {
		defer Name("outer")
		defer Name("inner")
		Raise(Index, "got %d", 3)
	})
	require.EqualError(t, err, "inner: got 3")
	require.ErrorIs(t, err, Index)
	require.NotErrorIs(t, err, Value)
}

func TestOnlyCatchStopsAForeignPanic(t *testing.T) {
	require.PanicsWithValue(t, "foreign", func() { _ = Try(func() { panic("foreign") }) })
	err := func() (err error) {
		defer Catch(&err)
		panic("foreign")
	}()
	require.ErrorIs(t, err, Internal)
	require.ErrorContains(t, err, "foreign")
}
