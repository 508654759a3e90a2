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
	hash := mix(k.Owner, maphash.Bytes(hashSeed, k.Extra))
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

// Cache remembers a bounded number of results, without locks. The zero Cache is empty.
type Cache[V any] struct {
	sets    [cacheSets][cacheWays]atomic.Pointer[cacheEntry[V]]
	evicted atomic.Uint32
}

type cacheEntry[V any] struct {
	hash  uint64
	key   Key
	value *V
}

// Get returns the result for key, or nil.
func (c *Cache[V]) Get(key *Key) *V {
	hash := key.hash()
	set := &c.sets[hash%cacheSets]
	for way := range set {
		e := set[way].Load()
		if e != nil && e.hash == hash && e.key.Owner == key.Owner && string(e.key.Extra) == string(key.Extra) &&
			slices.EqualFunc(e.key.Specs, key.Specs, (*Spec).Equal) {
			return e.value
		}
	}
	return nil
}

// Put stores a result under a copy of key, in place of an older one if there is no room.
func (c *Cache[V]) Put(key *Key, value *V) {
	e := &cacheEntry[V]{key.hash(), Key{key.Owner, slices.Clone(key.Specs), slices.Clone(key.Extra)}, value}
	set := &c.sets[e.hash%cacheSets]
	for way := range set {
		if set[way].CompareAndSwap(nil, e) {
			return
		}
	}
	set[c.evicted.Add(1)%cacheWays].Store(e)
}
