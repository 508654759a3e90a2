package goapi

import (
	"bytes"
	"cmp"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/sample"
)

var (
	quoted = regexp.MustCompile(`"[^"]*"`)
	python = regexp.MustCompile(`\b[a-z]+_[a-z0-9_]*\b|[a-z]=|\b(None|True|False|tuple|dict|asarray|astype)\b|\bdist\.`)
)

func pythonIn(text string) []string {
	return python.FindAllString(quoted.ReplaceAllString(text, ""), -1)
}

// logged returns what fn has warned of.
func logged(fn func()) string {
	var text bytes.Buffer
	log.SetOutput(&text)
	defer log.SetOutput(os.Stderr)
	fn()
	return text.String()
}

func TestEveryOpRefusesBadArgumentsInGosWords(t *testing.T) {
	wrong := []any{nil, -7, 0, 1.5, true, "wrong", []int{-3, 9, 9, 9, 9}, mc.Bool,
		(*autograd.Tensor)(mc.Zeros([]int{3, 1, 2, 1, 7, 2}, mc.WithDType(mc.Int8))), (*autograd.Tensor)(mc.Zeros([]int{11}))}
	faults := map[string]bool{}
	refusals := 0
	for _, op := range autograd.Ops() {
		if op.Go == "" || len(op.Samples) == 0 {
			continue
		}
		given := sample.Cases(op)[0].Replace(func(s autograd.Sample) any {
			return (*autograd.Tensor)(mc.Ones(s.Shape, mc.WithDType(cmp.Or(s.DType, mc.Float64))))
		})
		args := bridge.PackAll(given)
		for _, p := range op.Params[len(args):] {
			args = append(args, p.Default)
		}
		for i, p := range op.Params {
			// Go has no such option.
			if p.Name == "copy" {
				continue
			}
			for _, value := range wrong {
				changed := slices.Clone(args)
				changed[i] = bridge.Pack(value)
				if err := mc.Try(func() { autograd.Default.Apply(nil, op, changed) }); err != nil && op.Called == "" {
					refusals++
					if !strings.HasPrefix(err.Error(), strings.Replace(op.Go, "SplitAt", "Split", 1)+": ") || pythonIn(err.Error()) != nil {
						faults[err.Error()] = true
					}
				}
			}
		}
	}
	require.Greater(t, refusals, 2000)
	for message := range faults {
		t.Error(message)
	}
}

func TestEveryMethodNamesItselfAndTheOptionThatItRefuses(t *testing.T) {
	x, checked := reflect.ValueOf(mc.Ones([]int{2})), 0
	for method := range x.Type().Methods() {
		kind := method.Type
		if !kind.IsVariadic() || kind.In(kind.NumIn()-1) != reflect.TypeFor[[]mc.Option]() || method.Name == "SqueezeInPlace" {
			continue
		}
		args := []reflect.Value{x}
		for i := 1; i < kind.NumIn()-1; i++ {
			args = append(args, reflect.Zero(kind.In(i)))
		}
		err := mc.Try(func() { method.Func.Call(append(args, reflect.ValueOf(mc.WithNCols(1)))) })
		assert.EqualError(t, err, strings.Replace(method.Name, "SplitAt", "Split", 1)+": takes no option WithNCols")
		checked++
	}
	require.Greater(t, checked, 50)
}

