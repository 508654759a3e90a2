package tokenizer

import (
	"errors"
	"fmt"
	"slices"
	"sort"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/meshcast/meshcast/tokenizer/internal/chars"
)

// maxAddedBytes bounds the work of trying the added tokens at one place in a text.
const maxAddedBytes = 1024

// An addedToken is found in the text before the model sees it.
type addedToken struct {
	Content                             string
	SingleWord                          bool `json:"single_word"`
	LStrip, RStrip, Normalized, Special bool
	id                                  int
}

type addedTokens struct {
	sorted []addedToken
	begins [256]bool
}

// readAddedTokens numbers new tokens in order after the model's. The library too ignores their stated ids.
func (t *Tokenizer) readAddedTokens(file *fileSpec) error {
	t.special = map[string]bool{}
	latest := map[string]addedToken{}
	for _, token := range file.AddedTokens {
		if len(token.Content) > maxAddedBytes {
			return fmt.Errorf("the added token %.80q is longer than the limit of %d bytes",
				token.Content, maxAddedBytes)
		}
		if token.Content == "" {
			continue
		}
		var known bool
		token.id, known = t.ids[token.Content]
		if !known {
			token.id = len(t.ids)
			t.ids[token.Content] = token.id
			if err := t.name(token.id, token.Content); err != nil {
				return err
			}
		}
		if token.Special {
			t.special[token.Content] = true
		}
		latest[token.Content] = token
	}
	for content, token := range latest {
		group := &t.rawTokens
		if token.Normalized {
			group = &t.normalizedTokens
			token.Content = t.normalize(content)
			t.tokens[token.id] = token.Content
		}
		if token.Content == "" {
			return fmt.Errorf("the normalizer leaves nothing of the added token %.80q", content)
		}
		group.sorted = append(group.sorted, token)
	}
	return errors.Join(t.rawTokens.index(), t.normalizedTokens.index())
}

func (a *addedTokens) index() error {
	slices.SortFunc(a.sorted, func(x, y addedToken) int { return strings.Compare(x.Content, y.Content) })
	for i, token := range a.sorted {
		if i > 0 && token.Content == a.sorted[i-1].Content {
			return fmt.Errorf("the normalizer turns two added tokens into %.80q", token.Content)
		}
		a.begins[token.Content[0]] = true
	}
	return nil
}

// longest returns the longest token that text begins with, or nil.
func (a *addedTokens) longest(text string) (found *addedToken) {
	left := a.sorted
	for i := 0; i < len(text) && len(left) > 0; i++ {
		left = left[sort.Search(len(left), func(j int) bool { return left[j].Content[i] >= text[i] }):]
		left = left[:sort.Search(len(left), func(j int) bool { return left[j].Content[i] > text[i] })]
		if len(left) > 0 && len(left[0].Content) == i+1 {
			found, left = &left[0], left[1:]
		}
	}
	return found
}

// split yields the tokens in text and the stretches between them, until a call returns false.
func (a *addedTokens) split(text string, yieldToken func(int) bool, yieldText func(string) bool) bool {
	done, spaceEnd := 0, 0
	for at := 0; at < len(text); {
		var token *addedToken
		if a.begins[text[at]] {
			token = a.longest(text[at:])
		}
		if token == nil {
			at++
			continue
		}
		start, end := at, at+len(token.Content)
		at = end
		if token.SingleWord && touchesWord(text[:start], text[end:]) {
			continue
		}
		if token.LStrip {
			start = done + len(strings.TrimRightFunc(text[done:max(done, start)], unicode.IsSpace))
		}
		if token.RStrip {
			// The search goes on inside the stripped space, as the library's does. That space is read only once.
			spaceEnd = len(text) - len(strings.TrimLeftFunc(text[max(end, spaceEnd):], unicode.IsSpace))
			end = spaceEnd
		}
		if done < start && !yieldText(text[done:start]) || start < end && !yieldToken(token.id) {
			return false
		}
		done = end
	}
	return done == len(text) || yieldText(text[done:])
}

func touchesWord(before, after string) bool {
	last, _ := utf8.DecodeLastRuneInString(before)
	first, _ := utf8.DecodeRuneInString(after)
	return before != "" && chars.Word.Has(last) || after != "" && chars.Word.Has(first)
}
