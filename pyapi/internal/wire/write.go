package wire

import (
	"reflect"
	"runtime"
	"strings"
	"sync"
	"unsafe"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// Result is the memory of one call's result, which stays in place until the caller frees it.
type Result struct{ pins runtime.Pinner }

// unfreed has each Result, by the address that its caller was given.
var unfreed = struct {
	sync.Mutex
	results map[int64]*Result
}{results: map[int64]*Result{}}

// Give hands the result to the caller, who knows it by the address of its outermost part.
func (w *Result) Give(address int64) int64 {
	unfreed.Lock()
	defer unfreed.Unlock()
	unfreed.results[address] = w
	return address
}

// Free ends a result. Freeing 0 does nothing.
func Free(address int64) {
	unfreed.Lock()
	defer unfreed.Unlock()
	if w, found := unfreed.results[address]; found {
		delete(unfreed.results, address)
		w.pins.Unpin()
	} else if address != 0 {
		fault.Raise(fault.Handle, "the result at %#x was freed, or never given", address)
	}
}

// Unfreed counts the results that callers still have.
func Unfreed() int {
	unfreed.Lock()
	defer unfreed.Unlock()
	return len(unfreed.results)
}

// allocate returns zeros for count items, and a little more, so that an empty list has an address and a string an end.
// The count is in the word before them.
func allocate[Raw any](w *Result, count int) (items []Raw, address int64) {
	var one Raw
	words := make([]int64, 2+count*int(unsafe.Sizeof(one))/8)
	w.pins.Pin(&words[0])
	words[0] = int64(count)
	first := unsafe.Pointer(&words[1])
	return unsafe.Slice((*Raw)(first), count), int64(uintptr(first))
}

// Count returns the length of the list, or of the string, at an address in a result.
func Count(address int64) int64 { return *(*int64)(Pointer(address - 8)) }

// Text writes a string.
func (w *Result) Text(text string) int64 {
	text = strings.ReplaceAll(strings.ToValidUTF8(text, "\uFFFD"), "\x00", spelledNUL)
	room, address := allocate[byte](w, len(text))
	copy(room, text)
	return address
}

// PutList writes a list.
func PutList[T, Raw any](w *Result, items []T, write func(T) Raw) int64 {
	room, address := allocate[Raw](w, len(items))
	for i, item := range items {
		room[i] = write(item)
	}
	return address
}

// PutRecord writes a record, or for nil, gives NULL.
func PutRecord[T, Raw any](w *Result, record *T, write func(T) Raw) int64 {
	if record == nil {
		return 0
	}
	return PutList(w, []T{*record}, write)
}

// Handle returns a new handle, or for nil, 0.
func Handle(object any) handles.ID {
	if object == nil || reflect.ValueOf(object).IsNil() {
		return 0
	}
	return handles.Add(object)
}

// Flag returns a bool as C has it.
func Flag(on bool) int64 {
	if on {
		return 1
	}
	return 0
}
