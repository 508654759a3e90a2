// Package random makes counter-based random numbers: each is a function of the
// seed, the draw and the element's global index, so layouts and threads cannot change it.
package random

import (
	"math"
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/job"
)

// Generator hands out draws. Goroutines may share one.
type Generator struct {
	lock sync.Mutex
	next Draw
	// started is when it was made or last moved by Seek.
	started Moment
}

// Moment orders the starts of generators.
type Moment uint64

var clock atomic.Uint64

// Now returns a moment after every start so far.
func Now() Moment { return Moment(clock.Add(1)) }

// Draw identifies the random numbers of one op.
type Draw struct{ Seed, Number uint64 }

// Default serves ops that are given no generator. It starts alike in every process of a job.
var Default = New(job.Seed)

// New returns a generator at its first draw.
func New(seed uint64) *Generator { return &Generator{next: Draw{Seed: seed}, started: Now()} }

// Next returns a draw and moves past it.
func (g *Generator) Next() Draw { return g.Take(1) }

// Peek returns the next draw, and stays where it is.
func (g *Generator) Peek() Draw {
	g.lock.Lock()
	defer g.lock.Unlock()
	return g.next
}

// Seek makes draw the next one.
func (g *Generator) Seek(draw Draw) {
	g.lock.Lock()
	defer g.lock.Unlock()
	if dry.Current() == nil {
		g.next, g.started = draw, Now()
	}
}

// Rewind is Seek for a detour, after which the generator is put back. It does not count as a start.
func (g *Generator) Rewind(draw Draw) {
	g.lock.Lock()
	defer g.lock.Unlock()
	if dry.Current() == nil {
		g.next = draw
	}
}

// Take returns the next draw, and moves past that many. No generator moves in a dry run.
func (g *Generator) Take(count uint64) Draw {
	g.lock.Lock()
	defer g.lock.Unlock()
	draw := g.next
	if dry.Current() == nil {
		g.next.Number += count
	}
	return draw
}

// StartedAfter reports whether g was made, or moved by Seek, after a moment.
func (g *Generator) StartedAfter(moment Moment) bool {
	g.lock.Lock()
	defer g.lock.Unlock()
	return g.started > moment
}

// Retain does nothing; it lets a Generator travel as an op's payload.
func (*Generator) Retain() {}

// Release does nothing.
func (*Generator) Release() {}

// Block returns the four words at a counter: Philox4x32-10 of Salmon, Moraes, Dror and Shaw (2011).
func (d Draw) Block(counter uint64) [4]uint32 {
	x0, x1, x2, x3 := uint32(counter), uint32(counter>>32), uint32(d.Number), uint32(d.Number>>32)
	k0, k1 := uint32(d.Seed), uint32(d.Seed>>32)
	for range 10 {
		hi0, lo0 := bits.Mul32(0xD2511F53, x0)
		hi1, lo1 := bits.Mul32(0xCD9E8D57, x2)
		x0, x1, x2, x3 = hi1^x1^k0, lo1, hi0^x3^k1, lo0
		k0, k1 = k0+0x9E3779B9, k1+0xBB67AE85
	}
	return [4]uint32{x0, x1, x2, x3}
}

// Words fills out with the 64-bit words from a global index on.
func (d Draw) Words(out []uint64, index int) {
	var block [4]uint32
	for i := range out {
		side := (index + i) % 2
		if i == 0 || side == 0 {
			block = d.Block(uint64(index+i) / 2)
		}
		out[i] = uint64(block[2*side])<<32 | uint64(block[2*side+1])
	}
}

// Uniform maps a word to [0, 1) with the given bits of precision, so that rounding never gives 1.
func Uniform(word uint64, precision int) float64 {
	return float64(word>>(64-precision)) / float64(uint64(1)<<precision)
}

// Normal maps a word to a standard normal value, by Box and Muller's transform.
func Normal(word uint64) float64 {
	radius := math.Sqrt(-2 * math.Log((float64(word>>24)+0.5)*0x1p-40))
	return radius * math.Cos(2*math.Pi*(float64(word&(1<<24-1))+0.5)*0x1p-24)
}

// Below maps a word to [0, n).
func Below(word, n uint64) uint64 {
	high, _ := bits.Mul64(word, n)
	return high
}
