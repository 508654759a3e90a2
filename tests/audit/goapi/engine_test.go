package goapi

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/sample"
	"github.com/meshcast/meshcast/internal/testkit"
)

type (
	tensors = []*mc.Tensor
	shapes  = [][]int
	// layout has each tensor's mesh, or nil.
	layout = []*mc.Mesh
)

// entry is one case.
type entry struct {
	family string
	// covers lists names, such as "Grad Tensor.Backward".
	covers string
	// tensors are float64 leaves. For anything else, set samples.
	tensors shapes
	samples []autograd.Sample
	call    func(t tensors) tensors
	// writes says that the first tensor is changed in place, and apart that the tensors never meet in one op.
	writes, apart bool
	// conversions, if set, has what the trace must show for each tensor when it is dense.
	conversions []string
	// follows has, for each result, the tensor whose device it is on. It is nil if all go to the leading device.
	follows []int
	// devices has each tensor's device, and is nil for the CPU.
	devices []mc.Device
}

func (e entry) deviceOf(i int) mc.Device {
	if e.devices == nil {
		return mc.CPU
	}
	return e.devices[i]
}

// withSamples returns the entry with a sample for each of its tensors.
func (e entry) withSamples() entry {
	for _, shape := range e.tensors {
		e.samples = append(slices.Clip(e.samples), autograd.Sample{Shape: shape})
	}
	e.tensors = nil
	return e
}

var (
	line    = mc.NewMesh([]int{3})
	grid    = mc.NewMesh([]int{2, 2})
	foreign = mc.NewMeshOfRanks([]int{3, 2, 1}, []int{3})
)

type finding string

func (f finding) Error() string { return string(f) }

// expect stops a case with a finding.
func expect(condition bool, format string, args ...any) {
	if !condition {
		panic(finding(fmt.Sprintf(format, args...)))
	}
}

// audit returns an error, which names the entry point and the layout, unless the case is sound.
func (e entry) audit() error { return e.auditOn(mc.CPU, func() bool { return true }) }

// auditOn is audit with the tensors on a device, in those layouts that are chosen.
func (e entry) auditOn(device mc.Device, chosen func() bool) (err error) {
	e = e.withSamples()
	n := len(e.samples)
	current := make(layout, n)
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("%s, with its tensors on %v: %v", e.covers, current, r)
		}
	}()
	mix := func(i int, one, others *mc.Mesh) layout {
		current = slices.Repeat(layout{others}, n)
		current[i] = one
		return current
	}
	dense := e.run(current)
	e.devices = slices.Repeat([]mc.Device{device}, n)
	for i := range n {
		for _, mesh := range []*mc.Mesh{line, grid} {
			if chosen() {
				e.run(mix(i, mesh, nil)).compare(dense)
			}
			if n > 2 && chosen() {
				e.run(mix(i, nil, mesh)).compare(dense)
			}
		}
		if n > 1 && !e.apart {
			e.expectRefusal(mix(i, nil, line), mc.ErrConversion, mc.PolicyError)
			if e.canClash(i) {
				e.expectRefusal(mix(i, foreign, line), mc.ErrMesh, mc.PolicyAuto)
			}
		}
	}
	return nil
}

// canClash reports whether tensor i and another have axes. A 0-d tensor adopts the others' mesh.
func (e entry) canClash(i int) bool {
	anchored := slices.DeleteFunc(slices.Clone(e.samples), func(s autograd.Sample) bool { return len(s.Shape) == 0 })
	return len(e.samples[i].Shape) > 0 && len(anchored) > 1
}

// arguments are fresh tensors for one run.
type arguments struct {
	leaves, given tensors
	values        [][]float64
	layouts       []string
}

func layoutOf(t *mc.Tensor) string {
	return fmt.Sprint(t.Placements(), " on ", t.Mesh(), " and ", t.Device())
}

func (e entry) arguments(scope *mc.Scope, l layout) (a arguments) {
	source := rand.New(rand.NewPCG(0, 0))
	for i, s := range e.samples {
		t := (*mc.Tensor)(sample.Draw(autograd.Default, s, source))
		a.values = append(a.values, testkit.Floats(t))
		if l[i] != nil {
			cuts := []mc.Placement{mc.Shard(0), mc.Shard(-1)}
			if t.NDim() == 0 {
				cuts = make([]mc.Placement, 2)
			}
			t = t.Distribute(l[i], cuts[:l[i].NDim()]...)
		}
		t = t.ToDevice(e.deviceOf(i)).In(scope)
		t.SetRequiresGrad(t.DType().IsFloat())
		a.leaves, a.layouts = append(a.leaves, t), append(a.layouts, layoutOf(t))
	}
	if a.given = slices.Clone(a.leaves); e.writes {
		a.given[0] = a.leaves[0].Clone()
	}
	mc.ManualSeed(0)
	return a
}

