package kernel

import (
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	inf, nan = float32(math.Inf(1)), float32(math.NaN())
	specials = withNegatives(0, 1, 0.625, 2, inf, nan, math.MaxFloat32, math.SmallestNonzeroFloat32, 0x1p-126, 0x1p-127,
		88.72283, 88.72284, 87.4, 103.9, 104, 0x1p17, 0x1.000002p17, math.Pi, math.Pi/2, 252.89821, 1e30)
)

func withNegatives(values ...float32) []float32 {
	for _, x := range values {
		values = append(values, -x)
	}
	return values
}

// same tells zeros apart, but not NaNs.
func same(a, b float32) bool {
	return math.Float32bits(a) == math.Float32bits(b) || (math.IsNaN(float64(a)) && math.IsNaN(float64(b)))
}

func randoms(n int) []float32 {
	r, all := rand.New(rand.NewPCG(uint64(n), 0)), make([]float32, n)
	for i := range all {
		all[i] = float32(r.NormFloat64() * 3)
	}
	return all
}

type unaryCase struct {
	name  string
	loop  func(out, a []float32)
	exact func(float64) float64
	ulps  float64
}

func unaryCases(set Float32Set) []unaryCase {
	return []unaryCase{
		{"negative", set.Negative, func(x float64) float64 { return -x }, 0},
		{"abs", set.Abs, math.Abs, 0},
		{"relu", set.ReLU, func(x float64) float64 { return math.Max(x, 0) }, 0},
		{"sqrt", set.Sqrt, math.Sqrt, 0.5},
		{"exp", set.Exp, math.Exp, 2},
		{"log", set.Log, math.Log, 2},
		{"tanh", set.Tanh, math.Tanh, 2},
		{"erf", set.Erf, math.Erf, 2},
		{"sin", set.Sin, math.Sin, 2},
		{"cos", set.Cos, math.Cos, 2},
		{"sigmoid", set.Sigmoid, func(x float64) float64 { return 1 / (1 + math.Exp(-x)) }, 3},
		{"gelu", set.GELU, GELU, 6},
		{"geluTanh", set.GELUTanh, GELUTanh, 6},
		{"geluSlope", slopeOf(set.GELUGrad), GELUSlope, 6},
		{"geluTanhSlope", slopeOf(set.GELUTanhGrad), GELUTanhSlope, 6},
		{"silu", set.SiLU, SiLU, 6},
		{"siluSlope", slopeOf(set.SiLUGrad), SiLUSlope, 6},
	}
}

// slopeRoot returns about how far below zero a slope changes its sign.
func slopeRoot(name string) float32 {
	if name == "siluSlope" {
		return 1.28
	}
	return 0.75
}

func slopeOf(chain func(out, a, grad []float32)) func(out, a []float32) {
	return func(out, a []float32) {
		ones := make([]float32, len(a))
		Fill(ones, 1)
		chain(out, a, ones)
	}
}

func ulp(x float64) float64 { return math.Ldexp(1, max(math.Ilogb(x), -126)-23) }

func TestUnaryAccuracy(t *testing.T) {
	inputs := slices.Concat(specials, randoms(100_000))
	for bits := 0; bits < 1<<32; bits += 20011 {
		inputs = append(inputs, math.Float32frombits(uint32(bits)))
	}
	for quarter := range 90_000 {
		inputs = append(inputs, float32(float64(quarter)*math.Pi/2))
	}
	if testing.Short() {
		inputs = inputs[:len(specials)+10_000]
	}
	got := make([]float32, len(inputs))
	eachSet(t, func(t *testing.T, set Float32Set) {
		for _, c := range unaryCases(set) {
			c.loop(got, inputs)
			worst, worstAt := 0.0, float32(0)
			for i, x := range inputs {
				want := c.exact(float64(x))
				if same(got[i], float32(want)) {
					continue
				}
				unit := ulp(want)
				if strings.HasSuffix(c.name, "Slope") && x > -2*slopeRoot(c.name) && x < 0 {
					// The slopes cross zero here, as a difference of terms near a quarter.
					unit = max(unit, ulp(0.25))
				}
				miss := math.Abs(float64(got[i])-want) / unit
				if math.IsNaN(miss) || want == 0 && x == 0 {
					miss = math.Inf(1)
				}
				if miss > worst {
					worst, worstAt = miss, x
				}
			}
			t.Logf("%s: %.2f ulp at %g", c.name, worst, worstAt)
			assert.LessOrEqual(t, worst, c.ulps, "%s at %g", c.name, worstAt)
		}
	})
}

func TestGELUDefinitions(t *testing.T) {
	require.InDelta(t, 0.8413447460685429, GELU(1), 1e-15)
	for x := -5.0; x < 5; x += 0.37 {
		require.InDelta(t, x/2*(1+math.Tanh(math.Sqrt(2/math.Pi)*(x+0.044715*x*x*x))), GELUTanh(x), 1e-14)
		require.InDelta(t, (GELU(x+1e-5)-GELU(x-1e-5))/2e-5, GELUSlope(x), 1e-9)
		require.InDelta(t, (GELUTanh(x+1e-5)-GELUTanh(x-1e-5))/2e-5, GELUTanhSlope(x), 1e-9)
	}
	for x, want := range map[float64][]float64{math.Inf(-1): {0, 0, 0, 0}, math.Inf(1): {math.Inf(1), math.Inf(1), 1, 1}} {
		require.Equal(t, want, []float64{GELU(x), GELUTanh(x), GELUSlope(x), GELUTanhSlope(x)})
	}
}

