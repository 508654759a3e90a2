package wire

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/meshcast/meshcast/internal/fault"
)

// NothingSaved is MC_ERROR_NOTHING_SAVED, the one status that is not a kind of fault.
const NothingSaved = 100

// Status returns an error's mc_status.
func Status(cause *fault.Error) int32 {
	if cause.Kind == fault.Checkpoint && errors.Is(cause, fs.ErrNotExist) {
		return NothingSaved
	}
	return int32(cause.Kind)
}

// failure prints its status first, because gopy passes on only an error's text.
type failure struct{ cause *fault.Error }

func (f failure) Error() string {
	text := strings.ReplaceAll(strings.ToValidUTF8(f.cause.Error(), "?"), "\x00", "?")
	return fmt.Sprintf("%d:%s", Status(f.cause), text)
}

func (f failure) Unwrap() error { return f.cause }

// Guard is deferred by every function that gopy binds, because a panic would kill the interpreter.
func Guard(err *error) {
	if r := recover(); r != nil {
		*err = failure{fault.From(r)}
	}
}
