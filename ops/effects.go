package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/tensor"
)

// An op has the effects of the steps that it expands into, so sort may raise because take_along_axis may.
// A tensor among the arguments may be a placeholder with no spec, and then counts as whatever has the most effects.

const takesAlongAnAxis = autograd.MayRaise

type arguments = func(name string) bridge.Arg

var (
	draws         = autograd.Draws.Always
	checksIndices = autograd.MayRaise.Always
	findsItsShape = autograd.ShapeFromValues.Always
)

// when returns the effects of a call that has them only under a condition.
func when(holds bool, effects autograd.Effects) autograd.Effects {
	if !holds {
		return 0
	}
	return effects
}

func isTensor(a bridge.Arg) bool {
	_, ok := a.Object.(bridge.Tensor)
	return ok
}

// mayHold reports whether an argument is a tensor whose dtype is accepted or unknown.
func mayHold(a bridge.Arg, accepts func(tensor.DType) bool) bool {
	t, ok := a.Object.(bridge.Tensor)
	return ok && (t.Spec() == nil || accepts(t.Spec().DType))
}

func isBool(dtype tensor.DType) bool     { return dtype == tensor.Bool }
func isNotFloat(dtype tensor.DType) bool { return !dtype.IsFloat() }

func attentionEffects(argument arguments) autograd.Effects {
	return when(argument("dropout_p").Scalar.Float() != 0, autograd.Draws)
}

func dropoutEffects(argument arguments) autograd.Effects {
	return when(argument("training").Scalar.Bits() != 0 && argument("p").Scalar.Float() != 0, autograd.Draws)
}

func powerEffects(argument arguments) autograd.Effects {
	isIntegral := func(a bridge.Arg) bool {
		return mayHold(a, isNotFloat) || a.IsScalar() && isNotFloat(a.Scalar.DType())
	}
	base, exponent := argument("x1"), argument("x2")
	mayBeNegative := isTensor(exponent) || exponent.Scalar.Float() < 0
	return when(isIntegral(base) && isIntegral(exponent) && mayBeNegative, autograd.MayRaise)
}

// indexEffects leaves out a plain integer that is out of range, since no tensor's elements are to blame for that.
func indexEffects(argument arguments) autograd.Effects {
	entries := argument("index").Entries()
	checked := slices.ContainsFunc(entries, func(a bridge.Arg) bool { return isTensor(a) || isBool(a.Scalar.DType()) })
	masked := slices.ContainsFunc(entries, func(a bridge.Arg) bool { return mayHold(a, isBool) })
	return when(checked, autograd.MayRaise) | when(masked, autograd.ShapeFromValues)
}

func setItemEffects(argument arguments) autograd.Effects {
	return when(!fillsUnderMask(argument), indexEffects(argument))
}

// fillsUnderMask reports whether a setitem is known to write one value under a mask that covers x.
func fillsUnderMask(argument arguments) bool {
	shapeOf := func(a bridge.Arg) (shape tensor.Shape, known bool) {
		if t, ok := a.Object.(bridge.Tensor); ok && t.Spec() != nil {
			return t.Spec().Shape, true
		}
		return nil, a.IsScalar()
	}
	entries := argument("index").Entries()
	if len(entries) != 1 || !mayHold(entries[0], isBool) {
		return false
	}
	x, knownX := shapeOf(argument("x"))
	mask, knownMask := shapeOf(entries[0])
	value, knownValue := shapeOf(argument("value"))
	return knownX && knownMask && knownValue && len(value) == 0 && mask.Equal(x)
}

func repeatEffects(argument arguments) autograd.Effects {
	return when(isTensor(argument("repeats")), autograd.ShapeFromValues|autograd.MayRaise)
}

func padEffects(argument arguments) autograd.Effects {
	return when(argument("mode").Object != "constant", autograd.MayRaise)
}

func searchSortedEffects(argument arguments) autograd.Effects {
	return when(!argument("sorter").IsNone(), autograd.MayRaise)
}

func crossEntropyEffects(argument arguments) autograd.Effects {
	return when(mayHold(argument("target"), isNotFloat), autograd.MayRaise)
}
