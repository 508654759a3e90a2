package dist

import (
	"hash/maphash"
	"slices"
	"sync/atomic"
)

// Key identifies a planning problem.
type Key struct {
	// Owner tells apart the users of one cache.
	Owner uint64
	Specs []*Spec
	Extra []byte
}

func (k *Key) hash() uint64 {
	hash := mix(k.Owner, 0)
	if len(k.Extra) > 0 {
		hash = mix(hash, maphash.Bytes(hashSeed, k.Extra))
	}
	for _, spec := range k.Specs {
		if spec != nil {
			hash = mix(hash, spec.hash)
		}
	}
	return hash
}

const (
	cacheSets = 1 << 11
	cacheWays = 4
)

// Cache remembers results. All caches share one bound in bytes, and a hit takes no lock. The zero Cache is empty.
type Cache[V any] struct {
	sets    [cacheSets][cacheWays]atomic.Pointer[cacheEntry[V]]
	evicted int
}

type cacheEntry[V any] struct {
	hash  uint64
	key   Key
	value *V
	lease
}

// Get returns the result for key, or nil.
func (c *Cache[V]) Get(key *Key) *V {
	hash := key.hash()
	set := &c.sets[hash%cacheSets]
	for way := range set {
		e := set[way].Load()
		if e != nil && e.hash == hash && e.key.Owner == key.Owner && string(e.key.Extra) == string(key.Extra) &&
			slices.EqualFunc(e.key.Specs, key.Specs, (*Spec).Equal) {
			if !e.used.Load() {
				e.used.Store(true)
			}
			return e.value
		}
	}
	return nil
}

// Put stores a result under a copy of key, in place of an older one if there is no room.
func (c *Cache[V]) Put(key *Key, value *V) {
	e := &cacheEntry[V]{
		hash: key.hash(), key: Key{key.Owner, slices.Clone(key.Specs), slices.Clone(key.Extra)}, value: value,
	}
	e.describe(&e.key, value)
	budget.Lock()
	defer budget.Unlock()
	slot := c.freeSlot(e.hash)
	e.drop = func() { slot.Store(nil) }
	slot.Store(e)
	budget.admit(&e.lease)
}

// freeSlot needs the budget locked.
func (c *Cache[V]) freeSlot(hash uint64) *atomic.Pointer[cacheEntry[V]] {
	set := &c.sets[hash%cacheSets]
	for way := range set {
		if set[way].Load() == nil {
			return &set[way]
		}
	}
	c.evicted++
	slot := &set[c.evicted%cacheWays]
	budget.evict(&slot.Load().lease)
	return slot
}
