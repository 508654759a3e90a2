package ops_test

import (
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/sample"
	"github.com/meshcast/meshcast/internal/testkit"
	"github.com/meshcast/meshcast/tensor"
)

var everyKindOfCut = []layout{
	uneven, someEmpty, grid, pending, {"rows", []int{2}, []int{0}}, {"second axis", []int{2}, []int{1}},
}

// withElements returns an editor that passes each element of a float input through change.
func withElements(salt uint64, change func(x float64, source *rand.Rand) float64) editor {
	return func(t *autograd.Tensor, shared *rand.Rand) *autograd.Tensor {
		spec := t.Spec()
		if !spec.DType.IsFloat() {
			return t
		}
		all, source := elements[float64](t), rand.New(rand.NewPCG(shared.Uint64(), salt))
		for i, x := range all {
			all[i] = change(x, source)
		}
		var s tensor.Stream
		defer s.Close()
		return autograd.Default.FromDense(s.Cast(tensor.FromSlice(&s, all, spec.Shape), spec.DType))
	}
}

// agreesWithDense runs a call on each kind of layout, and compares its results and gradients with the dense ones.
func agreesWithDense(t *testing.T, c sample.Case, edit editor, same func(result bool, x, y float64) bool) {
	t.Helper()
	want := trial{Case: c, layout: dense, edit: edit}.runOn(tensor.CPU)
	if want.err != nil {
		return
	}
	results := len(c.Call(autograd.Default, c.Inputs(autograd.Default)))
	for _, l := range everyKindOfCut {
		tried := trial{Case: c, layout: l, edit: edit}
		got := tried.runOn(tensor.CPU)
		require.NoError(t, got.err, tried)
		require.Len(t, got.tensors, len(want.tensors), tried)
		for i, expected := range want.tensors {
			if expected != nil {
				err := compare(expected, got.tensors[i], func(x, y float64) bool { return same(i < results, x, y) })
				assert.NoError(t, err, "%v: tensor %d", tried, i)
			}
		}
	}
}

func near(x, y, tolerance float64) bool {
	return x == y || math.IsNaN(x) && math.IsNaN(y) || !math.IsInf(x, 0) && math.Abs(x-y) <= tolerance*(1+math.Abs(x))
}

func TestEveryOpNearTheEndOfFloat16(t *testing.T) {
	// Two such elements overflow, unless a third takes one of them back.
	huge := func(x float64, source *rand.Rand) float64 {
		if source.IntN(3) == 0 {
			return x
		}
		return math.Copysign(float64(33000+32*source.IntN(900)), x)
	}
	for _, c := range testkit.Sweep(allCases(), 12) {
		for salt := range uint64(2) {
			agreesWithDense(t, c.As(tensor.Float16), withElements(salt, huge), func(_ bool, x, y float64) bool {
				return near(x, y, tolerances[tensor.Float16])
			})
		}
	}
}

func TestEveryOpKeepsTheDigitsOfBFloat16(t *testing.T) {
	// These are exact, and so are their sums and products in float32, which bfloat16 must then round once.
	whole := func(x float64, _ *rand.Rand) float64 { return math.Round(100 * x) }
	for _, c := range allCases() {
		// Where a row is whole, the gradient starts from the rounded result.
		roundsTwice := strings.HasSuffix(c.Op.Name, "softmax")
		agreesWithDense(t, c.As(tensor.BFloat16), withElements(0, whole), func(result bool, x, y float64) bool {
			return near(x, y, 1e-4) || roundsTwice && !result && near(x, y, tolerances[tensor.BFloat16])
		})
	}
}

func TestEveryOpWithNaNAndInfinities(t *testing.T) {
	for _, specials := range [][]float64{{math.NaN()}, {math.Inf(1)}, {math.Inf(1), math.Inf(-1), 0}} {
		some := func(x float64, source *rand.Rand) float64 {
			if source.IntN(6) > 0 {
				return x
			}
			return specials[source.IntN(len(specials))]
		}
		for _, c := range testkit.Sweep(allCases(), 12) {
			// These regroup sums of products, and (a + b) * inf is not a * inf + b * inf.
			regroups := func(result bool) bool { return c.Op.Name == "scan" || strings.HasSuffix(c.Op.Name, "_norm") && !result }
			agreesWithDense(t, c, withElements(0, some), func(result bool, x, y float64) bool {
				return near(x, y, tolerances[tensor.Float64]) || regroups(result) && math.IsNaN(0*x) && math.IsNaN(0*y)
			})
		}
	}
}

func TestEveryOpKeepsTheSignOfZero(t *testing.T) {
	for _, oneIn := range []int{1, 2} {
		zeroed := func(x float64, source *rand.Rand) float64 {
			if source.IntN(oneIn) > 0 {
				return x
			}
			return math.Copysign(0, -1)
		}
		for _, c := range testkit.Sweep(allCases(), 12) {
			agreesWithDense(t, c, withElements(0, zeroed), func(result bool, x, y float64) bool {
				return near(x, y, tolerances[tensor.Float64]) && (!result || c.Op.Name == "scan" || x != 0 || math.Signbit(x) == math.Signbit(y))
			})
		}
	}
}
