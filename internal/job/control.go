package job

import (
	"cmp"
	"encoding/binary"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/mpi"
)

const (
	controlTag = 1 + iota
	dataTag
	mailTag
)

type noteKind byte

const (
	// arrived starts a step.
	arrived noteKind = iota
	// failed says that a process raised an error in its share of an op.
	failed
	// asking says where a process has waited for too long, and asks where the others are; answering replies.
	asking
	answering
	// gaveUp says why the job cannot go on.
	gaveUp
	// left is a process's last note.
	left
	// posted is a part of an entry for the Board.
	posted
	// probing says nothing. A library may notice that a connection has closed only when it sends.
	probing
	// mailed announces a letter, and has its round in place of a group.
	mailed
)

// A note is a small message about the job. Those from one process arrive in order.
type note struct {
	kind      noteKind
	errorKind fault.Kind
	// failures counts the errors that the sender has raised or heard of.
	failures                    uint64
	group, call, digest, recipe uint64
	// bytes is the size of a letter.
	bytes int
	text  string
}

const (
	noteHeader = 2 + 7*8
	noteBytes  = 4096
)

func (n *note) encode() []byte {
	text := n.text[:min(len(n.text), noteBytes-noteHeader)]
	data := append(make([]byte, 0, noteHeader+len(text)), byte(n.kind), byte(n.errorKind))
	words := [...]uint64{n.failures, n.group, n.call, n.digest, n.recipe, uint64(n.bytes), uint64(len(text))}
	for _, word := range words {
		data = binary.LittleEndian.AppendUint64(data, word)
	}
	return append(data, text...)
}

func decodeNote(data []byte) *note {
	word := func(i int) uint64 { return binary.LittleEndian.Uint64(data[2+8*i:]) }
	text := strings.ToValidUTF8(string(data[noteHeader:][:word(6)]), "?")
	return &note{
		noteKind(data[0]), fault.Kind(data[1]), word(0), word(1), word(2), word(3), word(4), int(word(5)), text,
	}
}

// peer is what this process has heard from another.
type peer struct {
	buffer  []byte
	reading *mpi.Request
	// inbox has its arrivals and failures that no step has used yet.
	inbox []*note
	// status is where it last said that it was waiting.
	status       string
	asked        bool
	gaveUp, left *note
	// post is the start of an entry for the Board.
	post    string
	letters []*letter
}

// Whoever has the turn may use these.
var (
	peers    []peer
	unsent   []*mpi.Request
	failures uint64
)

// tell sends a note without waiting. If a connection fails, the processes on the others still get the note.
func tell(processes []int, n *note) {
	failure := fault.Try(forgetSent)
	data := n.encode()
	for _, process := range processes {
		if process != Here.Index {
			failure = cmp.Or(failure, fault.Try(func() {
				unsent = append(unsent, world.Send(data, process, controlTag))
			}))
		}
	}
	if failure != nil {
		panic(failure)
	}
}

// forgetSent drops the notes that have gone. It leaves the list as it was if MPI reports an error.
func forgetSent() {
	for _, r := range unsent {
		r.Done()
	}
	unsent = slices.DeleteFunc(unsent, (*mpi.Request).Ended)
}

// listen files one note from a process, and reports whether there was one.
func listen(process int) bool {
	p := &peers[process]
	if p.left != nil || process == Here.Index {
		return false
	}
	if p.reading == nil {
		if p.buffer == nil {
			p.buffer = make([]byte, noteBytes)
		}
		p.reading = world.Receive(p.buffer, process, controlTag)
	}
	if !p.reading.Done() {
		return false
	}
	p.reading = nil
	switch n := decodeNote(p.buffer); n.kind {
	case arrived, failed:
		p.inbox = append(p.inbox, n)
	case asking, answering:
		p.status, p.asked = n.text, p.asked || n.kind == asking
	case gaveUp:
		p.gaveUp = n
	case left:
		p.left = n
	case posted:
		p.hearPost(n.text)
	case mailed:
		p.hearLetter(process, n)
	}
	return true
}

func listenToAll() {
	for process := range peers {
		for listen(process) {
		}
	}
}

// next returns a process's oldest note that still matters, or nil. An arrival
// from before a failure belongs to a step that the failure cut short.
func next(process int) *note {
	for p := &peers[process]; len(p.inbox) > 0 || listen(process); {
		if len(p.inbox) == 0 {
			continue
		}
		if n := p.inbox[0]; n.failures > failures || n.failures == failures && n.kind == arrived {
			return n
		}
		p.inbox = slices.Delete(p.inbox, 0, 1)
	}
	return nil
}

// Fail tells the other processes of an error in this process's share of an op.
// Each raises it at its next step with this one, unless it has met an error itself.
func Fail(kind fault.Kind, text string, waiter Waiter) {
	// The caller has a better error to raise than any from here.
	_ = fault.Try(func() {
		turn := waiter.Turn
		if turn == nil {
			turn = Reserve()
			defer turn.End()
			NoteSetback()
		}
		turn.wait(waiter.Interrupt)
		checkUsable()
		if unraised != nil {
			// The others have had their error, and this one stands for it here.
			unraised = nil
			return
		}
		announceFailure(&note{kind: failed, errorKind: kind, failures: failures + 1, text: text})
	})
}

func announceFailure(n *note) {
	failures, lastFailure = n.failures, n
	tell(Everyone().Processes, n)
}
