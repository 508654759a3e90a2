package models

import (
	"errors"
	"fmt"
	"slices"

	mc "github.com/meshcast/meshcast"
)

// MaxTextBytes bounds one text or prompt.
const MaxTextBytes = 1 << 20

var errNoTokenizer = errors.New("models: the model was loaded with NoTokenizer, so it takes only ids")

func invalid(format string, args ...any) error {
	return &mc.Error{Kind: mc.ErrValue, Op: "models", Message: fmt.Sprintf(format, args...)}
}

func (n *network) checkText(text string) error {
	if n.tokenizer == nil {
		return errNoTokenizer
	}
	if len(text) > MaxTextBytes {
		return invalid("a text has %d bytes, but the limit is %d", len(text), MaxTextBytes)
	}
	return nil
}

// checkIDs takes the count of those that are to follow.
func (n *network) checkIDs(ids []int, more int) error {
	switch i := slices.IndexFunc(ids, func(id int) bool { return id < 0 || id >= n.Vocabulary }); {
	case len(ids) == 0:
		return invalid("there must be a token or more")
	case i >= 0:
		return invalid("the token %d is not among the model's %d", ids[i], n.Vocabulary)
	case more > n.Positions-len(ids):
		return invalid("there are %d tokens and %d to come, but the model has only %d positions",
			len(ids), more, n.Positions)
	}
	return nil
}
