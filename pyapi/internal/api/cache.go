// Key-value caches, for generation

package api

import "github.com/meshcast/meshcast/internal/kvcache"

// KVCacheNew makes an empty cache, for one attention layer.
func KVCacheNew() (cache KVCache) { return &kvcache.Cache{} }

// KVCacheNewWith makes an empty cache in which a query sees only the last window tokens, its own included,
// and which stores them in a dtype. Either may be none.
func KVCacheNewWith(window, dtype Value) (cache KVCache) {
	return kvcache.New(kvcache.SettingsFrom(window, dtype))
}

// KVCacheAttend adds keys and values, and gives causal attention over all that the cache then holds.
// All three tensors are (batch, heads, tokens, width), and each key head may serve a group of query heads.
// The scale may be none.
func KVCacheAttend(scope Scope, cache KVCache, query, key, value, scale Value) (result Tensor) {
	return cache.Attend(scope, query, key, value, scale)
}

// KVCacheAttendMasked also takes a mask, (batch, tokens), that is false or 0 at padding, or none.
// No query sees the padding, now or later, and its own results are zeros. With a window, these queries see only that many tokens.
func KVCacheAttendMasked(scope Scope, cache KVCache, query, key, value, scale, mask, window Value) (result Tensor) {
	return kvcache.Attend(scope, cache, query, key, value, scale, mask, window)
}

// KVCachePositionsMasked gives the positions of the tokens that such a mask covers.
// With a mask, now or earlier, they are (batch, count), and each row counts only its own real tokens.
func KVCachePositionsMasked(scope Scope, cache KVCache, count, limit, mask Value) (positions Tensor) {
	return kvcache.PositionsOf(scope, cache, count, limit, mask)
}

// KVCachePositions gives the positions of the next count tokens, and fails if they pass the limit, which may be none.
func KVCachePositions(scope Scope, cache KVCache, count, limit Value) (positions Tensor) {
	return cache.Positions(scope, count, limit)
}

// KVCacheLength gives the number of tokens in a cache. A call that asks cannot be compiled.
func KVCacheLength(scope Scope, cache KVCache) (length int) { return cache.Len(scope) }

// KVCacheTruncate forgets all but the first tokens of a cache.
func KVCacheTruncate(scope Scope, cache KVCache, length int) { cache.Truncate(scope, length) }

// KVCacheContents gives copies of a cache's keys and values, if it has any, and then a record of all else about it.
func KVCacheContents(scope Scope, cache KVCache) (contents []Tensor) {
	return kvcache.Contents(scope, cache)
}

// KVCacheFromContents makes a cache with copies of another's contents.
func KVCacheFromContents(scope Scope, contents []Tensor) (cache KVCache) {
	return kvcache.Holding(scope, contents)
}