// requireAnyLength runs loop in place on windows of a, and expects the same windows of want.
func requireAnyLength(t *testing.T, name string, a, want []float32, loop func(window []float32, start int)) {
	for n := range 70 {
		start, got := n%5, slices.Clone(a[:100])
		loop(got[start:start+n], start)
		require.True(t, slices.EqualFunc(slices.Concat(a[:start], want[start:start+n], a[start+n:100]), got, same), "%s of %d", name, n)
	}
}

func TestUnaryResultsDoNotDependOnPosition(t *testing.T) {
	a := slices.Concat(randoms(25), specials, randoms(60))
	eachSet(t, func(t *testing.T, set Float32Set) {
		for _, c := range unaryCases(set) {
			want := make([]float32, len(a))
			c.loop(want, a)
			requireAnyLength(t, c.name, a, want, func(window []float32, _ int) { c.loop(window, window) })
		}
	})
}

func TestFill(t *testing.T) {
	eachSet(t, func(t *testing.T, set Float32Set) {
		requireAnyLength(t, "fill", randoms(100), slices.Repeat([]float32{7}, 100), func(window []float32, _ int) { set.Fill(window, 7) })
	})
}

func TestBinaryLoopsAreExact(t *testing.T) {
	a, b := randoms(100), randoms(101)[:100]
	for _, x := range specials {
		a, b = append(a, slices.Repeat([]float32{x}, len(specials))...), append(b, specials...)
	}
	eachSet(t, func(t *testing.T, set Float32Set) {
		for name, c := range map[string]struct {
			loop  func(out, a, b []float32)
			exact func(a, b float64) float64
		}{
			"add":      {set.Add, func(a, b float64) float64 { return a + b }},
			"subtract": {set.Subtract, func(a, b float64) float64 { return a - b }},
			"multiply": {set.Multiply, func(a, b float64) float64 { return a * b }},
			"divide":   {set.Divide, func(a, b float64) float64 { return a / b }},
			"maximum":  {set.Maximum, func(a, b float64) float64 { return max(a, b) }},
			"minimum":  {set.Minimum, func(a, b float64) float64 { return min(a, b) }},
		} {
			got := make([]float32, len(a))
			c.loop(got, a, b)
			for i := range a {
				require.True(t, same(float32(c.exact(float64(a[i]), float64(b[i]))), got[i]), "%s(%g, %g) = %g", name, a[i], b[i], got[i])
			}
			requireAnyLength(t, name, a, got, func(window []float32, start int) { c.loop(window, window, b[start:][:len(window)]) })
		}
	})
}

func TestReductionsSeeEveryElementAndNoOther(t *testing.T) {
	eachSet(t, func(t *testing.T, set Float32Set) {
		require.Zero(t, set.Sum(nil))
		for n := 1; n < 150; n++ {
			for i := range n {
				for _, pair := range [][2]float32{{-3, -1}, {3, 1}, {1, nan}, {-1, inf}, {1, -inf}, {0, -specials[0]}, {-specials[0], 0}} {
					a := append(slices.Repeat(pair[:1], n), nan)[:n]
					a[i] = pair[1]
					total := 0 + float32(n-1)*pair[0] + pair[1]
					if got := set.Sum(a); !same(slices.Max(a), set.Max(a)) || !same(slices.Min(a), set.Min(a)) || (got != total && !same(got, total)) {
						t.Fatalf("max %g, min %g and sum %g of %v", set.Max(a), set.Min(a), got, a)
					}
				}
			}
		}
		require.InEpsilon(t, 1e5, set.Sum(slices.Repeat([]float32{0.1}, 1e6)), 1e-6)
	})
}

func TestHalfCastsMatchThePortableOnes(t *testing.T) {
	halves, floats := make([]uint16, 1<<16+5), slices.Clone(specials)
	for i := range halves {
		halves[i] = uint16(i)
		for _, low := range []uint32{0, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001} {
			floats = append(floats, math.Float32frombits(uint32(i)<<16|low))
		}
	}
	results := func(set Float32Set) ([]float32, []uint16) {
		wide, narrow := make([]float32, 2*len(halves)), make([]uint16, 2*len(floats))
		set.FromBFloat16(wide[len(halves):], halves)
		set.FromFloat16(wide, halves)
		set.ToBFloat16(narrow[len(floats):], floats)
		set.ToFloat16(narrow, floats)
		return wide, narrow
	}
	wantWide, wantNarrow := results(portableSet())
	eachSet(t, func(t *testing.T, set Float32Set) {
		wide, narrow := results(set)
		require.True(t, slices.EqualFunc(wantWide, wide, same))
		require.True(t, slices.Equal(wantNarrow, narrow))
	})
}

func TestTheLimitCapsTheChoice(t *testing.T) {
	sets := []Float32Set{{Name: "portable"}, {Name: "avx2"}}
	for limit, want := range map[string]string{"portable": "portable", "avx2": "avx2", "avx512": "avx2", "": "avx2"} {
		require.Equal(t, want, choose(sets, limit).Name)
	}
}

func TestAJobUsesTheFastestSetThatAllItsProcessesOffer(t *testing.T) {
	sets := []Float32Set{{Name: "portable"}, {Name: "neon"}, {Name: "neon_dotprod"}}
	for _, c := range []struct{ limit, other, want string }{
		{"", "portable neon neon_dotprod", "neon_dotprod"},
		{"", "portable neon", "neon"},
		{"neon", "portable neon neon_dotprod", "neon"},
		{"portable", "portable neon", "portable"},
		{"", "portable avx2 avx512", "portable"},
	} {
		exchange := func(mine []string) [][]string {
			require.Equal(t, choose(sets, c.limit).Name, mine[len(mine)-1])
			return [][]string{strings.Fields(c.other), mine}
		}
		require.Equal(t, c.want, agree(sets, c.limit, exchange).Name)
	}
}
