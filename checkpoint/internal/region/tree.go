package region

import "slices"

// Tree finds which of many boxes meet another, without looking at each.
type Tree struct {
	// bounds holds all the boxes below. A leaf has one, at that position of the list.
	bounds      Box
	position    int
	left, right *Tree
}

// NewTree takes boxes of one tensor. With none it returns nil, which is an empty tree.
func NewTree(count int, boxAt func(position int) Box) *Tree {
	leaves := make([]*Tree, 0, count)
	for position := range count {
		if box := boxAt(position); box.Size() > 0 {
			leaves = append(leaves, &Tree{bounds: box, position: position})
		}
	}
	return join(leaves)
}

// join halves the leaves along the axis on which their corners lie the most boxes apart.
func join(leaves []*Tree) *Tree {
	switch len(leaves) {
	case 0:
		return nil
	case 1:
		return leaves[0]
	}
	bounds := Whole(slices.Clone(leaves[0].bounds.Shape))
	widest, most := 0, 0.0
	for axis := range bounds.Shape {
		start, stop, total := leaves[0].bounds.Corner[axis], 0, 0.0
		for _, leaf := range leaves {
			corner, length := leaf.bounds.Corner[axis], leaf.bounds.Shape[axis]
			start, stop, total = min(start, corner), max(stop, corner+length), total+float64(length)
		}
		bounds.Corner[axis], bounds.Shape[axis] = start, stop-start
		if spread := float64(stop-start) / total; spread > most {
			widest, most = axis, spread
		}
	}
	if len(bounds.Shape) > 0 {
		slices.SortFunc(leaves, func(a, b *Tree) int { return a.bounds.Corner[widest] - b.bounds.Corner[widest] })
	}
	half := len(leaves) / 2
	return &Tree{bounds: bounds, left: join(leaves[:half]), right: join(leaves[half:])}
}

// Meeting returns the positions of the boxes that share an element with box.
func (t *Tree) Meeting(box Box) []int { return t.appendMeeting(nil, box) }

func (t *Tree) appendMeeting(found []int, box Box) []int {
	switch {
	case t == nil || !t.bounds.Meets(box):
		return found
	case t.left == nil:
		return append(found, t.position)
	}
	return t.right.appendMeeting(t.left.appendMeeting(found, box), box)
}

// Among returns a function that picks, of the parts, those that meet a box.
func Among(parts []Part) func(Box) []Part {
	tree := NewTree(len(parts), func(i int) Box { return parts[i].Box })
	return func(box Box) (meeting []Part) {
		for _, i := range tree.Meeting(box) {
			meeting = append(meeting, parts[i])
		}
		return meeting
	}
}
