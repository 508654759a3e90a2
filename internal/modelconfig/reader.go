package modelconfig

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
)

// The limits on sizes. Each layer costs time and memory even on the meta device.
const (
	MaxLayers = 1 << 16
	MaxSize   = 1 << 48
)

// activations gives our name for each of transformers'.
var activations = map[string]string{
	"gelu": "gelu", "gelu_python": "gelu",
	"gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_accurate": "gelu_tanh",
	"gelu_pytorch_tanh": "gelu_tanh", "gelu_python_tanh": "gelu_tanh",
	"quick_gelu": "quick_gelu", "silu": "silu", "swish": "silu",
	"relu": "relu", "tanh": "tanh", "sigmoid": "sigmoid", "linear": "linear",
}

// reader hands out typed settings. It keeps the first refusal, and what it returns after that is of no use.
type reader struct {
	members map[string]any
	aliases map[string]string
	seen    map[string]bool
	// path leads to an inner object, and ends in a dot.
	path string
	*verdict
}

// verdict is shared by the readers of one config.
type verdict struct {
	refusal  *Refusal
	warnings []string
}

// within returns a reader of the object under a key.
func (r *reader) within(key string, members map[string]any) *reader {
	return &reader{members: members, seen: map[string]bool{}, path: r.path + key + ".", verdict: r.verdict}
}

// find returns the key that the config has a setting under, and its value, which is nil if it is null or absent.
func (r *reader) find(key string) (string, any) {
	r.seen[key] = true
	if alias := r.aliases[key]; alias != "" && r.has(alias) {
		key, r.seen[alias] = alias, true
	}
	return key, r.members[key]
}

func (r *reader) has(key string) bool {
	_, present := r.members[key]
	return present
}

func (r *reader) require(isGood bool, key, expected string) {
	if !isGood {
		r.refuse(key, r.members[key], expected)
	}
}

func (r *reader) refuse(key string, value any, expected string) {
	if r.refusal == nil {
		r.refusal = &Refusal{r.path + key, spelled(value), expected}
	}
}

func (r *reader) warn(format string, args ...any) {
	r.warnings = append(r.warnings, fmt.Sprintf(format, args...))
}

// get returns a setting that convert accepts, or else the default.
func get[T any](r *reader, key string, usual T, expected string, convert func(any) (T, bool)) T {
	key, value := r.find(key)
	if !r.has(key) {
		return usual
	}
	converted, ok := convert(value)
	if r.require(ok, key, expected); !ok {
		return usual
	}
	return converted
}

func asInteger(value any) (int, bool) {
	number, _ := value.(json.Number)
	n, err := number.Int64()
	return int(n), err == nil
}

func asFloat(value any) (float64, bool) {
	number, _ := value.(json.Number)
	x, err := number.Float64()
	return x, err == nil
}

// equals takes a bool, a string, a float64 or nil. As in Python, a bool is also a number.
func equals(value, other any) bool {
	x, isNumber := asFloat(value)
	if flag, isBool := other.(bool); isNumber && isBool {
		return flag && x == 1 || !flag && x == 0
	}
	return value == other || isNumber && other == x
}

// isEmpty reports whether Python takes a value as false.
func isEmpty(value any) bool {
	switch v := value.(type) {
	case []any:
		return len(v) == 0
	case map[string]any:
		return len(v) == 0
	}
	return value == nil || value == "" || equals(value, false)
}

// only refuses all but the supported values of a setting.
func (r *reader) only(key string, supported ...any) {
	key, value := r.find(key)
	isSupported := slices.ContainsFunc(supported, func(other any) bool { return equals(value, other) })
	r.require(isSupported || !r.has(key), key, spelled(supported[0]))
}

// unset refuses a feature that is turned on.
func (r *reader) unset(key string) {
	key, value := r.find(key)
	r.require(isEmpty(value), key, "absent")
}

func (r *reader) count(key string, usual, most int) int {
	return get(r, key, usual, fmt.Sprintf("a positive integer of at most %d", most), func(value any) (int, bool) {
		n, ok := asInteger(value)
		return n, ok && 0 < n && n <= most
	})
}

func (r *reader) size(key string, usual int) int { return r.count(key, usual, MaxSize) }

// sizeOrNull takes null for the default.
func (r *reader) sizeOrNull(key string, usual int) int {
	if _, value := r.find(key); value == nil {
		return usual
	}
	return r.size(key, usual)
}

// divisor returns a size that divides another, as the default must too.
func (r *reader) divisor(key string, usual int, of string, whole int) int {
	n := r.size(key, usual)
	if key, _ = r.find(key); whole%n != 0 {
		r.refuse(key, n, fmt.Sprintf("an integer that divides %s, %d", of, whole))
	}
	return n
}

func (r *reader) upTo(key string, usual, most float64, expected string) float64 {
	return get(r, key, usual, expected, func(value any) (float64, bool) {
		x, ok := asFloat(value)
		return x, ok && 0 <= x && x <= most
	})
}

func (r *reader) number(key string, usual float64) float64 {
	return r.upTo(key, usual, math.MaxFloat64, "a finite number that is not negative")
}

func (r *reader) positive(key string, usual float64) float64 {
	return get(r, key, usual, "a positive number", func(value any) (float64, bool) {
		x, ok := asFloat(value)
		return x, ok && x > 0
	})
}

func (r *reader) rate(key string, usual float64) float64 {
	return r.upTo(key, usual, 1, "a number from 0 to 1")
}

func (r *reader) flag(key string, usual bool) bool {
	return get(r, key, usual, "true or false", func(value any) (bool, bool) {
		flag, ok := value.(bool)
		return flag, ok
	})
}

func (r *reader) activation(key, usual string) string {
	expected := fmt.Sprintf("one of %q", slices.Sorted(maps.Keys(activations)))
	return get(r, key, activations[usual], expected, func(value any) (string, bool) {
		name, _ := value.(string)
		return activations[name], activations[name] != ""
	})
}

// row returns a row of a table, counted from its start, or nil for null.
func (r *reader) row(key string, usual *int, rows int) *int {
	return get(r, key, usual, "an integer or null", func(value any) (*int, bool) {
		n, ok := asInteger(value)
		if !ok {
			return nil, value == nil
		}
		if n < -rows || n >= rows {
			r.warn("the config's %s is %d, which is not one of the %d tokens, so it is ignored", key, n, rows)
			return nil, true
		}
		return new((n + rows) % rows), true
	})
}
