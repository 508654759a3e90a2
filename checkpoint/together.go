package checkpoint

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
)

// attempt returns whatever work raises.
func attempt(work func()) (err error) {
	defer fault.Catch(&err)
	work()
	return nil
}

// together runs work, which must not communicate, and returns what it gave in each
// process. If it raises an error in any, every process raises the first.
func together(c *dist.Context, topic string, work func() []byte) [][]byte {
	var mine []byte
	err := attempt(func() { mine = append([]byte{0}, work()...) })
	if err != nil {
		failure := fault.From(err)
		mine = append([]byte{byte(failure.Kind)}, failure.Message...)
	}
	all := c.AllGatherBytes(topic, mine)
	for process, theirs := range all {
		switch {
		case theirs[0] == 0:
			all[process] = theirs[1:]
		case process == dist.ProcessIndex():
			panic(err)
		default:
			fault.Raise(fault.Kind(theirs[0]), "%s", theirs[1:])
		}
	}
	return all
}

// everyone is together for work that gives nothing.
func everyone(c *dist.Context, topic string, work func()) {
	together(c, topic, func() []byte { work(); return nil })
}

func isLeader() bool { return dist.ProcessIndex() == 0 }

// patient runs steps that lie between collectives. It keeps the first failure and
// skips the rest, since raising at once would leave the other processes waiting.
type patient struct{ failure error }

func (p *patient) do(step func()) {
	if p.failure == nil {
		p.failure = attempt(step)
	}
}

func (p *patient) raise() {
	if p.failure != nil {
		panic(p.failure)
	}
}
