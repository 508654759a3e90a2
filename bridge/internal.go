package bridge

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/friend"
)

var values = dist.Internal(friend.Key{})

// Internal serves meshcast's own packages.
func Internal(friend.Key) machinery { return machinery{} }

type machinery struct{}

// Site returns the user's line.
func (machinery) Site(s *Settings) Site { return s.host().Site() }

// MapArgs returns a copy of args with f applied to everything but the containers.
func (m machinery) MapArgs(args []Arg, f func(Arg) Arg) []Arg {
	mapped := make([]Arg, len(args))
	for i, a := range args {
		switch items := a.Object.(type) {
		case List:
			mapped[i].Object = List(m.MapArgs(items, f))
		case Slice:
			mapped[i].Object = Slice(m.MapArgs(items[:], f))
		default:
			mapped[i] = f(a)
		}
	}
	return mapped
}
