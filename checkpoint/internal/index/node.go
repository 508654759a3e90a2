package index

import (
	"encoding/base64"
	"errors"
	"fmt"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/meshcast/meshcast/internal/random"
)

// The types of a Node.
const (
	None      = "none"
	Bool      = "bool"
	Int       = "int"
	Float     = "float"
	String    = "str"
	Bytes     = "bytes"
	List      = "list"
	Tuple     = "tuple"
	Dict      = "dict"
	Tensor    = "tensor"
	Generator = "generator"
)

// MaxDepth bounds how deep a state may nest.
const MaxDepth = 100

// MaxBytes bounds the text of an index.
const MaxBytes = 1 << 30

// Node is one value of a state. Numbers are text, so that no JSON tool can round them.
type Node struct {
	// Key is set on the items of a dict.
	Key   *Node  `json:"key,omitempty"`
	Type  string `json:"type"`
	Value string `json:"value,omitempty"`
	// DType is set on a number that was a NumPy scalar.
	DType string  `json:"dtype,omitempty"`
	Items []*Node `json:"items,omitempty"`
}

// IsSequence reports whether n is a list or a tuple.
func (n *Node) IsSequence() bool { return n.Type == List || n.Type == Tuple }

// Item returns the item of a dict that has this string for its key, or nil.
func (n *Node) Item(key string) *Node {
	for _, item := range n.Items {
		if item.Key != nil && item.Key.Type == String && item.Key.Value == key {
			return item
		}
	}
	return nil
}

// Holds reports whether n, or anything inside it, has one of the types.
func (n *Node) Holds(types ...string) bool {
	return slices.Contains(types, n.Type) ||
		slices.ContainsFunc(n.Items, func(item *Node) bool { return item.Holds(types...) })
}

// Path is the keys that lead to a node. A position in a list is an integer key.
type Path []*Node

// Child returns the path of n's item i, where p is n's path.
func (p Path) Child(n *Node, i int) Path {
	key := n.Items[i].Key
	if key == nil {
		key = &Node{Type: Int, Value: strconv.Itoa(i)}
	}
	return append(slices.Clip(p), key)
}

// String spells the path as a subscript, and is the same only for the same keys.
func (p Path) String() string {
	text := "state"
	for _, key := range p {
		text += "[" + key.Spelling() + "]"
	}
	return text
}

// Spelling returns a key as a program would write it.
func (n *Node) Spelling() string {
	if n.Type == String {
		return strconv.Quote(n.Value)
	}
	return n.Value
}

// Dotted joins the keys with dots. Different paths can give the same text.
func (p Path) Dotted() string {
	keys := make([]string, len(p))
	for i, key := range p {
		keys[i] = key.Value
	}
	return strings.Join(keys, ".")
}

// Walk visits n, whose path is at, and then everything inside it.
func (n *Node) Walk(at Path, visit func(at Path, n *Node)) {
	visit(at, n)
	for i, item := range n.Items {
		item.Walk(at.Child(n, i), visit)
	}
}

// Check checks the form of a tree. other judges each node that is neither a plain value nor a container.
func (n *Node) Check(at Path, other func(n *Node) error) error {
	if len(at) > MaxDepth {
		return fmt.Errorf("%v nests more than %d levels deep, or holds itself", at[:3], MaxDepth)
	}
	if err := n.checkItself(other); err != nil {
		return fmt.Errorf("%v %w", at, err)
	}
	for i, item := range n.Items {
		if err := item.Check(at.Child(n, i), other); err != nil {
			return err
		}
	}
	return nil
}

func (n *Node) checkItself(other func(n *Node) error) error {
	if slices.Contains(n.Items, nil) {
		return errors.New("has an item that is null")
	}
	switch n.Type {
	case Dict:
		return n.checkKeys()
	case List, Tuple:
		if slices.ContainsFunc(n.Items, func(item *Node) bool { return item.Key != nil }) {
			return errors.New("is a sequence, but its items have keys")
		}
		return nil
	}
	switch valid, plain := n.checkValue(); {
	case len(n.Items) > 0:
		return fmt.Errorf("is of type %q, but has items", n.Type)
	case !plain:
		return other(n)
	case !valid:
		return fmt.Errorf("is not a valid %s: %.80q", n.Type, n.Value)
	}
	return nil
}

func (n *Node) checkValue() (valid, plain bool) {
	var err error
	switch n.Type {
	case None:
	case Bool:
		return n.Value == "true" || n.Value == "false", true
	case Int:
		// Python refuses to read a longer one.
		const maxDigits = 4300
		if len(n.Value) > maxDigits {
			return false, true
		}
		number, ok := new(big.Int).SetString(n.Value, 10)
		return ok && number.String() == n.Value, true
	case Float:
		_, err = strconv.ParseFloat(n.Value, 64)
	case String:
		return utf8.ValidString(n.Value), true
	case Bytes:
		_, err = base64.StdEncoding.DecodeString(n.Value)
	default:
		return false, false
	}
	return err == nil, true
}

func (n *Node) checkKeys() error {
	seen := map[string]bool{}
	for _, item := range n.Items {
		key := item.Key
		if key == nil {
			return errors.New("has an item without a key")
		}
		if valid, _ := key.checkValue(); !valid || key.Type != String && key.Type != Int {
			return fmt.Errorf("has a key that is neither valid text nor an integer: %.80q", key.Value)
		}
		if seen[key.Spelling()] {
			return fmt.Errorf("has the key %s twice", key.Spelling())
		}
		seen[key.Spelling()] = true
	}
	return nil
}

// FormatDraw spells the position of a generator.
func FormatDraw(d random.Draw) string { return fmt.Sprintf("%d:%d", d.Seed, d.Number) }

// ParseDraw undoes FormatDraw.
func ParseDraw(text string) (d random.Draw, ok bool) {
	_, err := fmt.Sscanf(text, "%d:%d", &d.Seed, &d.Number)
	return d, err == nil && FormatDraw(d) == text
}
