package tokenizer

import (
	"errors"
	"strings"
	"unicode/utf8"
)

// wordPiece takes the longest known piece of a word, again and again.
type wordPiece struct {
	first, later  map[string]int // later pieces are kept without their prefix
	longest       int            // in bytes
	maxCharacters int
	unknown       int
}

func newWordPiece(spec *modelSpec, v *vocabulary) (*wordPiece, error) {
	if spec.Unknown == nil || spec.MaxWord == nil || *spec.MaxWord < 0 {
		return nil, errors.New("a WordPiece model needs an unk_token, and a max_input_chars_per_word of 0 or more")
	}
	unknown, err := v.require("the unk_token", *spec.Unknown)
	if err != nil {
		return nil, err
	}
	w := &wordPiece{
		first: make(map[string]int, len(v.ids)), later: map[string]int{},
		maxCharacters: *spec.MaxWord, unknown: unknown,
	}
	for token, id := range v.ids {
		w.first[token] = id
		if piece, ok := strings.CutPrefix(token, spec.Prefix); ok {
			w.later[piece] = id
		}
		w.longest = max(w.longest, len(token))
	}
	return w, nil
}

func (w *wordPiece) appendWord(ids []int, word string) []int {
	if utf8.RuneCountInString(word) > w.maxCharacters {
		return append(ids, w.unknown)
	}
	before := len(ids)
	for pieces := w.first; word != ""; pieces = w.later {
		id, size := longestPiece(pieces, word[:min(len(word), w.longest)])
		if size == 0 {
			return append(ids[:before], w.unknown)
		}
		ids = append(ids, id)
		word = word[size:]
	}
	return ids
}

func longestPiece(pieces map[string]int, word string) (id, size int) {
	for word != "" {
		if id, ok := pieces[word]; ok {
			return id, len(word)
		}
		_, last := utf8.DecodeLastRuneInString(word)
		word = word[:len(word)-last]
	}
	return 0, 0
}
