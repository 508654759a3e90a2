package nn

import (
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/internal/fault"
)

// matchPlan returns each module's style, which is empty if no pattern matches it.
func matchPlan(modules []Module, plan map[string]Style) []Style {
	styles, matchedBy := make([]Style, len(modules)), make([]string, len(modules))
	candidates, mixtures := candidatesAmong(modules), mixturesAmong(modules)
	for _, pattern := range slices.Sorted(maps.Keys(plan)) {
		style, found := plan[pattern], false
		if style != Sequence && style != Expert && cuts[style] == nil {
			fault.Raise(fault.Value, "the plan for %q must be %s, %s, %s or %s, got %q",
				pattern, ColWise, RowWise, Sequence, Expert, style)
		}
		// This refuses a bad glob even if no name begins as it does.
		matches(pattern, "")
		for _, i := range candidates(pattern) {
			switch m := modules[i]; {
			case !matches(pattern, m.Name):
				continue
			case style == Expert && !mixtures[m.Name]:
				fault.Raise(fault.Type, "%s applies to MoE and its experts, but pattern %q matches %q, which is a %s",
					style, pattern, m.Name, m.Kind)
			case cuts[style] != nil && cuts[style][m.Kind] == nil:
				fault.Raise(fault.Type, "%s applies to Linear and Embedding, but pattern %q matches %q, which is a %s",
					style, pattern, m.Name, m.Kind)
			case style == Sequence && m.Opaque:
				fault.Raise(fault.Type,
					"%s applies to the norms, Dropout and Linear, but pattern %q matches %q, which is a %s",
					style, pattern, m.Name, m.Kind)
			case styles[i] != "" && styles[i] != style:
				fault.Raise(fault.Value, "patterns %q and %q both match %q, but one says %s and the other %s",
					matchedBy[i], pattern, m.Name, styles[i], style)
			}
			styles[i], matchedBy[i], found = style, pattern, true
		}
		if !found {
			fault.Raise(fault.Value, "pattern %q matches no module; the names include %q", pattern, someNames(modules))
		}
	}
	return styles
}

// candidatesAmong returns what lists, in order, the modules whose names begin as a pattern does.
// So a plan with a pattern for each layer does not try each on all.
func candidatesAmong(modules []Module) func(pattern string) []int {
	byName := make([]int, len(modules))
	for i := range byName {
		byName[i] = i
	}
	slices.SortFunc(byName, func(a, b int) int { return strings.Compare(modules[a].Name, modules[b].Name) })
	return func(pattern string) (found []int) {
		prefix := pattern
		if special := strings.IndexAny(pattern, `*?[\`); special >= 0 {
			prefix = pattern[:special]
		}
		first, _ := slices.BinarySearchFunc(byName, prefix, func(i int, name string) int {
			return strings.Compare(modules[i].Name, name)
		})
		for _, i := range byName[first:] {
			if name := modules[i].Name; !strings.HasPrefix(name, prefix) || prefix == pattern && name != pattern {
				break
			}
			found = append(found, i)
		}
		slices.Sort(found)
		return found
	}
}

// matches lets a star cross dots. Only the empty pattern matches the root.
func matches(pattern, name string) bool {
	ok, err := path.Match(strings.ReplaceAll(pattern, "[!", "[^"), name)
	if err != nil {
		fault.Raise(fault.Value, "pattern %q is not a valid glob", pattern)
	}
	return ok && (name != "" || pattern == "")
}

func someNames(modules []Module) (names []string) {
	const enough = 16
	for _, m := range modules {
		if len(m.Parameters) > 0 && len(names) < enough {
			names = append(names, m.Name)
		}
	}
	return names
}
