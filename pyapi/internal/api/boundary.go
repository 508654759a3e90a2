// Package api is the handle-level API, for which gopy generates a Python module.
//
// gopy is safe only with scalars, strings and ids, so lists travel as JSON. A
// panic would kill the interpreter, and a function that returns only an error
// leaks, so every function recovers and returns a value and an error. The
// caller must release each id that it is given.
package api

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// nothingSaved is the status of Python's NothingSavedError. The C ABI never returns it.
const nothingSaved = 100

// failure prints its kind first, because gopy passes on only an error's text.
type failure struct{ cause *fault.Error }

func (f failure) Error() string {
	text := strings.ReplaceAll(strings.ToValidUTF8(f.cause.Error(), "?"), "\x00", "?")
	status := int(f.cause.Kind)
	if f.cause.Kind == fault.Checkpoint && errors.Is(f.cause, fs.ErrNotExist) {
		status = nothingSaved
	}
	return fmt.Sprintf("%d:%s", status, text)
}

func (f failure) Unwrap() error { return f.cause }

// guard is deferred by every function of the API.
func guard(err *error) {
	if r := recover(); r != nil {
		*err = failure{fault.From(r)}
	}
}

func decode[T any](text string) (value T) {
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		fault.Raise(fault.Value, "malformed argument: %v", err)
	}
	return value
}

func encode(value any) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return string(text)
}

// Release ends an id.
func Release(id int64) (ok bool, err error) {
	defer guard(&err)
	handles.Release(id)
	return true, nil
}
