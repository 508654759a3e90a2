package checkpoint

import (
	"cmp"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint/internal/index"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/random"
)

// wanted is a tensor of the state, and the stored tensor that is to fill it.
type wanted struct {
	target *autograd.Tensor
	spec   *dist.Spec
	name   string
	at     index.Path
}

// matcher pairs a state with a checkpoint, and refuses one that does not fit.
type matcher struct {
	*opened
	state   State
	tensors []wanted
	draws   map[*random.Generator]random.Draw
}

// isLive reports whether n holds anything that is filled in place rather than replaced.
func isLive(n *Node) bool {
	return n.Type == Tensor || n.Type == Generator || n.Type == Dict && n.Value == Whole ||
		slices.ContainsFunc(n.Items, isLive)
}

// match returns mine with the checkpoint's plain values in place of its own.
func (m *matcher) match(at index.Path, mine, saved *Node, whole bool) *Node {
	if len(at) > 0 && !isLive(mine) && !saved.Holds(Tensor, Generator) {
		if mine.Type == Dict && saved.Type == Dict {
			m.matchKeys(at, mine, saved, false)
		}
		return saved
	}
	if mine.Type != saved.Type && (!mine.IsSequence() || !saved.IsSequence()) {
		refuse(m.folder, "%v is of type %s, but the checkpoint has a value of type %s there", at, mine.Type, saved.Type)
	}
	filled := *mine
	switch mine.Type {
	case Tensor:
		target := listed(m.state.Tensors, mine)
		m.tensors = append(m.tensors, wanted{target, target.Spec(), saved.Value, at})
	case Generator:
		g := listed(m.state.Generators, mine)
		draw, _ := index.ParseDraw(saved.Value)
		if earlier, tied := m.draws[g]; tied && earlier != draw {
			refuse(m.folder,
				"%v is a generator that the state has twice, but the checkpoint has different values for them", at)
		}
		m.draws[g] = draw
	case Dict:
		filled.Items = m.matchKeys(at, mine, saved, whole || mine.Value == Whole)
	default:
		if len(mine.Items) != len(saved.Items) {
			refuse(m.folder, "%v has %d items, but the checkpoint has %d", at, len(mine.Items), len(saved.Items))
		}
		filled.Items = nil
		for i, item := range mine.Items {
			filled.Items = append(filled.Items, m.match(at.Child(mine, i), item, saved.Items[i], whole))
		}
	}
	return &filled
}

func byKey(dict *Node) map[string]*Node {
	items := make(map[string]*Node, len(dict.Items))
	for _, item := range dict.Items {
		items[item.Key.Spelling()] = item
	}
	return items
}

func (m *matcher) matchKeys(at index.Path, mine, saved *Node, whole bool) (items []*Node) {
	theirs, ours := byKey(saved), byKey(mine)
	for i, item := range mine.Items {
		other := theirs[item.Key.Spelling()]
		if other == nil {
			refuse(m.folder, "the key %v is missing from the checkpoint, which has %s there",
				at.Child(mine, i), someKeys(saved))
		}
		items = append(items, m.match(at.Child(mine, i), item, other, whole))
	}
	// An empty dict would take nothing, which nobody means.
	if !whole && len(mine.Items) > 0 {
		return items
	}
	for i, item := range saved.Items {
		switch {
		case ours[item.Key.Spelling()] != nil:
		case item.Holds(Tensor, Generator):
			refuse(m.folder,
				"the checkpoint has %v, which is missing from the state; loading fills only what the state has",
				at.Child(saved, i))
		default:
			items = append(items, item)
		}
	}
	return items
}

func someKeys(dict *Node) string {
	const shown = 8
	if len(dict.Items) == 0 {
		return "no keys"
	}
	var keys []string
	for _, item := range dict.Items[:min(shown, len(dict.Items))] {
		keys = append(keys, item.Key.Spelling())
	}
	if len(dict.Items) > shown {
		keys = append(keys, "...")
	}
	return strings.Join(keys, ", ")
}

// underParameter returns the path of an optimizer's tensor with the parameter's name in place of its position.
func underParameter(at index.Path, parameter string) index.Path {
	if parameter == "" || len(at) < 2 || at[len(at)-2].Type != Int {
		return at
	}
	at = slices.Clone(at)
	at[len(at)-2] = &Node{Type: String, Value: parameter}
	return at
}

// followParameters gives each parameter its own optimizer state, even if the optimizer now lists them in another order.
func (m *matcher) followParameters() {
	saved, nameOf, group := map[string]string{}, map[*autograd.Tensor]string{}, groupsOf(m.State)
	m.State.Walk(nil, func(at index.Path, n *Node) {
		if n.Type == Tensor {
			saved[underParameter(at, m.Tensors[n.Value].Parameter).String()] = n.Value
		}
	})
	for _, w := range slices.Backward(m.tensors) {
		nameOf[w.target] = w.name
	}
	for i, w := range m.tensors {
		mine, theirs := nameOf[w.target.Optimized().Parameter], m.Tensors[w.name].Parameter
		if mine == "" || theirs == "" || mine == theirs {
			continue
		}
		name, found := saved[underParameter(w.at, mine).String()]
		if !found {
			refuse(m.folder, "%v belongs to the parameter %q, whose state is missing from the checkpoint", w.at, mine)
		}
		if group[name] != group[w.name] {
			// A group's options load by position, so they would go to other parameters.
			refuse(m.folder,
				"the parameter %q is in group %d of its optimizer, but the checkpoint has it in group %d; make the groups as they were",
				mine, group[w.name], group[name])
		}
		m.tensors[i].name = name
	}
}

// groupsOf returns the parameter group of each optimizer's tensor, by its stored name.
func groupsOf(root *Node) map[string]int {
	group := map[string]int{}
	root.Walk(nil, func(_ index.Path, n *Node) {
		state, groups := n.Item("state"), n.Item("param_groups")
		if state == nil || state.Type != Dict || groups == nil {
			return
		}
		byPosition := byKey(state)
		for i, options := range groups.Items {
			for _, position := range cmp.Or(options.Item("params"), &Node{}).Items {
				for _, t := range cmp.Or(byPosition[position.Value], &Node{}).Items {
					group[t.Value] = i
				}
			}
		}
	})
	return group
}

func (m *matcher) checkTensors() {
	for _, w := range m.tensors {
		saved := m.Tensors[w.name]
		if !w.spec.Shape.Equal(saved.Shape) {
			refuse(m.folder, "%v has shape %v, but the checkpoint has shape %v", w.at, w.spec.Shape, saved.Shape)
		}
		if w.spec.DType != saved.ElementType() {
			refuse(m.folder, "%v has dtype %v, but the checkpoint has %v; load it as that, and then convert it",
				w.at, w.spec.DType, saved.ElementType())
		}
	}
}

// resumes reports whether the state takes every key that holds tensors.
func (m *matcher) resumes() bool {
	ours := byKey(m.state.Root)
	return !slices.ContainsFunc(m.State.Items, func(item *Node) bool {
		return item.Holds(Tensor) && ours[item.Key.Spelling()] == nil
	})
}
