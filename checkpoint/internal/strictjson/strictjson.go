// Package strictjson reads JSON that has only one meaning: encoding/json alone
// accepts repeated keys and repairs broken text.
package strictjson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"unicode/utf8"
)

// Parse returns the document as maps, slices, strings, json.Numbers, bools and nils.
func Parse(text []byte) (any, error) {
	if !utf8.Valid(text) {
		return nil, errors.New("it is not UTF-8")
	}
	// This also bounds the depth, and refuses anything after the value.
	if !json.Valid(text) {
		return nil, json.Unmarshal(text, new(json.RawMessage))
	}
	var document any
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if err := decoder.Decode(&document); err != nil {
		return nil, err
	}
	if err := checkKeys(text); err != nil {
		return nil, err
	}
	return document, nil
}

// Unmarshal is Parse that also fills value.
func Unmarshal(text []byte, value any) (any, error) {
	document, err := Parse(text)
	if err != nil {
		return nil, err
	}
	return document, json.Unmarshal(text, value)
}

// WithoutMark drops the byte-order mark that some editors add.
func WithoutMark(text []byte) []byte { return bytes.TrimPrefix(text, []byte("\ufeff")) }

// checkKeys finds a repeated key in valid JSON. A Decoder's tokens would take longer than all the rest of a parse.
func checkKeys(text []byte) error {
	// Each open object has the keys so far. An array changes nothing, since only an object has colons.
	var open []map[string]bool
	var lastString []byte
	for i := 0; i < len(text); i++ {
		switch text[i] {
		case '"':
			lastString = quotedAt(text, i)
			i += len(lastString) - 1
		case '{':
			open = append(open, map[string]bool{})
		case '}':
			open = open[:len(open)-1]
		case ':':
			key, seen := unquoted(lastString), open[len(open)-1]
			if seen[key] {
				return fmt.Errorf("the key %q appears twice", key)
			}
			seen[key] = true
		}
	}
	return nil
}

func quotedAt(text []byte, start int) []byte {
	end := start + 1
	for ; text[end] != '"'; end++ {
		if text[end] == '\\' {
			end++
		}
	}
	return text[start : end+1]
}

func unquoted(quoted []byte) (text string) {
	if bytes.IndexByte(quoted, '\\') < 0 {
		return string(quoted[1 : len(quoted)-1])
	}
	_ = json.Unmarshal(quoted, &text)
	return text
}
