package thread

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestASlotNestsAndIsSharedOnlyWithDeputies(t *testing.T) {
	var slot Slot
	seenBy := func(prepare func() (stop func())) any {
		seen := make(chan any)
		go func() {
			stop := prepare()
			value := slot.Get()
			stop()
			seen <- value
		}()
		return <-seen
	}
	restoreOuter := slot.Set("outer")
	restoreInner := slot.Set("inner")
	owner := Owner()
	assert.Equal(t, "inner", seenBy(func() func() { return ActFor(owner) }))
	assert.Nil(t, seenBy(func() func() { return func() {} }))
	restoreInner()
	assert.Equal(t, "outer", slot.Get())
	assert.True(t, slot.InUse())
	restoreOuter()
	assert.Nil(t, slot.Get())
	assert.False(t, slot.InUse())
}