func TestAdviceIsInGosWords(t *testing.T) {
	x, mesh := mc.Ones([]int{4, 2}), mc.NewMesh([]int{2}, "pp")
	leaf := func() *mc.Tensor { return mc.Ones([]int{2}).RequireGrad() }
	sgd := func(options mc.OptimizerOptions) *mc.Optimizer {
		return mc.NewOptimizer(mc.SGD, []*mc.Tensor{leaf()}, options)
	}
	model := func() *struct{ A, B *mc.Linear } {
		return &struct{ A, B *mc.Linear }{mc.NewLinear(2, 2, true), mc.NewLinear(2, 2, true)}
	}
	must := func(err error) {
		if err != nil {
			panic(err)
		}
	}
	same := func(in []*mc.Tensor) []*mc.Tensor { return in }
	for want, call := range map[string]func(){
		"MatMul: x2 must be a tensor, got nil":       func() { x.MatMul(nil) },
		"Sum: WithAxis must name each axis once":     func() { x.Sum(mc.WithAxis(0, 0)) },
		"Sum: WithAxis(5) is out of range":           func() { x.Sum(mc.WithAxis(5)) },
		"CumulativeSum: WithAxis must be given":      func() { x.CumulativeSum() },
		"PadLast: ":                                  func() { x.PadLast([]int{1}) },
		"WithAlignCorners must be left out":          func() { x.Reshape(1, 4, 2).Interpolate(mc.WithSize(3), mc.WithAlignCorners(true)) },
		"pass WithEnableGqa(true)":                   func() { k := x.Reshape(2, 2, 2); x.Reshape(4, 1, 2).ScaledDotProductAttention(k, k) },
		"At: index must hold 64-bit integers, Spans": func() { x.At(1.5) },
		"Split: parts must":                          func() { x.Split(3) },
		"only by Update, or in a NoGrad scope":       func() { leaf().AddInPlace(1) },
		"Backward: Seeds is needed":                  func() { leaf().Exp().Backward() },
		"that Exp saved were freed by an earlier":    func() { y := leaf().Exp().Sum(); y.Backward(); y.Backward() },
		"pass AllowUnused() to get nil":              func() { mc.Grad([]*mc.Tensor{leaf().Sum()}, []*mc.Tensor{leaf()}) },
		"SetRequiresGrad: a gradient needs":          func() { mc.Scalar[int64](1).RequireGrad() },
		"leaf only; use Detach":                      func() { leaf().Exp().SetRequiresGrad(false) },
		"NewParameter: data must be":                 func() { mc.NewParameter(mc.Scalar[int64](1)) },
		"NewMesh: dimNames must":                     func() { mc.NewMesh([]int{2}, "a", "b") },
		"Distribute: placements":                     func() { x.Distribute(mesh, mc.Shard(5)) },
		"FromLocal: ":                                func() { mc.FromLocal(map[int]*mc.Tensor{0: x}, mesh, mc.Shard(0)) },
		"LocalMap: Fn must return":                   func() { mc.LocalMap{Fn: same}.Apply(x.Distribute(mesh, mc.Shard(0))) },
		"PolicyError; place it with Distribute or":   func() { x.In(mc.NewScope(mc.ConversionPolicy(mc.PolicyError))).Add(x.Distribute(mesh, mc.Shard(0))) },
		"NewLinear: in must not be negative":         func() { mc.NewLinear(-1, 2, true) },
		"NewMoE: topK must be from 1 to experts":     func() { mc.NewMoE(2, 2, 2, 3) },
		"FillNormal: std":                            func() { leaf().FillNormal(0, -1) },
		"Parallelize: pattern":                       func() { mc.Parallelize(model(), mesh, "pp", mc.Plan{"c": mc.ColWiseParallel}) },
		"SGD: WeightDecay must":                      func() { sgd(mc.OptimizerOptions{WeightDecay: -1}) },
		"SGD: LR must":                               func() { sgd(mc.SGD.Defaults()).SetLR(-1) },
		"groups must have the optimizer's":           func() { sgd(mc.SGD.Defaults()).SetOptions(nil) },
		"Optimizer.Shard: BucketMB must":             func() { s := mc.NewShardingStage(1, mesh, "pp"); s.BucketMB = -1; sgd(mc.SGD.Defaults()).Shard(s) },
		"ClipGradNorm: maxNorm must":                 func() { mc.ClipGradNorm(nil, -1) },
		"WarmupCosine: WarmupSteps must":             func() { mc.WarmupCosine{}.Factor(0) },
		"LoadStateDict: the keys do not match":       func() { must(mc.LoadStateDict(model(), nil)) },
		"SetNumThreads: ":                            func() { mc.SetNumThreads(0) },
		"NewPipeline: splitAt has":                   func() { mc.NewPipeline(model(), mesh, []string{"c"}, mc.PipelineOptions{}) },
		"AutoPlan: Ranks must": func() {
			_, err := mc.AutoPlan(model(), func(b []*mc.Tensor) *mc.Tensor { return b[0] }, []*mc.Tensor{x}, mc.PlanOptions{Ranks: -1, Cluster: mc.ClusterPreset("h100", 1)})
			must(err)
		},
		"because the shape of the result of UniqueValues": func() {
			mc.Compile(func(in []*mc.Tensor, _ []*mc.KVCache) []*mc.Tensor { return []*mc.Tensor{in[0].UniqueValues()} }).Strict().Call(x)
		},
		"set PipelineOptions.Inexact": func() {
			m := model()
			mc.NewPipeline(m, mesh, []string{"b"}, mc.PipelineOptions{Microbatches: 2}).Step(func(batch []*mc.Tensor) *mc.Tensor {
				return m.B.Forward(m.A.Forward(batch[0]).Softmax(mc.WithAxis(0))).Mean()
			}, x)
		},
	} {
		if err := mc.Try(call); assert.ErrorContains(t, err, want) {
			// A call site is a path.
			assert.Empty(t, pythonIn(regexp.MustCompile(`\S*errors_test.go`).ReplaceAllString(err.Error(), "")), err.Error())
		}
	}
	assert.Contains(t, logged(func() {
		x.In(mc.NewScope(mc.ConversionPolicy(mc.PolicyWarn))).MatMul(x.Reshape(2, 4).Distribute(mesh, mc.Replicate()))
	}), ": MatMul: x1 is dense")
}

