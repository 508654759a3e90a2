package checkpoint

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"syscall"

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
		mine = encodeFailure(fault.From(err))
	}
	all := c.AllGatherBytes(topic, mine)
	for process, theirs := range all {
		switch {
		case theirs[0] == 0:
			all[process] = theirs[1:]
		case process == dist.ProcessIndex():
			panic(err)
		default:
			panic(decodeFailure(theirs))
		}
	}
	return all
}

// encodeFailure gives the kind, the cause as an errno or 0, and the message. That is all that
// errors.Is can ask about a file, so every process takes the same branch on the error.
func encodeFailure(failure *fault.Error) []byte {
	errno, found := errors.AsType[syscall.Errno](failure)
	if !found && errors.Is(failure, fs.ErrNotExist) {
		errno = syscall.ENOENT
	}
	return append(binary.BigEndian.AppendUint16([]byte{byte(failure.Kind)}, uint16(errno)), failure.Message...)
}

func decodeFailure(data []byte) *fault.Error {
	failure := fault.New(fault.Kind(data[0]), "%s", data[3:])
	if errno := syscall.Errno(binary.BigEndian.Uint16(data[1:])); errno != 0 {
		failure.Cause = errno
	}
	return failure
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

// requireAgreement refuses to save what differs between processes, since only one version
// could come back. describe returns a line for each item.
func requireAgreement(c *dist.Context, what string, describe func() []byte) {
	if dist.ProcessCount() == 1 {
		return
	}
	var description []byte
	digests := together(c, "a digest of what to save", func() []byte {
		description = append(describe(), "nothing more"...)
		digest := sha256.Sum256(description)
		return digest[:]
	})
	other := firstToDiffer(digests)
	if other < 0 {
		return
	}
	all := c.AllGatherBytes("a description of what to save", description)
	first, second := strings.Split(string(all[0]), "\n"), strings.Split(string(all[other]), "\n")
	line := 0
	for first[line] == second[line] {
		line++
	}
	fault.Raise(fault.Distributed,
		"%s must be the same in every process, in the same order, but process 0 has %s where process %d has %s; "+
			"keep what differs by rank in a sharded tensor", what, first[line], other, second[line])
}

// firstToDiffer returns a process that gave something else than process 0, or -1.
func firstToDiffer(given [][]byte) int {
	return slices.IndexFunc(given, func(theirs []byte) bool { return !bytes.Equal(theirs, given[0]) })
}
