package capi

// #include "meshcast.h"
import "C"

import (
	"math"
	"unicode/utf8"
	"unsafe"
)

// fill writes as many items as the caller has room for, and tells it how many there are.
func fill[From, To any](name string, first *To, count *C.int64_t, items []From, convert func(From) To) {
	room := array(name, first, int(*required("count", count)), math.MaxInt32)
	for i := range min(len(room), len(items)) {
		room[i] = convert(items[i])
	}
	*count = C.int64_t(len(items))
}

// fillText is fill for a string.
func fillText(name string, first *C.char, count *C.int64_t, text string) {
	writeText(array(name, first, int(*required("count", count)), math.MaxInt32), text)
	*count = C.int64_t(len(text) + 1)
}

// writeText writes the whole characters that fit, and a NUL.
func writeText(room []C.char, text string) {
	if len(room) == 0 {
		return
	}
	end := min(len(text), len(room)-1)
	for end > 0 && end < len(text) && !utf8.RuneStart(text[end]) {
		end--
	}
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&room[0])), end), text)
	room[end] = 0
}
