// Package ledger counts what each rank would hold if it had a device of its own.
package ledger

import (
	"slices"
	"sync"
)

// Account is one rank's bytes, apart from those of dense tensors, which every rank would have.
type Account struct{ live, peak int }

var book struct {
	sync.Mutex
	accounts map[int]*Account
	// dense is what all ranks hold. Its peak has not reached the accounts since it was last unseen.
	dense  Account
	unseen int
}

// Accounts returns the account of each rank.
func Accounts(ranks []int) []*Account {
	book.Lock()
	defer book.Unlock()
	if book.accounts == nil {
		book.accounts = map[int]*Account{}
	}
	all := make([]*Account, len(ranks))
	for i, rank := range ranks {
		if book.accounts[rank] == nil {
			book.accounts[rank] = &Account{peak: book.dense.peak}
		}
		all[i] = book.accounts[rank]
	}
	return all
}

// Entry is one buffer. The zero Entry is not in the book.
type Entry struct {
	// owners is nil for a dense tensor.
	owners []*Account
	// sizes, if set, has each owner's bytes.
	sizes []int
	bytes int
	// known is the set of owners, once a view has asked about many.
	known map[*Account]bool
}

// Charge counts a buffer for its owners, or with nil for every rank.
// If it is counted already, they are added to its own.
func (e *Entry) Charge(owners []*Account, bytes int) {
	book.Lock()
	defer book.Unlock()
	if e.bytes == 0 {
		e.owners, e.bytes = slices.Clip(owners), bytes
		e.post(1)
		return
	}
	if len(e.owners) == 0 || len(owners) == 0 {
		return
	}
	if len(owners) <= len(e.owners) && slices.Equal(owners, e.owners[:len(owners)]) {
		return
	}
	before := len(e.owners)
	for _, owner := range owners {
		e.include(owner)
	}
	if len(e.owners) > before {
		(&Entry{owners: e.owners[before:], bytes: e.bytes}).post(1)
	}
}

// include lists an owner once, in a time that does not grow with the list.
func (e *Entry) include(owner *Account) {
	const few = 16
	if e.known == nil && len(e.owners) > few {
		e.known = make(map[*Account]bool, len(e.owners))
		for _, each := range e.owners {
			e.known[each] = true
		}
	}
	if e.known[owner] || e.known == nil && slices.Contains(e.owners, owner) {
		return
	}
	e.owners = append(e.owners, owner)
	if e.known != nil {
		e.known[owner] = true
	}
}

// ChargeEach opens an entry with a size for each owner.
func (e *Entry) ChargeEach(owners []*Account, sizes []int) {
	book.Lock()
	defer book.Unlock()
	e.owners, e.sizes, e.bytes = owners, sizes, 1
	e.post(1)
}

// Close takes the buffer out of the book, if it is there.
func (e *Entry) Close() {
	book.Lock()
	defer book.Unlock()
	e.post(-1)
	*e = Entry{}
}

func (e *Entry) post(sign int) {
	if e.owners == nil {
		book.dense.live += sign * e.bytes
		book.dense.peak = max(book.dense.peak, book.dense.live)
		if sign > 0 {
			book.unseen = max(book.unseen, book.dense.live)
		}
		return
	}
	spreadDensePeak()
	for i, owner := range e.owners {
		if e.sizes != nil {
			owner.live += sign * e.sizes[i]
		} else {
			owner.live += sign * e.bytes
		}
		owner.peak = max(owner.peak, owner.live+book.dense.live)
	}
}

// spreadDensePeak runs only before an account changes, so that dense ops do not visit every rank.
func spreadDensePeak() {
	if book.unseen > 0 {
		for _, account := range book.accounts {
			account.peak = max(account.peak, account.live+book.unseen)
		}
		book.unseen = 0
	}
}

// Read returns the bytes that a rank would hold now, and the most that it would have held.
func Read(rank int) (live, peak int) {
	book.Lock()
	defer book.Unlock()
	spreadDensePeak()
	if account := book.accounts[rank]; account != nil {
		return account.live + book.dense.live, account.peak
	}
	return book.dense.live, book.dense.peak
}

// ResetPeak starts every peak again from the bytes that are live now.
func ResetPeak() {
	book.Lock()
	defer book.Unlock()
	book.dense.peak, book.unseen = book.dense.live, 0
	for _, account := range book.accounts {
		account.peak = account.live + book.dense.live
	}
}
