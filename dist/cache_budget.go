package dist

import (
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// cacheBytes bounds all caches together, for meshes of up to smallMesh ranks. A layout grows with
	// its mesh, so up to largeMesh ranks the bound does too, and holds as many plans.
	cacheBytes           = 24 << 20
	smallMesh, largeMesh = 512, 4096
)

// holder is a cached value that has memory of its own, or specs besides its key's.
type holder interface {
	Holds() (specs []*Spec, bytes int)
}

// lease is a cache entry's share of the budget.
type lease struct {
	// used is set by each hit, and spares the entry once.
	used  atomic.Bool
	specs []*Spec
	// bytes leaves out the specs, which entries share.
	bytes, ranks int
	// drop takes the entry out of its cache.
	drop  func()
	index int
}

// budget counts what the caches keep alive. The sizes are upper estimates, since a spec makes its boxes when asked.
var budget = cacheBudget{specs: map[*Spec]int{}, meshes: map[*Mesh]int{}}

type cacheBudget struct {
	sync.Mutex
	leases []*lease
	// These count the holds on each.
	specs  map[*Spec]int
	meshes map[*Mesh]int
	// load is bytes, with those for large meshes scaled down.
	bytes, load int
	draws       uint64
}

// describe says what an entry holds.
func (l *lease) describe(key *Key, value any) {
	// Attributes are a byte or more each in a key, and a word in what a kernel keeps of them.
	const entryBytes, attributeBytes, operandBytes = 1024, 10, 128
	if h, ok := value.(holder); ok {
		l.specs, l.bytes = h.Holds()
	}
	l.specs = slices.DeleteFunc(slices.Concat(l.specs, key.Specs), func(s *Spec) bool { return s == nil })
	for _, s := range l.specs {
		l.ranks = max(l.ranks, s.ranks())
	}
	// A plan lists the positions at which its kernel runs.
	l.bytes += entryBytes + attributeBytes*len(key.Extra) + operandBytes*len(key.Specs) + 8*l.ranks
}

// admit adds an entry, and drops others, chosen at random, until all fit. It needs b locked.
func (b *cacheBudget) admit(l *lease) {
	before := b.load
	l.index = len(b.leases)
	b.leases = append(b.leases, l)
	b.count(l, 1)
	l.used.Store(true)
	if b.load-before > cacheBytes/2 {
		b.evict(l)
	}
	for b.load > cacheBytes {
		b.draws = mix(b.draws, 1)
		if victim := b.leases[b.draws%uint64(len(b.leases))]; !victim.used.Swap(false) {
			b.evict(victim)
		}
	}
}

func (b *cacheBudget) evict(l *lease) {
	l.drop()
	b.count(l, -1)
	last := len(b.leases) - 1
	b.leases[l.index] = b.leases[last]
	b.leases[l.index].index = l.index
	b.leases = slices.Delete(b.leases, last, last+1)
}

func (b *cacheBudget) count(l *lease, sign int) {
	const specBytes, positionBytes, meshBytes, rankBytes = 320, 96, 512, 48
	add := func(bytes, ranks int) {
		b.bytes += sign * bytes
		b.load += sign * (bytes * smallMesh / min(max(ranks, smallMesh), largeMesh))
	}
	add(l.bytes, l.ranks)
	for _, s := range l.specs {
		if !tally(b.specs, s, sign) {
			continue
		}
		add(specBytes+s.ranks()*(positionBytes+8*s.NDim()), s.ranks())
		if s.Mesh != nil && tally(b.meshes, s.Mesh, sign) {
			add(meshBytes+s.ranks()*rankBytes, s.ranks())
		}
	}
}

// tally adds or removes a hold, and reports whether it was the first or the last.
func tally[T any](holds map[*T]int, object *T, sign int) bool {
	before := holds[object]
	holds[object] = before + sign
	if before+sign == 0 {
		delete(holds, object)
	}
	return before == 0 || before+sign == 0
}

// CachedBytes returns an upper estimate of what all caches hold.
func (machinery) CachedBytes() int {
	budget.Lock()
	defer budget.Unlock()
	return budget.bytes
}

// EmptyCaches drops every entry of every cache.
func (machinery) EmptyCaches() {
	budget.Lock()
	defer budget.Unlock()
	for _, l := range budget.leases {
		l.drop()
	}
	budget.leases, budget.bytes, budget.load = nil, 0, 0
	budget.specs, budget.meshes = map[*Spec]int{}, map[*Mesh]int{}
}
