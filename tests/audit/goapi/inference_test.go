package goapi

import mc "github.com/meshcast/meshcast"

func init() {
	add(entry{family: plainFunctions, covers: "Compile Compiled.Call Tensor.Scope", tensors: matrixAndVector, call: func(t tensors) tensors {
		compiled := mc.Compile(func(in tensors, _ []*mc.KVCache) tensors {
			return tensors{in[0].Add(t[1].In(in[0].Scope()).Tanh())}
		})
		compiled.Call(t[0].Detach().Mul(2))
		replayed := compiled.Call(t[0].Detach())
		expect(compiled.OpCounts()["add"] == 1, "%s", compiled.Explain())
		return append(replayed, compiled.Call(t[0])...)
	}})
	heads := []int{2, 3, 2, 5}
	add(entry{family: plainFunctions, covers: "KVCache.Attend Compiled.CallWithCaches", tensors: shapes{heads, heads, heads}, call: func(t tensors) tensors {
		q, k, v, caches := t[0].Detach(), t[1].Detach(), t[2].Detach(), []*mc.KVCache{{}}
		step := mc.Compile(func(in tensors, caches []*mc.KVCache) tensors { return tensors{caches[0].Attend(in[0], in[1], in[2])} })
		return tensors{caches[0].Attend(q, k, v), step.CallWithCaches(caches, k, v, q)[0], step.CallWithCaches(caches, k, v.Tanh(), q)[0]}
	}})
	add(entry{family: plainFunctions, covers: "KVCache.AttendMasked", tensors: shapes{heads, heads, heads, {2, 2}}, call: func(t tensors) tensors {
		q, k, v, cache := t[0].Detach(), t[1].Detach(), t[2].Detach(), mc.NewKVCache(3, 0)
		return tensors{cache.AttendMasked(q, k, v, t[3].Greater(0)), cache.AttendMasked(k, v, q, t[3].Less(0))}
	}})
	add(entry{family: plainFunctions, covers: "KVCache.PositionsMasked", tensors: shapes{{2, 5}}, call: func(t tensors) tensors {
		return tensors{new(mc.KVCache).PositionsMasked(5, 9, t[0].Greater(0))}
	}})
}
