package fused

import (
	"unsafe"

	"github.com/meshcast/meshcast/internal/attend"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

// stack is a matrix for each row of a batch and each head.
type stack[T kernel.Number] struct {
	first       kernel.Matrix[T]
	batch, head int
}

// stackOf takes a tensor with four axes.
func stackOf[T kernel.Number](d tensor.Dense) stack[T] {
	strides := d.Strides()
	return stack[T]{
		kernel.Matrix[T]{First: (*T)(d.Pointer()), Row: strides[2], Column: strides[3]}, strides[0], strides[1],
	}
}

func (s *stack[T]) at(batch, head int) kernel.Matrix[T] {
	return s.first.Shifted(batch*s.batch + head*s.head)
}

// across returns one token's rows in the heads from one on.
func (s *stack[T]) across(batch, head, token int) kernel.Matrix[T] {
	return kernel.Matrix[T]{First: s.at(batch, head).From(token, 0).First, Row: s.head, Column: s.first.Column}
}

// headsJob is one rank's attention. Each key head serves a group of neighbouring query heads.
type headsJob[T kernel.Float] struct {
	batch, heads, keyHeads, tokens, width int
	// These have a contiguous row for each token.
	query, key, value, out stack[T]
	// The masks broadcast to the scores. A cache takes none.
	bias, allowed      tensor.Dense
	scale, fill, blind float64
	causal             bool
}

func (j *headsJob[T]) isEmpty() bool { return j.batch*j.heads*j.tokens*j.width == 0 }

func (j *headsJob[T]) head(s *tensor.Stream, keys int) attend.Head[T] {
	fill := T(j.fill)
	return attend.Head[T]{
		Queries: j.tokens, Keys: keys, Width: j.width, ValueWidth: j.width,
		Scale: T(j.scale), Causal: j.causal, Fill: &fill, Blind: T(j.blind), Poll: s.CheckInterrupt,
	}
}

// eachHead calls work for each of some heads in each row of the batch, in parallel and with working memory.
func (j *headsJob[T]) eachHead(s *tensor.Stream, heads, cost, scratch int, work func(batch, head int, scratch []T)) {
	s.ForRange(j.batch*heads, cost, func(first, stop int) {
		var own tensor.Stream
		defer own.Close()
		memory := tensor.Data[T](own.New(tensor.DTypeOf[T](), tensor.Shape{scratch}))
		for i := first; i < stop; i++ {
			work(i/heads, i%heads, memory)
		}
	})
}

func (j *headsJob[T]) run(s *tensor.Stream) {
	if j.isEmpty() {
		return
	}
	common, scores := j.head(s, j.tokens), tensor.Shape{j.batch, j.heads, j.tokens, j.tokens}
	var bias stack[T]
	var allowed stack[uint8]
	if j.bias.Valid() {
		bias = stackOf[T](j.bias.Broadcast(scores))
	}
	if j.allowed.Valid() {
		allowed = stackOf[uint8](j.allowed.Broadcast(scores))
	}
	j.eachHead(s, j.heads, (j.tokens+8)*j.tokens*j.width/4, common.ForwardScratch(),
		func(batch, head int, scratch []T) {
			h, keyHead := common, head/(j.heads/j.keyHeads)
			h.Query, h.Key, h.Value = j.query.at(batch, head), j.key.at(batch, keyHead), j.value.at(batch, keyHead)
			h.Bias, h.Allowed = bias.at(batch, head), allowed.at(batch, head)
			h.Forward(j.out.at(batch, head), 0, h.Queries, scratch)
		})
}

// cachedJob is a headsJob that writes its keys and values into a cache, and attends to all that it may see there.
type cachedJob[T kernel.Float] struct {
	*headsJob[T]
	Slots
	keys, values attend.Stored[T]
	capacity     int
}

func storedIn[T kernel.Float](buffer tensor.Dense) attend.Stored[T] {
	if !buffer.DType().IsHalf() {
		return attend.Stored[T]{Floats: tensor.Data[T](buffer)}
	}
	set := &kernel.Float32
	half := attend.Stored[float32]{Bits: tensor.Data[uint16](buffer), Widen: set.FromFloat16, Narrow: set.ToFloat16}
	if buffer.DType() == tensor.BFloat16 {
		half.Widen, half.Narrow = set.FromBFloat16, set.ToBFloat16
	}
	return any(half).(attend.Stored[T])
}

// runCached takes a cache's buffers, which are (batch, key heads, capacity, width).
func (j *headsJob[T]) runCached(s *tensor.Stream, keys, values tensor.Dense, slots Slots) {
	if j.isEmpty() {
		return
	}
	c := &cachedJob[T]{j, slots, storedIn[T](keys), storedIn[T](values), keys.Shape()[2]}
	if j.tokens == 1 {
		c.decode(s)
		return
	}
	s.ForRange(j.batch*j.keyHeads, 2*j.tokens*j.width, func(first, stop int) {
		for i := first; i < stop; i++ {
			c.write(i/j.keyHeads, i%j.keyHeads)
		}
	})
	c.attendInRuns(s)
}

// stored returns a key head's keys and values from a slot on.
func (c *cachedJob[T]) stored(batch, keyHead, slot int) (keys, values attend.Stored[T]) {
	start := ((batch*c.keyHeads+keyHead)*c.capacity + slot) * c.width
	return c.keys.From(start), c.values.From(start)
}

func (c *cachedJob[T]) row(m kernel.Matrix[T], i int) []T {
	return unsafe.Slice(m.From(i, 0).First, c.width)
}

func (c *cachedJob[T]) write(batch, keyHead int) {
	keys, values := c.stored(batch, keyHead, 0)
	for token := range c.tokens {
		if slot := c.of(batch, token); slot != Padding {
			keys.Put(slot*c.width, c.row(c.key.at(batch, keyHead), token))
			values.Put(slot*c.width, c.row(c.value.at(batch, keyHead), token))
		}
	}
}

// decode gives a task all the query heads of a key head, so that it reads their keys and values once.
func (c *cachedJob[T]) decode(s *tensor.Stream) {
	reach := c.last() + 1
	common := attend.Group[T]{
		Queries: c.heads / c.keyHeads, Keys: reach - c.firstSeen(reach-1), Width: c.width, Scale: T(c.scale),
	}
	cost := (common.Queries + 4) * common.Keys * c.width
	c.eachHead(s, c.keyHeads, cost, common.Scratch(), func(batch, keyHead int, scratch []T) {
		g, slot, head := common, c.of(batch, 0), keyHead*common.Queries
		out := c.out.across(batch, head, 0)
		if slot == Padding {
			for i := range g.Queries {
				clear(c.row(out, i))
			}
			return
		}
		c.write(batch, keyHead)
		first := c.firstSeen(slot)
		g.Query, g.Keys = c.query.across(batch, head, 0), slot+1-first
		g.Key, g.Value = c.stored(batch, keyHead, first)
		g.Forward(out, scratch)
	})
}

// attendInRuns takes each row's runs of real tokens. It cuts them short under a window, to skip the keys before that.
func (c *cachedJob[T]) attendInRuns(s *tensor.Stream) {
	longest, reach := c.tokens, c.last()+1
	if c.Window > 0 && c.Window < reach {
		longest = min(longest, max(c.Window/4, 96))
		reach = min(reach, c.Window+longest)
	}
	common, wide := c.head(s, reach), 0
	common.Queries, common.Window = longest, c.Window
	if c.keys.Widen != nil {
		wide = reach * c.width
	}
	cost := (c.tokens + 8) * reach * c.width / 4
	c.eachHead(s, c.heads, cost, 2*wide+common.ForwardScratch(), func(batch, head int, scratch []T) {
		h, out := common, c.out.at(batch, head)
		for token := 0; token < c.tokens; token += h.Queries {
			slot := c.of(batch, token)
			h.Queries = 1
			if slot == Padding {
				clear(c.row(out, token))
				continue
			}
			for h.Queries < min(longest, c.tokens-token) && c.of(batch, token+h.Queries) != Padding {
				h.Queries++
			}
			first := c.firstSeen(slot)
			keys, values := c.stored(batch, head/(c.heads/c.keyHeads), first)
			h.Query, h.Position, h.Keys = c.query.at(batch, head).From(token, 0), slot-first, slot-first+h.Queries
			h.Key, h.Value = keys.Rows(0, h.Keys, c.width, scratch), values.Rows(0, h.Keys, c.width, scratch[wide:])
			h.Forward(out.From(token, 0), 0, h.Queries, scratch[2*wide:])
		}
	})
}
