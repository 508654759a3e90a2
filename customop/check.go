package customop

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/random"
)

// Mismatch is the error for a function that fails its check.
type Mismatch struct {
	// Name is the function's, Layout says where its inputs were, and Problem what went wrong.
	Name, Layout, Problem string
	// Cause is what the function raised, if it did.
	Cause error
}

func (m *Mismatch) Error() string { return m.Name + ": with " + m.Layout + ", " + m.Problem }

// Unwrap returns the Cause.
func (m *Mismatch) Unwrap() error { return m.Cause }

// Check runs fn with copies of its inputs in every layout on meshes of 1, 2 and 3
// ranks, and on 2x2 and 2x3; where those are too many, in a fixed sample of them.
// Results and gradients must equal the dense run's, the inputs must stay as
// they were, and the dense gradient must pass [CheckGradient].
//
// It returns a [*Mismatch] if they do not, and fn's own error if the dense run
// fails. Every run starts from the same position of the default generator,
// which nothing else may use meanwhile.
func Check(s *autograd.Scope, name string, fn autograd.Callback, inputs []*autograd.Tensor) error {
	return check(s, name, fn, inputs, func(c *checker, dense outcome) {
		for l := range layouts(c.inputs, c.random) {
			c.compareLayout(l, dense)
		}
		c.compareDifferences(dense)
	})
}

// CheckGradient compares fn's dense gradient with finite differences, in float64
// if fn accepts that. It covers the inputs that require a gradient, or if none
// does, all the float ones. A custom op that has no backward passes.
func CheckGradient(s *autograd.Scope, name string, fn autograd.Callback, inputs []*autograd.Tensor) error {
	return check(s, name, fn, inputs, (*checker).compareDifferences)
}

type checker struct {
	scope  *autograd.Scope
	name   string
	fn     autograd.Callback
	inputs []array
	// differentiated lists the inputs whose gradients count, and chosen says that the caller picked them.
	differentiated []int
	chosen         bool
	draw           random.Draw
	random         *rand.Rand
}

// outcome is what one run gave.
type outcome struct {
	results []array
	// tracked marks the results that require a gradient.
	tracked []bool
	// grads follows checker.differentiated, and is nil if there is no backward.
	grads []array
}

func check(
	s *autograd.Scope, name string, fn autograd.Callback, inputs []*autograd.Tensor, compare func(*checker, outcome),
) (err error) {
	c := &checker{scope: s.Nest(), name: name, fn: fn, draw: random.Default.Peek(), random: rand.New(rand.NewPCG(1, 2))}
	c.scope.NoGrad, c.scope.Policy, c.scope.Traces, c.scope.CheckReplicas = false, bridge.PolicyAuto, nil, true
	defer c.scope.Close()
	defer random.Default.Seek(c.draw)
	defer func() {
		switch r := recover().(type) {
		case nil:
		case *Mismatch:
			err = r
		case *fault.Error:
			err = fault.Named(r, name).(error)
		default:
			panic(r)
		}
	}()
	c.takeInputs(inputs)
	compare(c, c.run(c.inputs, nil, true))
	return nil
}

func (c *checker) takeInputs(inputs []*autograd.Tensor) {
	var floats []int
	for i, t := range inputs {
		if t == nil {
			fault.Raise(fault.Type, "input %d must be a tensor, got None", i)
		}
		c.inputs = append(c.inputs, read(c.scope, t))
		if t.RequiresGrad() {
			c.differentiated = append(c.differentiated, i)
			c.chosen = true
		}
		if t.Spec().DType.IsFloat() {
			floats = append(floats, i)
		}
	}
	if !c.chosen {
		c.differentiated = floats
	}
}

func (c *checker) fail(l layout, format string, args ...any) {
	panic(&Mismatch{Name: c.name, Layout: l.String(), Problem: fmt.Sprintf(format, args...)})
}

