// Package ledger counts what each rank would hold if it had a device of its own.
package ledger

import "sync"

// Account is one rank's bytes, apart from those of dense tensors, which every rank would have.
type Account struct{ live, peak, mark int }

var book struct {
	sync.Mutex
	accounts map[int]*Account
	// dense is what all ranks hold. Its peak has not reached the accounts since it was last unseen.
	dense  Account
	unseen int
	marks  int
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
}

// Charge counts a buffer for its owners, or with nil for every rank. If it is counted already, they are added to its own.
func (e *Entry) Charge(owners []*Account, bytes int) {
	book.Lock()
	defer book.Unlock()
	if e.bytes == 0 {
		e.owners, e.bytes = owners, bytes
		e.post(1)
		return
	}
	if e.owners == nil || owners == nil {
		return
	}
	book.marks++
	for _, owner := range e.owners {
		owner.mark = book.marks
	}
	added := Entry{bytes: e.bytes}
	for _, owner := range owners {
		if owner.mark != book.marks {
			added.owners = append(added.owners, owner)
		}
	}
	if added.owners != nil {
		added.post(1)
		e.owners = append(added.owners, e.owners...)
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
