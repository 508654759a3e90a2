package modelconfig

import (
	"fmt"
	"iter"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Stored describes a tensor that a checkpoint has.
type Stored struct {
	Key, DType string
	IsFloat    bool
	Shape      []int
}

// Matched says where a checkpoint has each of the Weights.
type Matched struct {
	// Keys has one key for each, or for a stack of experts perhaps several, whose matrices make it one above another.
	Keys [][]string
	// SecondCopy, if not empty, is the key of a tied head that is stored beside the table, which it must equal.
	SecondCopy string
	Warnings   []string
}

var (
	// PyTorch's wrappers for compiling, sharding and recomputing add these anywhere in a name.
	wrappers = regexp.MustCompile(`\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.`)
	oldNames = map[string]string{".gamma": ".weight", ".beta": ".bias"}
)

// Match finds the Weights among a checkpoint's tensors, with or without prefixes.
// It refuses any that would be left out of a layer.
func (s *Settings) Match(all []Stored) (m Matched, err error) {
	n := s.naming()
	unused, err := n.byName(all)
	if err != nil {
		return m, err
	}
	take := func(name string, shape []int) (string, error) {
		found, has := unused[name]
		delete(unused, name)
		if !has {
			return "", fmt.Errorf("the weight %s is missing", name)
		}
		if !found.IsFloat || !slices.Equal(found.Shape, shape) {
			return "", fmt.Errorf("the weight %s is %s %s, but the config needs floats of shape %s",
				name, found.DType, tuple(found.Shape), tuple(shape))
		}
		return found.Key, nil
	}
	for i, w := range s.Weights() {
		name := strings.TrimPrefix(w.Key, n.prefix)
		// A tied table may be there under either name, or under both.
		if _, hasHead := unused[headKey]; i == 0 && s.IsTied && hasHead {
			if _, hasTable := unused[name]; !hasTable {
				name = headKey
			} else if m.SecondCopy, err = take(headKey, w.Shape); err != nil {
				return m, err
			}
		}
		var keys []string
		_, isWhole := unused[name]
		for part, shape := range w.storedAs(name, isWhole) {
			key, err := take(part, shape)
			if keys = append(keys, key); err != nil {
				return m, err
			}
		}
		m.Keys = append(m.Keys, keys)
	}
	m.Warnings, err = n.review(slices.Sorted(maps.Keys(unused)), s.Layers)
	return m, err
}

// storedAs yields the names and shapes of the tensors that hold a weight.
func (w *Weight) storedAs(name string, isWhole bool) iter.Seq2[string, []int] {
	return func(yield func(string, []int) bool) {
		count := len(w.expertParts)
		if isWhole || count == 0 {
			yield(name, w.Shape)
			return
		}
		experts := name[:strings.LastIndex(name, ".")]
		for i := range w.Shape[0] * count {
			if !yield(fmt.Sprintf("%s.%d.%s.weight", experts, i/count, w.expertParts[i%count]),
				[]int{w.Shape[1] / count, w.Shape[2]}) {
				return
			}
		}
	}
}

// UnequalTie is the error for a SecondCopy that differs.
func (s *Settings) UnequalTie() error {
	table := strings.TrimPrefix(s.Weights()[0].Key, s.naming().prefix)
	return fmt.Errorf("%s differs from %s, but the config's tie_word_embeddings is not false", headKey, table)
}

func tuple(shape []int) string {
	text := strings.ReplaceAll(strings.Trim(fmt.Sprint(shape), "[]"), " ", ", ")
	if len(shape) == 1 {
		text += ","
	}
	return "(" + text + ")"
}

func (n *naming) byName(all []Stored) (map[string]Stored, error) {
	names, outers := make([]string, len(all)), map[string]bool{}
	for i, t := range all {
		// What a wrapper of the whole model has put before its names, such as "module.", shows at the landmark.
		names[i] = wrappers.ReplaceAllString(t.Key, "")
		if before, isLandmark := strings.CutSuffix("."+names[i], "."+n.landmark); isLandmark {
			outers[strings.TrimSuffix(before+".", "."+n.prefix)] = true
		}
	}
	outer := ""
	if found := slices.Sorted(maps.Keys(outers)); len(found) > 0 && !outers[""] && !outers["."] {
		outer = strings.Trim(found[0], ".") + "."
		if len(found) > 1 {
			return nil, fmt.Errorf("the weights hold several models, under %q", found)
		}
	}
	byName := map[string]Stored{}
	for i, name := range names {
		name = strings.TrimPrefix(strings.TrimPrefix(name, outer), n.prefix)
		// Mixtral was published with this name.
		name = strings.Replace(name, ".block_sparse_moe.", ".mlp.", 1)
		if dot := strings.LastIndex(name, "."); dot >= 0 && oldNames[name[dot:]] != "" {
			name = name[:dot] + oldNames[name[dot:]]
		}
		if _, isRepeated := byName[name]; isRepeated {
			return nil, fmt.Errorf("the weight %s is there under two names", name)
		}
		byName[name] = all[i]
	}
	return byName, nil
}

// review lets a config ask for only the first layers, as transformers does.
func (n *naming) review(unused []string, layers int) (warnings []string, err error) {
	unused = slices.DeleteFunc(unused, func(name string) bool {
		return !n.ours.MatchString(name) || n.spare != nil && n.spare.MatchString(name)
	})
	for _, name := range unused {
		rest, isInLayer := strings.CutPrefix(name, n.layers)
		digits, _, _ := strings.Cut(rest, ".")
		if number, err := strconv.Atoi(digits); !isInLayer || err != nil || number < layers {
			return nil, fmt.Errorf("the config has no place for the weight %s", name)
		}
	}
	if len(unused) > 0 {
		warnings = append(warnings, fmt.Sprintf(
			"the config has fewer layers than the weights, %d, so %d weights such as %s are left out",
			layers, len(unused), unused[0]))
	}
	return warnings, nil
}
