package tensor

import (
	"cmp"
	"slices"
)

// schedule sorts the needed works, and those that they need, into groups that can each run as one pass.
func schedule(works []*work) [][]*work {
	for _, w := range slices.Backward(works) {
		for _, d := range w.inputs {
			if producer := d.pending(); producer != nil && w.needed {
				producer.needed = true
			}
		}
	}
	works = slices.DeleteFunc(slices.Clone(works), func(w *work) bool { return !w.needed })
	assignLevels(works)
	joinGroups(works)

	var groups [][]*work
	index := map[*work]int{}
	for _, w := range works {
		leader := w.groupLeader()
		i, seen := index[leader]
		// A pass can end in one reduction. Further ones read what it stored.
		if !seen ||
			(w.loop == nil && slices.ContainsFunc(groups[i], func(member *work) bool { return member.loop == nil })) {
			i = len(groups)
			groups = append(groups, nil)
		}
		groups[i] = append(groups[i], w)
		if !seen {
			index[leader] = i
		}
	}
	slices.SortStableFunc(groups, func(a, b []*work) int { return cmp.Compare(a[0].level, b[0].level) })
	return groups
}

// assignLevels gives each work a later level than every input that has to be
// in memory first, and then as late a one as its readers allow, so that a temporary joins them.
func assignLevels(works []*work) {
	gap := func(w *work, d Dense) int {
		if w.canForward(d) {
			return 0
		}
		return 1
	}
	for _, w := range works {
		w.level, w.hasReader, w.leader = 0, false, nil
		for _, d := range w.inputs {
			if producer := d.pending(); producer != nil {
				w.level = max(w.level, producer.level+gap(w, d))
			}
		}
	}
	for _, w := range slices.Backward(works) {
		for _, d := range w.inputs {
			if producer, latest := d.pending(), w.level-gap(w, d); producer != nil &&
				(!producer.hasReader || latest < producer.level) {
				producer.level, producer.hasReader = latest, true
			}
		}
	}
}

// joinGroups joins works of one level that pass a value on, or read the same buffer in the same order.
func joinGroups(works []*work) {
	type use struct {
		store *storage
		level int
	}
	first := map[use]*work{}
	for _, w := range works {
		if w.loop != nil {
			first[use{w.out, w.level}] = w
		}
		for _, d := range w.inputs {
			key := use{d.store, w.level}
			switch other := first[key]; {
			case !d.covers(w.domain()):
			case other == nil:
				if w.loop != nil {
					first[key] = w
				}
			case w.loop != nil || other.out == d.store:
				if a, b := w.groupLeader(), other.groupLeader(); a != b && other.domain().size == w.domain().size {
					a.leader = b
				}
			}
		}
	}
}

func (w *work) groupLeader() *work {
	for w.leader != nil {
		w = w.leader
	}
	return w
}
