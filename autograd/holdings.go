package autograd

// Counted is a Callback or a Payload that knows how many hold it, so that [Holdings] can account for it.
type Counted interface{ Holders() int }

// Forwarder is a Payload whose Retain and Release only pass on to a callback, which may be nil.
type Forwarder interface{ Forwarded() Callback }

// Holding is a tensor, a part of the graph or a callback.
type Holding struct {
	Object any
	// Parts indexes the later holdings that this one holds.
	Parts []int
}

// Holdings lets a host language's collector see through the graph. Given a
// tensor, or nil, for each hold that the host has, it lists all that those
// holds alone keep alive, and returns each tensor's index in the list or -1.
//
// Other goroutines may use the graph meanwhile. An object's count is read after
// those of its holders, so a hold that moves down the graph is never missed.
func Holdings(tensors []*Tensor) (holdings []Holding, roots []int) {
	type tally struct {
		holders []int
		listed  bool
	}
	tallies := map[any]*tally{}
	roots = make([]int, len(tensors))
	// A negative holder is the complement of an index into tensors.
	arrive := func(holder int, object any) {
		t := tallies[object]
		if t == nil {
			t = &tally{}
			tallies[object] = t
		}
		t.holders = append(t.holders, holder)
		if t.listed || len(t.holders) != holderCount(object) {
			return
		}
		for _, holder := range t.holders {
			if holder < 0 {
				roots[^holder] = len(holdings)
			} else {
				holdings[holder].Parts = append(holdings[holder].Parts, len(holdings))
			}
		}
		t.listed = true
		holdings = append(holdings, Holding{Object: object})
	}
	for i, t := range tensors {
		roots[i] = -1
		if t != nil {
			arrive(^i, t)
		}
	}
	var parts []any
	for i := 0; i < len(holdings); i++ {
		parts = appendHeld(parts[:0], holdings[i].Object)
		for _, part := range parts {
			arrive(i, part)
		}
	}
	return holdings, roots
}

func holderCount(object any) int {
	switch o := object.(type) {
	case *Tensor:
		return int(o.sharers.Load()) + 1
	case *node:
		return int(o.holders.Load())
	default:
		return o.(Counted).Holders()
	}
}

func (k *keptTensors) Holders() int { return int(k.holders.Load()) }

// appendHeld appends an entry for each hold that the object has. A hold that
// it leaves out, as it does those of a locked object, counts as one from outside.
func appendHeld(parts []any, object any) []any {
	switch o := object.(type) {
	case *Tensor:
		if o.lock.TryLock() {
			defer o.lock.Unlock()
			parts = appendNode(parts, o.node)
			if o.grad != nil {
				parts = append(parts, o.grad)
			}
			if o.extras != nil {
				parts = appendNode(parts, o.extras.frozen)
			}
		}
	case *node:
		if o.lock.TryLock() {
			defer o.lock.Unlock()
			parts = o.appendHeld(parts)
		}
	case *recomputation:
		parts = appendCounted(parts, o.fn)
		for _, st := range o.inputs {
			parts = appendNode(parts, st.node)
		}
	case *keptTensors:
		parts = appendCounted(parts, o.backward)
		for _, st := range o.states {
			parts = appendNode(parts, st.node)
		}
	}
	return parts
}

func (n *node) appendHeld(parts []any) []any {
	for _, in := range n.inputs {
		parts = appendNode(parts, in.node)
	}
	for _, h := range n.hooks {
		parts = appendCounted(parts, h.callback)
	}
	if n.saved != nil {
		parts = appendCounted(parts, n.saved.payload)
		if n.saved.redo != nil {
			parts = append(parts, n.saved.redo)
		}
	}
	return parts
}

func appendNode(parts []any, n *node) []any {
	if n == nil {
		return parts
	}
	return append(parts, n)
}

func appendCounted(parts []any, object any) []any {
	if forwarder, ok := object.(Forwarder); ok {
		object = forwarder.Forwarded()
	}
	if _, ok := object.(Counted); ok {
		return append(parts, object)
	}
	return parts
}
