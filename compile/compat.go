package compile

import "github.com/meshcast/meshcast/internal/kvcache"

// KVCache holds the keys and values that one attention layer has seen. The zero KVCache is empty.
// Its methods are Attend, Positions, Len, Truncate, Retain and Release.
//
// Deprecated: use meshcast.KVCache. A pointer to one converts to a pointer to this type, for [Inputs].
type KVCache = kvcache.Cache
