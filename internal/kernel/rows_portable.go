package kernel

import (
	"math"

	"github.com/meshcast/meshcast/internal/random"
)

// portableRows keeps its totals in float64.
func portableRows[T Float]() *RowSet[T] {
	return &RowSet[T]{
		Sum: Sum[T], Max: Max[T], Add: Add[T], Affine: affine[T], AddScaled: addScaled[T], Dot: dot[T],
		Exp: scaledExp[T], SumExp: sumExp[T], Keep: keep[T], weigh: weigh[T],
		normalize: normalize[T], normTotals: normTotals[T], normGrad: normGrad[T], philox: philox, drop: drop[T],
	}
}

func affine[T Float](out, a []T, from, scale, offset T) {
	for i, x := range a {
		out[i] = (x-from)*scale + offset
	}
}

func addScaled[T Float](out, a, b []T, scale T) {
	for i, x := range a {
		out[i] = x + b[i]*scale
	}
}

func dot[T Float](a, b []T, fromA, fromB T) T {
	total := 0.0
	for i, x := range a {
		total += float64(x-fromA) * float64(b[i]-fromB)
	}
	return T(total)
}

func scaledExp[T Float](out, a []T, from, scale T) T {
	total := 0.0
	for i, x := range a {
		out[i] = T(math.Exp(float64(x-from))) * scale
		total += float64(out[i])
	}
	return T(total)
}

func sumExp[T Float](a []T, from T) T {
	total := 0.0
	for _, x := range a {
		total += math.Exp(float64(x - from))
	}
	return T(total)
}

func keep[T Float](a []T, allowed []uint8, other T) {
	for i := range a {
		if allowed[i] == 0 {
			a[i] = other
		}
	}
}

func weigh[T Float](out, a, weight []T, from T) {
	for i, x := range a {
		out[i] = (x - from) * weight[i]
	}
}

func normalize[T Float](out, x, weight, bias []T, mean, scale T) {
	for i := range x {
		out[i] = (x[i]-mean)*scale*weight[i] + bias[i]
	}
}

func normTotals[T Float](weightGrad, biasGrad, x, grad, weight []T, mean, scale T) (T, T) {
	var plain, along float64
	for i, g := range grad {
		z := (x[i] - mean) * scale
		weightGrad[i] += g * z
		biasGrad[i] += g
		plain, along = plain+float64(g*weight[i]), along+float64(g*weight[i]*z)
	}
	return T(plain), T(along)
}

func normGrad[T Float](out, x, grad, weight []T, mean, scale, plain, along T) {
	for i, g := range grad {
		out[i] = (g*weight[i] - plain - (x[i]-mean)*scale*along) * scale
	}
}

func philox(out []uint32, counter, number, seed uint64) {
	for i := 0; i < len(out); i += 4 {
		*(*[4]uint32)(out[i:]) = random.Draw{Seed: seed, Number: number}.Block(counter + uint64(i/4))
	}
}

func drop[T Float](out, a []T, words []uint32, limit int32, scale T) {
	for i, x := range a {
		out[i] = 0
		if int32(words[i]>>1) > limit {
			out[i] = x * scale
		}
	}
}
