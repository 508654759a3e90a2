// Package ring says which positions of a sequence each member of a ring holds, and what it works on in each round.
//
// A member keeps its queries. In each round it attends to the keys that it has,
// and then passes them to the next member.
package ring

// Run is some consecutive positions, and the row of a member's block at which they lie.
type Run struct{ Start, Count, Row int }

// Order deals a sequence out among the members, in blocks of one length whose ends may be unused.
type Order struct {
	Length int
	// Sizes are those of the mesh dims that the members span, outermost first.
	Sizes []int
	// Folded gives each member one run from the front and its mirror image from the back, so that all have equally
	// many causal scores. Otherwise each has its shard.
	Folded bool
}

// Members returns the size of the ring.
func (o Order) Members() int {
	members := 1
	for _, size := range o.Sizes {
		members *= size
	}
	return members
}

// Block returns the rows of each member's block.
func (o Order) Block() int { return (o.Length + o.Members() - 1) / o.Members() }

// IsAsSharded reports whether the blocks are just the shards.
func (o Order) IsAsSharded() bool { return !o.Folded && o.Length%o.Members() == 0 }

// Runs returns what a member holds. None is empty.
func (o Order) Runs(member int) (runs []Run) {
	all := []Run{o.shard(member)}
	if o.Folded {
		all = o.folded(member)
	}
	for _, run := range all {
		if run.Count > 0 {
			runs = append(runs, run)
		}
	}
	return runs
}

func (o Order) shard(member int) Run {
	run, inner := Run{Count: o.Length}, o.Members()
	for _, size := range o.Sizes {
		inner /= size
		chunk := (run.Count + size - 1) / size
		skipped := min(member/inner%size*chunk, run.Count)
		run = Run{Start: run.Start + skipped, Count: min(chunk, run.Count-skipped)}
	}
	return run
}

func (o Order) folded(member int) []Run {
	// The first members have one position more.
	least, longer := o.Length/o.Members(), o.Length%o.Members()
	held := func(members int) int { return members*least + min(members, longer) }
	inFront := func(members int) int { return min(members, longer)*((least+1)/2) + max(members-longer, 0)*(least/2) }
	front := Run{Start: inFront(member), Count: inFront(member+1) - inFront(member)}
	back := Run{Start: o.Length - held(member+1) + inFront(member+1), Row: front.Count}
	back.Count = held(member+1) - held(member) - front.Count
	return []Run{front, back}
}

// Round returns the queries that a member has, and the keys that it has after so many passes.
func Round(queries, keys Order, member, passes int) (ofQueries, ofKeys []Run) {
	members := keys.Members()
	return queries.Runs(member), keys.Runs((member + members - passes) % members)
}