func TestTheUsersOwnNamesAreNotRespelled(t *testing.T) {
	path := filepath.Join(t.TempDir(), "no_grad None top_k")
	require.ErrorContains(t, mc.LoadState(mc.State{}, path), "LoadState: "+path)
	model := &struct{ LayerNorm *mc.Tensor }{mc.Ones([]int{2})}
	require.ErrorContains(t, mc.LoadStateDict(model, map[string]*mc.Tensor{"layer_norm": mc.Ones([]int{3})}), ": layer_norm must have shape")
	require.ErrorContains(t, mc.LoadStateDict(model, map[string]*mc.Tensor{"None": mc.Ones([]int{3})}), `unexpected ["None"]`)
	op := mc.NewCustomOp(mc.CustomOpDef{Name: "my_op", Inputs: []string{"attn_mask"}, Kernel: func(in []*mc.Tensor) []*mc.Tensor { return in }})
	require.ErrorContains(t, mc.Try(func() { op.Call(nil) }), "my_op: attn_mask must be a tensor, got nil")
}

func TestAnErrorSaysWhenANoGradScopeIsTheCause(t *testing.T) {
	w, outer := mc.Ones([]int{2}).RequireGrad(), mc.NewScope()
	defer outer.Close()
	x, quiet := mc.Ones([]int{2}).In(outer), outer.Nest(mc.NoGrad())
	double := mc.Function{
		Forward:  func(in []*mc.Tensor) (results, saved []*mc.Tensor) { return []*mc.Tensor{in[0].Mul(2)}, nil },
		Backward: func(grads, _ []*mc.Tensor) []*mc.Tensor { return []*mc.Tensor{grads[0].Mul(2)} },
	}
	closed := outer.Nest(mc.NoGrad())
	kept := w.In(closed).Exp().Keep()
	closed.Close()
	for name, y := range map[string]*mc.Tensor{
		"the newest scope": x.Mul(w).Add(x.In(quiet)), "inherited": x.In(quiet.Nest()).Mul(w), "kept": kept.Mul(2),
		"put in another": w.In(quiet).Exp().In(mc.NewScope()), "an op of several": w.In(quiet).Var(), "a Function": double.Apply(w.In(quiet))[0],
	} {
		assert.ErrorContains(t, mc.Try(func() { y.Sum().Backward() }), "NoGrad scope", name)
		assert.ErrorContains(t, mc.Try(func() { mc.Grad([]*mc.Tensor{y.Sum()}, []*mc.Tensor{w}) }), "NoGrad scope", name)
		assert.ErrorContains(t, mc.Try(func() { y.RegisterHook(func(*mc.Tensor) *mc.Tensor { return nil }) }), "NoGrad scope", name)
	}
	for _, y := range []*mc.Tensor{x, x.In(quiet).Exp(), x.Mul(w).Detach()} {
		assert.Equal(t, "Backward: the tensor does not require a gradient", fmt.Sprint(mc.Try(func() { y.Sum().Backward() })))
	}
}