func (a arguments) expectUnchanged(written bool) {
	for i, t := range a.given {
		expect(layoutOf(t) == a.layouts[i], "the caller's tensor %d changed layout or device", i)
		expect(written && i == 0 || slices.Equal(testkit.Floats(t), a.values[i]), "the caller's tensor %d changed value", i)
	}
}

// outcome is what a run gave: its results, and then its gradients.
type outcome struct {
	names     []string
	values    [][]float64
	tolerance float64
	devices   []mc.Device
	transfers []bridge.Transfer
}

func (o *outcome) add(name string, t *mc.Tensor) {
	o.names, o.values = append(o.names, fmt.Sprint(name, " ", t.DType(), t.Shape())), append(o.values, testkit.Floats(t))
	o.tolerance = max(o.tolerance, 1e-9, map[mc.DType]float64{mc.Float32: 2e-5, mc.Float16: 1e-2, mc.BFloat16: 5e-2}[t.DType()])
}

func (o outcome) compare(dense outcome) {
	expect(slices.Equal(o.names, dense.names), "it gives %q, but the dense run gives %q", o.names, dense.names)
	for i, want := range dense.values {
		expect(slices.EqualFunc(o.values[i], want, func(a, b float64) bool {
			return a == b || math.IsNaN(a) && math.IsNaN(b) || math.Abs(a-b) <= o.tolerance*(1+min(math.Abs(a), math.Abs(b)))
		}), "%s is %v, but the dense run gives %v", o.names[i], o.values[i], want)
	}
}

func (e entry) run(l layout) (o outcome) {
	trace := mc.NewTrace()
	scope := mc.NewScope(mc.Traced(trace))
	defer scope.Close()
	a := e.arguments(scope, l)
	results := e.call(a.given)
	e.checkConversions(l, testkit.Converted(trace))
	o.transfers = trace.Transfers()
	var outputs, seeds, gradients tensors
	for _, t := range results {
		if o.devices = append(o.devices, t.Device()); t.RequiresGrad() {
			outputs, seeds = append(outputs, t), append(seeds, testkit.Count(t.Shape()...).Cos())
		}
	}
	leaves := slices.DeleteFunc(slices.Clone(a.leaves), func(t *mc.Tensor) bool { return !t.RequiresGrad() })
	if len(outputs) > 0 && len(leaves) > 0 {
		gradients = mc.Grad(outputs, leaves, mc.Seeds(seeds...), mc.AllowUnused())
	}
	// Nothing is read before this, so that a device compiles both directions as one program.
	for i, t := range results {
		o.add(fmt.Sprint("result ", i), t)
	}
	for i, g := range gradients {
		if g != nil {
			expect(g.Device() == leaves[i].Device(), "gradient %d is not on its tensor's device", i)
			expect(g.NDim() == 0 || layoutOf(g) == layoutOf(leaves[i]), "gradient %d is not placed as its tensor is", i)
			o.add(fmt.Sprint("gradient ", i), g)
		}
	}
	a.expectUnchanged(e.writes)
	return o
}

func (e entry) checkConversions(l layout, found []string) {
	mixed := slices.Contains(l, nil) && slices.ContainsFunc(l, func(m *mc.Mesh) bool { return m != nil })
	expect(!mixed || e.apart || found != nil, "the trace has no conversion")
	if e.conversions != nil {
		var wanted []string
		for i, mesh := range l {
			if mixed && mesh == nil {
				wanted = append(wanted, e.conversions[i])
			}
		}
		expect(slices.Equal(found, wanted), "the trace has the conversions %q, not %q", found, wanted)
	}
}

func (e entry) expectRefusal(l layout, kind mc.ErrorKind, policy mc.Policy) {
	scope := mc.NewScope(mc.ConversionPolicy(policy))
	defer scope.Close()
	a := e.arguments(scope, l)
	err := mc.Try(func() { e.call(a.given) })
	expect(errors.Is(err, kind), "it gives no %v, but %v", kind, err)
	a.expectUnchanged(false)
}
