// Key-value caches, for generation

package api

import "github.com/meshcast/meshcast/internal/kvcache"

// KVCacheNew makes an empty cache, for one attention layer.
func KVCacheNew() (cache KVCache) { return &kvcache.Cache{} }

// KVCacheAttend adds keys and values, and gives causal attention over all that the cache then holds.
// All three tensors are (batch, heads, tokens, width). The scale may be none.
func KVCacheAttend(scope Scope, cache KVCache, query, key, value, scale Value) (result Tensor) {
	return cache.Attend(scope, query, key, value, scale)
}

// KVCachePositions gives the positions of the next count tokens, and fails if they pass the limit, which may be none.
func KVCachePositions(scope Scope, cache KVCache, count, limit Value) (positions Tensor) {
	return cache.Positions(scope, count, limit)
}

// KVCacheLength gives the number of tokens in a cache. A call that asks cannot be compiled.
func KVCacheLength(scope Scope, cache KVCache) (length int) { return cache.Len(scope) }

// KVCacheTruncate forgets all but the first tokens of a cache.
func KVCacheTruncate(scope Scope, cache KVCache, length int) { cache.Truncate(scope, length) }

// KVCacheContents gives copies of a cache's keys and of its values, or nothing if it is empty.
func KVCacheContents(scope Scope, cache KVCache) (contents []Tensor) {
	return kvcache.Contents(scope, cache)
}

// KVCacheFromContents makes a cache with copies of another's contents.
func KVCacheFromContents(scope Scope, contents []Tensor) (cache KVCache) {
	return kvcache.Holding(scope, contents)
}
