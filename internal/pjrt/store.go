package pjrt

import (
	"runtime"
	"sync"
	"time"
	"unsafe"

	"github.com/meshcast/meshcast/internal/clib"
)

// Store is how the plugins of several processes find each other. A plugin calls it from threads of its own.
type Store interface {
	Put(key, value string)
	// Get returns what any process has put, and waits for that for at most the given time.
	Get(key string, patience time.Duration) (value string, found bool)
}

// storeArguments is the struct of one of the callbacks.
type storeArguments struct {
	_, _, key, keySize uintptr
	// rest is laid out differently for each.
	rest [6]uintptr
}

// callbacksOf returns C functions for a store, or none. They are never freed.
func callbacksOf(store Store) (get, put, tryGet uintptr) {
	if store == nil {
		return 0, 0, 0
	}
	const deadlineExceeded, notFound = 4, 5
	var lent sync.Map
	giveBack := clib.Callback(func(value uintptr) uintptr {
		pinner, _ := lent.LoadAndDelete(value)
		pinner.(*runtime.Pinner).Unpin()
		return 0
	})
	// answer fills fields, which are the maker of errors, a spare word, the value, its size and its deleter.
	answer := func(args *storeArguments, fields []uintptr, patience time.Duration, code uintptr) uintptr {
		key, l := text(args.key, args.keySize), &lender{}
		value, found := store.Get(key, patience)
		if !found {
			defer l.Unpin()
			message := []byte("no process has put " + key)
			return clib.Call(*at[uintptr](fields[0]), code, lend(l, message), uintptr(len(message)))
		}
		fields[2], fields[3], fields[4] = lend(l, append([]byte(value), 0)), uintptr(len(value)), giveBack
		lent.Store(fields[2], &l.Pinner)
		return 0
	}
	get = clib.Callback(func(address uintptr) uintptr {
		args := at[storeArguments](address)
		return answer(args, args.rest[1:], time.Duration(int32(args.rest[0]))*time.Millisecond, deadlineExceeded)
	})
	tryGet = clib.Callback(func(address uintptr) uintptr {
		args := at[storeArguments](address)
		return answer(args, unsafe.Slice(&args.rest[0], 5), 0, notFound)
	})
	put = clib.Callback(func(address uintptr) uintptr {
		args := at[storeArguments](address)
		store.Put(text(args.key, args.keySize), text(args.rest[0], args.rest[1]))
		return 0
	})
	return get, put, tryGet
}
