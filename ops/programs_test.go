package ops_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/sample"
	"github.com/meshcast/meshcast/tensor"
)

var programMeshes = [][]int{{2}, {3}, {4}, {2, 2}, {2, 3}, {1, 2}}

// program is a chain of sample calls, each of which takes results of the earlier ones where it can.
// Every choice comes from the seed and from global shapes, so each run of it computes the same.
type program struct {
	seed  uint64
	cases []sample.Case
}

// execution is one run of a program.
type execution struct {
	*autograd.Scope
	choices, layouts *rand.Rand
	// mesh is nil for a dense run, which adds noise of the given size to each value that it passes on.
	mesh           *dist.Mesh
	noise          float64
	leaves, values []*autograd.Tensor
	log            []string
}

func isReal(s autograd.Sample) bool { return s.DType == 0 || s.DType == tensor.Float64 }

func (e *execution) place(t *autograd.Tensor) *autograd.Tensor {
	if e.mesh == nil || e.layouts.IntN(5) == 0 {
		return t
	}
	options := dist.Placements{dist.Replicate(), dist.Partial()}
	for axis := range t.Spec().Shape {
		options = append(options, dist.Shard(axis), dist.Shard(axis))
	}
	placements := make(dist.Placements, e.mesh.NDim())
	for dim := range placements {
		placements[dim] = options[e.layouts.IntN(len(options))]
	}
	return e.Op("reshard", t, e.mesh, placements)
}

func (e *execution) leaf(s autograd.Sample) *autograd.Tensor {
	t := e.place(sample.Draw(e.Scope, s, e.choices))
	if isReal(s) {
		t.SetRequiresGrad(true)
		e.leaves = append(e.leaves, t)
	}
	return t
}

// argument makes a tensor for a sample out of an earlier value, keeping that value's layout where the shapes allow.
func (e *execution) argument(s autograd.Sample, from *autograd.Tensor) *autograd.Tensor {
	switch shape := from.Spec().Shape; {
	case shape.Equal(s.Shape):
	case shape.Size() == s.Shape.Size():
		from = e.Op("reshape", from, s.Shape)
	case autograd.BroadcastsTo(shape, s.Shape):
		from = e.Op("multiply", from, e.leaf(autograd.Sample{Shape: s.Shape}))
	default:
		from = e.Op("add", e.Op("sin", e.Op("sum", from)), e.leaf(autograd.Sample{Shape: s.Shape}))
	}
	if s.Low != s.High {
		from = e.Op("add", e.Op("multiply", e.Op("sigmoid", from), s.High-s.Low), s.Low)
	}
	if e.noise != 0 {
		from = e.Op("add", from, e.Op("multiply", sample.Draw(e.Scope, autograd.Sample{Shape: s.Shape}, e.layouts), e.noise))
	}
	return from
}

// next prefers a call that can take the latest value as it is.
func (p program) next(e *execution) sample.Case {
	c := p.cases[e.choices.IntN(len(p.cases))]
	fits := func(s autograd.Sample) bool {
		return isReal(s) && s.Shape.Equal(e.values[len(e.values)-1].Spec().Shape)
	}
	for tries := 0; tries < 20 && !slices.ContainsFunc(c.Samples(), fits); tries++ {
		c = p.cases[e.choices.IntN(len(p.cases))]
	}
	return c
}

func (e *execution) step(c sample.Case) {
	var inputs []*autograd.Tensor
	from, line := e.values[len(e.values)-1], c.String()
	for _, s := range c.Samples() {
		if !isReal(s) || from == nil {
			inputs = append(inputs, e.leaf(s))
		} else if inputs, from = append(inputs, e.argument(s, from)), nil; e.choices.IntN(2) == 0 {
			from = e.values[e.choices.IntN(len(e.values))]
		}
		line += fmt.Sprint(" ", inputs[len(inputs)-1].Spec().Placements)
	}
	e.log = append(e.log, line)
	for _, result := range e.Apply(nil, c.Op, c.Args(inputs)) {
		if result.Spec().DType != tensor.Float64 {
			result = e.Op("astype", result, tensor.Float64)
		}
		if e.mesh != nil && e.layouts.IntN(4) == 0 {
			result = e.place(result)
		}
		e.values = append(e.values, result)
	}
}