// run calls the function on fresh copies of the inputs.
func (c *checker) run(inputs []array, l layout, backward bool) (o outcome) {
	s := c.scope.Nest()
	s.Owning = true
	defer s.Close()
	user := s.ForUser()
	defer user.Close()
	leaves, args := make([]*autograd.Tensor, len(inputs)), make([]*autograd.Tensor, len(inputs))
	before := make([][]array, len(inputs))
	for i, in := range inputs {
		leaves[i] = l.scatter(s, i, in, c.random)
		leaves[i].SetRequiresGrad(slices.Contains(c.differentiated, i))
		before[i] = readShards(leaves[i])
	}
	for i, leaf := range leaves {
		// The function takes over one hold. The other shows afterwards whether it wrote to the tensor.
		args[i] = user.Alias(leaf).Retain()
	}
	s.Own(args)

	random.Default.Seek(c.draw)
	results := s.Own(c.fn.Call(user, slices.Clone(args)))
	if len(results) == 0 || slices.Contains(results, nil) {
		fault.Raise(fault.Type, "the function must return one or more tensors")
	}
	for _, t := range results {
		o.results, o.tracked = append(o.results, read(s, t)), append(o.tracked, t.RequiresGrad())
	}
	if backward {
		o.grads = c.gradients(s, results, leaves)
	}
	for i, in := range inputs {
		if !slices.EqualFunc(readShards(leaves[i]), before[i], array.equal) || !read(s, args[i]).equal(in) {
			c.fail(l, "input %d was changed; write to a copy of it", i)
		}
	}
	return o
}

// gradients differentiates the sum of the results, each element with its own weight.
func (c *checker) gradients(s *autograd.Scope, results, leaves []*autograd.Tensor) (grads []array) {
	var outputs, seeds, wanted []*autograd.Tensor
	for slot, t := range results {
		spec := t.Spec()
		if t.RequiresGrad() {
			seed := array{dtype: spec.DType, shape: spec.Shape, floats: weights(slot, spec.Shape.Size())}
			outputs, seeds = append(outputs, t), append(seeds, seed.tensor(s))
		}
	}
	for _, i := range c.differentiated {
		wanted = append(wanted, leaves[i])
	}
	found := make([]*autograd.Tensor, len(wanted))
	if len(outputs) > 0 && len(wanted) > 0 {
		err := fault.Try(func() { found = s.Grad(outputs, wanted, seeds, autograd.GradOptions{AllowUnused: true}) })
		if errors.Is(err, errNoBackward) {
			return nil
		} else if err != nil {
			panic(err)
		}
	}
	for i, g := range found {
		if g == nil {
			g = s.Uniform(wanted[i].Spec(), 0)
		}
		grads = append(grads, read(s, g))
	}
	return grads
}

// weights are unequal, of mixed sign, exact in every float dtype, and the same in every run.
func weights(slot, n int) []float64 {
	source, all := rand.New(rand.NewPCG(3, uint64(slot))), make([]float64, n)
	for i := range all {
		all[i] = float64((32+source.IntN(64))*(1-2*source.IntN(2))) / 64
	}
	return all
}

// attempt is fault.Try for a failure that says something about the function, which an interrupt does not.
func attempt(fn func()) error {
	err := fault.Try(fn)
	if errors.Is(err, fault.Interrupted) {
		panic(err)
	}
	return err
}

func (c *checker) compareLayout(l layout, dense outcome) {
	var got outcome
	if err := attempt(func() { got = c.run(c.inputs, l, true) }); err != nil {
		panic(&Mismatch{
			Name: c.name, Layout: l.String(),
			Problem: "it fails where the dense run does not: " + err.Error(), Cause: err,
		})
	}
	if len(got.results) != len(dense.results) {
		c.fail(l, "there are %d results, but the dense run gives %d", len(got.results), len(dense.results))
	}
	allowed := toleranceFor(c.inputs, dense.results)
	for slot, want := range dense.results {
		if difference := allowed.compare(got.results[slot], want); difference != "" {
			c.fail(l, "result %d %s", slot, difference)
		}
	}
	if len(got.grads) != len(dense.grads) {
		c.fail(l, "there are %d gradients, but the dense run gives %d", len(got.grads), len(dense.grads))
	}
	for i, want := range dense.grads {
		if difference := allowed.compare(got.grads[i], want); difference != "" {
			c.fail(l, "the gradient of input %d %s", c.differentiated[i], difference)
		}
	}
}
