package bridge

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/random"
)

// Creation changes what creators and random ops do while a user's function runs. A nil Creation changes nothing.
type Creation struct {
	// Layout, if set, places each new tensor.
	Layout func(dense *dist.Spec) *dist.Spec
	// Draw, if set, stands in for a generator's Next.
	Draw func(generator *random.Generator) random.Draw
	// Repeats says that the function has run before, so its ops must not update running statistics again.
	Repeats bool
}

// Place returns the spec that a creator's result should have.
func (c *Creation) Place(dense *dist.Spec) *dist.Spec {
	if c == nil || c.Layout == nil {
		return dense
	}
	return c.Layout(dense)
}

// Next returns the draw that a random op should use.
func (c *Creation) Next(generator *random.Generator) random.Draw {
	if c == nil || c.Draw == nil {
		return generator.Next()
	}
	return c.Draw(generator)
}
