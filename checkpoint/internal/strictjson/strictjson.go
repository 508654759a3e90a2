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
	if err := json.Unmarshal(text, new(json.RawMessage)); err != nil {
		return nil, err
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	return next(decoder)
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

func next(decoder *json.Decoder) (any, error) {
	token, err := decoder.Token()
	switch token {
	case json.Delim('{'):
		return object(decoder)
	case json.Delim('['):
		return array(decoder)
	default:
		return token, err
	}
}

func object(decoder *json.Decoder) (any, error) {
	members := map[string]any{}
	for decoder.More() {
		token, err := decoder.Token()
		if err != nil {
			return nil, err
		}
		key, _ := token.(string)
		if _, repeated := members[key]; repeated {
			return nil, fmt.Errorf("the key %q appears twice", key)
		}
		if members[key], err = next(decoder); err != nil {
			return nil, err
		}
	}
	_, err := decoder.Token()
	return members, err
}

func array(decoder *json.Decoder) (any, error) {
	items := []any{}
	for decoder.More() {
		item, err := next(decoder)
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	_, err := decoder.Token()
	return items, err
}
