package job

import (
	"encoding/hex"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/meshcast/meshcast/internal/fault"
)

// Board is a store of a few keys, of which every process has a copy. It is how GPU libraries find each other.
// Any goroutine may use it at any time: its notes travel with whoever has the turn.
type Board struct{}

var board = struct {
	sync.Mutex
	values map[string]string
	// outbox has the entries that no other process has been told of.
	outbox []string
	// visiting is set while a goroutine waits for the turn, just to send and to listen.
	visiting bool
}{values: map[string]string{}}

// Put tells every process a key's value.
func (Board) Put(key, value string) {
	board.Lock()
	defer board.Unlock()
	board.values[key] = value
	board.outbox = append(board.outbox, hex.EncodeToString([]byte(key))+"="+hex.EncodeToString([]byte(value))+";")
	visit()
}

// Get returns a key's value, and waits for at most the given time for some process to put it.
func (Board) Get(key string, patience time.Duration) (value string, found bool) {
	for start := time.Now(); ; time.Sleep(longestNap) {
		board.Lock()
		value, found = board.values[key]
		if !found {
			visit()
		}
		board.Unlock()
		if found || time.Since(start) >= patience || broken.Load() != nil {
			return value, found
		}
	}
}

// visit needs the board locked.
func visit() {
	if board.visiting || Here.Count == 1 {
		return
	}
	board.visiting = true
	go func() {
		turn := Reserve()
		defer turn.End()
		turn.wait(nil)
		board.Lock()
		board.visiting = false
		board.Unlock()
		_ = fault.Try(func() {
			checkUsable()
			sendPosts()
			listenToAll()
		})
	}()
}

// sendPosts needs the turn.
func sendPosts() {
	board.Lock()
	entries := strings.Join(board.outbox, "")
	board.outbox = nil
	board.Unlock()
	for part := range slices.Chunk([]byte(entries), noteBytes-noteHeader) {
		tell(Everyone().Processes, &note{kind: posted, text: string(part)})
	}
}

// hearPost files the entries that a part completes.
func (p *peer) hearPost(part string) {
	entries := strings.Split(p.post+part, ";")
	p.post = entries[len(entries)-1]
	board.Lock()
	defer board.Unlock()
	for _, entry := range entries[:len(entries)-1] {
		left, right, _ := strings.Cut(entry, "=")
		key, _ := hex.DecodeString(left)
		value, _ := hex.DecodeString(right)
		board.values[string(key)] = string(value)
	}
}
