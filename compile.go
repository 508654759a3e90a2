package meshcast

import (
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/compile"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/kvcache"
)

// modeChanges counts changes of training mode. A closure does not tell which models it uses, so all count.
var modeChanges atomic.Uint64

// Compiled is a function whose ops are captured once, optimised and replayed.
type Compiled struct {
	programs      compile.Compiled
	body          func(inputs []*Tensor, caches []*KVCache) []*Tensor
	train, strict bool
}

// Compile returns fn as a compiled function, which runs without gradients. A new
// shape, dtype or layout captures again, as does SetTraining on any model, and
// changed weights are seen. Anything else that fn depends on is frozen until Reset.
//
// Only ops in the inputs' scope are seen, so start an op on weights alone from
// w.In(x.Scope()). A call that cannot be captured runs eagerly, and Explain says why.
func Compile(fn func(inputs []*Tensor, caches []*KVCache) []*Tensor) *Compiled {
	if fn == nil {
		panic(&Error{Kind: ErrType, Op: "compile", Message: "fn is nil"})
	}
	return &Compiled{body: fn}
}

// CompileStep returns a training step as a compiled function: forward, backward, clipping and the update
// become one program. Each call is exactly one step, and one that fails changes no parameter or state.
//
// The optimizers' options, step counts and random state are read at each call, so set the rate between
// calls. All that fn does to tensors on its own goroutine is seen, in any scope. Reading a value, as
// [Tensor.Item] and [ClipGradNorm] do, makes it run eagerly: return the loss, and use [ClipGrads].
// What captures again, and what is frozen, is as for [Compile].
func CompileStep(fn func(inputs []*Tensor) []*Tensor) *Compiled {
	if fn == nil {
		panic(&Error{Kind: ErrType, Op: "compile", Message: "fn is nil"})
	}
	return &Compiled{body: func(inputs []*Tensor, _ []*KVCache) []*Tensor { return fn(inputs) }, train: true}
}

// Strict has calls that cannot be captured panic, in place of running eagerly. Call it first; it returns c.
func (c *Compiled) Strict() *Compiled {
	c.strict = true
	return c
}

// Captures counts the programs that have been captured so far. A transformer's lengths share one.
func (c *Compiled) Captures() int { return c.programs.Captures() }

// EagerCalls counts the calls that could not be captured, and so ran eagerly.
func (c *Compiled) EagerCalls() int { return c.programs.EagerCalls() }

// Call runs the function without caches.
func (c *Compiled) Call(inputs ...*Tensor) []*Tensor { return c.CallWithCaches(nil, inputs...) }

// CallWithCaches runs the function. The caches' lengths may differ from call to call.
func (c *Compiled) CallWithCaches(caches []*KVCache, inputs ...*Tensor) []*Tensor {
	if i := slices.Index(inputs, nil); i >= 0 {
		panic(&Error{Kind: ErrType, Op: "compile", Message: fmt.Sprintf("inputs[%d] must be a tensor, got nil", i)})
	}
	in := compile.Inputs{Tensors: toInner(inputs)}
	for _, cache := range caches {
		in.Caches = append(in.Caches, cache.inner())
	}
	body := callback(func(args []*Tensor) []*Tensor {
		results := c.body(args, caches)
		if i := slices.Index(results, nil); i >= 0 {
			panic(&Error{Kind: ErrType, Op: "compile", Message: fmt.Sprintf("result %d must be a tensor, got nil", i)})
		}
		return results
	})
	fn := compile.Function{
		Body: body, State: strconv.FormatUint(modeChanges.Load(), 10), Train: c.train, Strict: c.strict,
	}
	s := scopeOf(inputs...)
	results, _ := c.programs.Call(s, fn, in)
	tape.HandOver(s, results...)
	return fromInner(results)
}

// OpCounts returns how often each op runs in the last call's program. It is empty if that call ran eagerly.
func (c *Compiled) OpCounts() map[string]int { return c.programs.OpCounts() }

// Explain says what each pass did to the last call's program, or why the call ran eagerly.
func (c *Compiled) Explain() string { return fault.Spell(0, "", c.programs.Explain()) }

// Reset frees the programs and the packed weights. The next call captures again.
func (c *Compiled) Reset() { c.programs.Release() }

// KVCache holds the keys and values that one attention layer has seen, for decoding. The zero KVCache is empty.
type KVCache kvcache.Cache

// NewKVCache returns an empty cache in which a query sees only the last window tokens, its own included,
// and which stores them in a dtype. A window of 0 means all the tokens, and a dtype of 0 that of the keys.
func NewKVCache(window int, dtype DType) *KVCache {
	return (*KVCache)(kvcache.New(kvcache.Settings{Window: window, DType: dtype}))
}

func (c *KVCache) inner() *kvcache.Cache {
	if c == nil {
		panic(&Error{Kind: ErrType, Op: "cached_attention", Message: "the cache is nil"})
	}
	return (*kvcache.Cache)(c)
}

// Attend adds keys and values to the cache, and returns causal attention over all that it then holds, scaled by
// 1 / sqrt(width). All are (batch, heads, tokens, width), and each key head may serve a group of query heads.
func (c *KVCache) Attend(query, key, value *Tensor) *Tensor {
	return (*Tensor)(c.inner().Attend(scopeOf(query, key, value), pack(query), pack(key), pack(value), bridge.Arg{}))
}

// AttendMasked is Attend with a mask, (batch, tokens), that is false or 0 at padding.
// No query sees the padding, now or later, and its own results are zeros.
func (c *KVCache) AttendMasked(query, key, value, mask *Tensor) *Tensor {
	s := scopeOf(query, key, value, mask)
	var none bridge.Arg
	return (*Tensor)(kvcache.Attend(s, c.inner(), pack(query), pack(key), pack(value), none, pack(mask), none))
}

// Positions returns, in a scope, the positions of the next count tokens, which must lie below the limit.
// Once the cache has had a mask they are (batch, count), and each row counts only its own real tokens.
func (c *KVCache) Positions(s *Scope, count, limit int) *Tensor {
	return (*Tensor)(c.inner().Positions(s.inner(), pack(count), pack(limit)))
}

// PositionsMasked is Positions for the tokens that AttendMasked will get with this mask.
func (c *KVCache) PositionsMasked(count, limit int, mask *Tensor) *Tensor {
	return (*Tensor)(kvcache.PositionsOf(scopeOf(mask), c.inner(), pack(count), pack(limit), pack(mask)))
}

// Len returns the number of tokens in the cache. A compiled function must use Positions, since this is frozen there.
func (c *KVCache) Len() int { return c.inner().Len(autograd.Default) }

// Clone returns a cache with the same settings and tokens, which grows apart from c.
func (c *KVCache) Clone() *KVCache {
	contents := kvcache.Contents(autograd.Default, c.inner())
	defer autograd.ReleaseAll(contents)
	return (*KVCache)(kvcache.Holding(autograd.Default, contents))
}

// Truncate forgets all but the first tokens. Past its window, a cache can forget only the last call's, or all.
func (c *KVCache) Truncate(length int) { c.inner().Truncate(autograd.Default, length) }
