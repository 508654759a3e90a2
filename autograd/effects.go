package autograd

import "github.com/meshcast/meshcast/bridge"

// Effects is a set of the things that a call does besides computing its results from its operands.
type Effects uint8

// The effects.
const (
	// Draws says that the call advances a random generator.
	Draws Effects = 1 << iota
	// WritesState says that it reads or changes something that is not a tensor.
	WritesState
	// ShapeFromValues says that the elements of its operands decide the shapes of its results, or of its steps'.
	ShapeFromValues
	// MayRaise says that some elements are an error.
	MayRaise
	// RunsUserCode says that its kernel is a user's. Its results depend only on the operands, but it runs each time.
	RunsUserCode
)

// Always is the [Op.Effects] of an op whose calls all have e.
func (e Effects) Always(func(name string) bridge.Arg) Effects { return e }

// EffectsOf returns the effects of a call that has an argument for each parameter.
func (op *Op) EffectsOf(args []bridge.Arg) Effects {
	if op.Effects == nil {
		return 0
	}
	signature := op.Signature()
	return op.Effects(func(name string) bridge.Arg { return args[signature.Find(name)] })
}