// run returns every value of the program, and then every leaf's gradient.
func (p program) run(mesh *dist.Mesh, noise float64) (numbers [][]float64, log []string) {
	const steps = 6
	e := &execution{
		Scope: autograd.Default.Nest(), mesh: mesh, noise: noise,
		choices: rand.New(rand.NewPCG(p.seed, 0)), layouts: rand.New(rand.NewPCG(p.seed, 1)),
	}
	e.Owning, e.CheckReplicas = true, p.seed%2 == 0
	defer e.Close()
	defer random.Default.Seek(random.Default.Peek())
	first := p.cases[int(p.seed)%len(p.cases)]
	e.values = []*autograd.Tensor{e.leaf(autograd.Sample{Shape: append(first.Samples(), autograd.Sample{})[0].Shape})}
	for e.step(first); len(e.log) < steps; {
		e.step(p.next(e))
	}
	loss := e.Op("sum", e.values[0])
	for _, t := range e.values {
		loss = e.Op("add", loss, e.Op("sum", e.Op("multiply", t, sample.Draw(e.Scope, autograd.Sample{Shape: t.Spec().Shape}, e.choices))))
	}
	grads := e.Grad([]*autograd.Tensor{loss}, e.leaves, nil, autograd.GradOptions{AllowUnused: true})
	for _, t := range slices.Concat(e.values, grads) {
		if numbers = append(numbers, nil); t != nil {
			global := e.Read("test", t)
			numbers[len(numbers)-1] = tensor.ToSlice[float64](global)
			global.Release()
		}
	}
	return numbers, e.log
}

func agree(got, want [][]float64, tolerance float64) bool {
	return slices.EqualFunc(got, want, func(got, want []float64) bool {
		return slices.EqualFunc(got, want, func(x, y float64) bool { return math.Abs(x-y) <= tolerance*(1+math.Abs(y)) })
	})
}

// TestRandomPrograms starts programs from every sample of every op, on random layouts.
func TestRandomPrograms(t *testing.T) {
	var cases []sample.Case
	for _, op := range autograd.Ops() {
		for _, c := range sample.Cases(op) {
			if !slices.ContainsFunc(c.Samples(), func(s autograd.Sample) bool { return s.DType.IsFloat() && !isReal(s) }) {
				cases = append(cases, c)
			}
		}
	}
	programs, compared := len(cases), 0
	for seed := range programs {
		p := program{uint64(seed), cases}
		dense, _ := p.run(nil, 0)
		// A program with huge numbers, or that sits on a step of some function, has no one answer under rounding.
		const noise, tolerance = 1e-12, 1e-7
		above, _ := p.run(nil, noise)
		below, _ := p.run(nil, -noise)
		huge := slices.ContainsFunc(slices.Concat(dense...), func(x float64) bool { return math.Abs(x) > 1e6 })
		if huge || !agree(above, dense, tolerance) || !agree(below, dense, tolerance) {
			continue
		}
		compared++
		mesh := dist.NewMesh(programMeshes[seed%len(programMeshes)], nil, nil)
		got, log := p.run(mesh, 0)
		require.Len(t, got, len(dense))
		for i := range dense {
			require.True(t, agree(got[i:i+1], dense[i:i+1], tolerance),
				"program %d on mesh %v: %q\nvalue %d of %d is %v, but dense it is %v", seed, mesh, log, i, len(dense), got[i], dense[i])
		}
	}
	t.Logf("compared %d of %d programs", compared, programs)
	require.Greater(t, compared, programs*2/3)
}
