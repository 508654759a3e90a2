// Package tap lets the capture of a training step hear of all that its thread does to tensors.
//
// A step reaches optimizers, gradients and backward through calls that carry no scope, so a listener belongs
// to a thread. Tensors and ops appear as any, because the package that defines them lies above this one.
package tap

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/thread"
)

// Call is one op that ran a kernel or moved data, and not one that only expanded into others.
type Call struct {
	Op any
	// Args has an Operand in place of each tensor.
	Args []bridge.Arg
	// Pins has how the planner was to treat each tensor.
	Pins []uint8
	// Within is the op that the user called, which traces and errors name.
	Within string
	// Updates counts the first operands that the results replace, in place.
	Updates int
	// OnePass says that the op moved nothing between ranks, and cost about one pass over an operand or its result.
	OnePass bool
	// Consumes says that the op was offered the memory of its first operand.
	Consumes bool
	// Confined says that a pipeline kept any 0-d result to the processes of its mesh.
	Confined bool
	// FLOPs counts the floating-point operations on the global tensors, with work that replicas repeat counted once.
	FLOPs float64
	// ExchangeBytes is the most that one rank sent or received in the op's own exchange, apart from any reshard.
	ExchangeBytes int
}

// Operand counts the tensors of a call from 0.
type Operand int

// Listener builds a program. While it is being told something, it hears nothing else.
type Listener interface {
	Ran(call *Call, operands, results []*dist.Value)
	// Touched comes before a tensor is read or written.
	Touched(tensor any)
	// Kept says that a tensor which was just made belongs to something that outlives the call.
	Kept(tensor any)
	// IsNew reports whether a tensor was made during the call.
	IsNew(tensor any) bool
	// UsedGrad comes before a leaf's gradient is read or, with replaced set, replaced.
	UsedGrad(leaf any, replaced bool)
	// Made announces a value that no tensor computed, and the tensor for it if there is one. It is the same in
	// each replay, unless again is set to make the next one.
	Made(v *dist.Value, tensor any, again func() *dist.Value)
	// Drew returns values that stand for the seed and the number of a draw. The caller holds them.
	Drew(generator *random.Generator, draw random.Draw) (seed, number *dist.Value)
	// Repeat has each replay run an effect of the host, in order with the functions of Made, before any op.
	Repeat(effect Effect)
	// Guard makes the program good only while holds is true. Only an owner's first guard counts.
	Guard(owner any, holds func() bool)
	RanBackward()
	Refuse(reason string)
}

// Effect is something that the host does in each replay. Release says that it is needed no more.
type Effect interface {
	Run()
	Release()
}

type listening struct {
	Listener
	paused bool
}

var listeners thread.Slot

// Listen has a listener hear of what this goroutine does until stop, which it must call itself.
func Listen(l Listener) (stop func()) { return listeners.Set(&listening{Listener: l}) }

// Any reports whether any thread has a listener. It is cheap enough for every op to ask.
func Any() bool { return listeners.InUse() }

func current() (l *listening) {
	if Any() {
		l, _ = listeners.Get().(*listening)
	}
	return l
}

// IsCapturing reports whether this thread has a listener, paused or not.
func IsCapturing() bool { return current() != nil }

// Tell calls fn with this thread's listener, if it has one that is not paused, and reports whether it did.
func Tell(fn func(Listener)) bool {
	l := current()
	if l == nil || l.paused {
		return false
	}
	l.paused = true
	defer func() { l.paused = false }()
	fn(l.Listener)
	return true
}

// Unheard runs work that is no part of the program.
func Unheard(work func()) {
	if !Tell(func(Listener) { work() }) {
		work()
	}
}

// Refuse says why the call that this thread is capturing, if any, cannot be replayed.
func Refuse(reason string) {
	if Any() {
		Tell(func(l Listener) { l.Refuse(reason) })
	}
}
