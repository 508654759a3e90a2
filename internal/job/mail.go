package job

import (
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/pool"
)

// Mail goes from one process to another with no meeting. A note announces each letter, and whoever hears the note
// starts to receive the letter. So a sender never waits, and a letter that nobody wants holds nothing up.

// letter is one that this process has heard of.
type letter struct {
	*note
	block  *pool.Block
	chunks []flight
}

func (l *letter) data() []byte { return unsafe.Slice((*byte)(l.block.Pointer()), l.bytes) }

// posting is letters on their way out.
type posting struct {
	chunks []flight
	sent   func()
}

// round is a stretch of the program, to which each letter belongs.
// Those of a round that failed are dropped in the next.
type round struct{ number, failures uint64 }

// Whoever has the turn may use these.
var (
	postings    []posting
	thisRound   round
	lastFailure *note
)

// inTurn runs work, which does not wait, in its place in program order: now, unless steps in the background come first.
// An error there has broken the job, and so the next step raises it.
func inTurn(work func()) {
	turn := Reserve()
	run := func() {
		defer turn.End()
		turn.wait(nil)
		if err := fault.Try(work); err != nil {
			breakJob(err.Error())
		}
	}
	if before := turn.before.Load(); before == nil || before.hasEnded() {
		run()
	} else {
		go run()
	}
}

// NextRound starts a round. Every process must call it at the same point.
func NextRound() {
	posts.Store(0)
	if peers != nil {
		inTurn(func() { thisRound = round{thisRound.number + 1, failures} })
	}
}

var posts atomic.Int64

// NextPost numbers the moves of a round, which every process must count, so that letters can be collected in any order.
func NextPost() int64 { return posts.Add(1) }

// FailRound is Fail, unless this process has told or heard of a failure since the round began.
func FailRound(kind fault.Kind, text string) {
	if peers == nil {
		return
	}
	inTurn(func() {
		if failures == thisRound.failures && broken.Load() == nil {
			announceFailure(&note{kind: failed, errorKind: kind, failures: failures + 1, text: text})
		}
	})
}

// Post starts to send letters, and calls sent once their data is free. Each receiver must Collect its own in order.
func Post(call Call, letters []Message, sent func()) {
	inTurn(func() {
		checkUsable()
		out := posting{sent: sent}
		for _, m := range letters {
			tell([]int{m.Process}, &note{
				kind: mailed, group: thisRound.number, call: call.identity(),
				digest: call.Digest, recipe: call.Recipe, bytes: len(m.Data),
			})
			for chunk := range slices.Chunk(m.Data, chunkBytes) {
				out.chunks = append(out.chunks, flight{world.Send(chunk, m.Process, mailTag), m.Process})
			}
		}
		postings = append(postings, out)
		if tendMail() {
			startPostman()
		}
	})
}

func (p *peer) hearLetter(process int, n *note) {
	l := &letter{note: n, block: pool.Get(max(n.bytes, pool.MinBytes))}
	for chunk := range slices.Chunk(l.data(), chunkBytes) {
		l.chunks = append(l.chunks, flight{world.Receive(chunk, process, mailTag), process})
	}
	p.letters = append(p.letters, l)
}

func haveLanded(chunks []flight) bool {
	return !slices.ContainsFunc(chunks, func(f flight) bool { return !f.Done() })
}

// tendMail frees what has gone or is no longer wanted, and reports whether any data is still on its way.
func tendMail() (isBusy bool) {
	postings = slices.DeleteFunc(postings, func(out posting) bool {
		if !haveLanded(out.chunks) {
			return false
		}
		out.sent()
		return true
	})
	for process := range peers {
		peers[process].letters = slices.DeleteFunc(peers[process].letters, func(l *letter) bool {
			landed := haveLanded(l.chunks)
			isBusy = isBusy || !landed
			if landed && l.group < thisRound.number {
				pool.Put(l.block)
				return true
			}
			return false
		})
	}
	return isBusy || len(postings) > 0
}

var postmanIsOut atomic.Bool

// startPostman keeps data moving while this process computes. Over a network, MPI moves it only inside its own calls.
func startPostman() {
	const interval = time.Millisecond
	if postmanIsOut.Swap(true) {
		return
	}
	go func() {
		for isBusy := true; isBusy; {
			time.Sleep(interval)
			if turn := reserveIfFree(); turn != nil {
				isBusy = false
				_ = fault.Try(func() {
					checkUsable()
					listenToAll()
					isBusy = tendMail()
				})
				postmanIsOut.Store(isBusy)
				turn.End()
			}
		}
	}()
}

// Collect waits for the next letter that a process posted with the same call, and copies it to room,
// which has its size.
func Collect(call Call, from int, room []byte, waiter Waiter) {
	s := &Step{Group: GroupOf([]int{Here.Index, from}), waiter: waiter, turn: Reserve(), text: call.String()}
	defer s.End()
	s.turn.wait(waiter.Interrupt)
	checkUsable()
	l := s.awaitLetter(from, call.identity())
	s.flights = l.chunks
	s.Wait()
	defer pool.Put(l.block)
	tendMail()
	if l.bytes != len(room) || l.digest != call.Digest && l.recipe != call.Recipe {
		fault.Raise(fault.Distributed,
			"%s sent a value that was made from different data to %v. Dense tensors, scalars and seeds "+
				"must be the same in every process; for data that differs by rank, use dist.dtensor_from_local",
			Names([]int{from}), &call)
	}
	copy(room, l.data())
}

func (s *Step) awaitLetter(from int, identity uint64) *letter {
	p, w := &peers[from], s.newWait()
	for w.missing = []int{from}; ; w.idle() {
		if failures != thisRound.failures {
			fault.Raise(lastFailure.errorKind, "%s", lastFailure.text)
		}
		n := next(from)
		i := slices.IndexFunc(p.letters, func(l *letter) bool {
			return l.group == thisRound.number && l.call == identity
		})
		if i >= 0 {
			l := p.letters[i]
			p.letters = slices.Delete(p.letters, i, i+1)
			return l
		}
		if n != nil && n.kind == failed {
			announceFailure(n)
			fault.Raise(n.errorKind, "%s", n.text)
		} else if n != nil {
			w.disagree(from, n)
		}
	}
}
