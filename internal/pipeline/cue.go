package pipeline

import (
	"cmp"
	"errors"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// callSite finds a micro-batch's call in the rehearsal, together with how many came before it there.
// So work that only one of them does, such as filling a cache, does not put the rest out of step.
type callSite struct {
	op   *autograd.Op
	site bridge.Site
}

// cue has what makes a micro-batch's call its part of the whole batch's.
type cue struct {
	mixer *mixer
	// numbers and constants have the whole batch's, which may depend on its size or on other rows.
	numbers   map[int]tensor.Scalar
	constants map[int]*autograd.Tensor
	// options is a key of the other arguments.
	options string
	// shapes has those of the operands, and facts what they were. result is the first one's role.
	shapes  []tensor.Shape
	facts   []fact
	result  role
	instead change
	// isWhole says that instead gives the whole batch's results, whatever the operands are.
	isWhole bool
	// isVital marks a call that counts or draws for its rows, and hasDiffered one that a micro-batch has had to change.
	isVital, hasDiffered bool
	isAbsent, isForeign  bool
	draws, numbersRows   bool
	// isBlind says that the rehearsal had read an absent number by then, so that what it took for real may not be.
	isBlind bool
}

// cue returns nil for a call that has nothing of the batch or of the weights, or that the loss must not depend on.
func (c *call) cue(result role, instead change) *cue {
	if !c.isAbsent && !c.has(byRow) || result == mixed {
		return nil
	}
	q := &cue{
		mixer: c.mixer(), numbers: map[int]tensor.Scalar{}, constants: map[int]*autograd.Tensor{},
		options: optionsOf(c.op, c.args),
		facts:   c.facts, result: result, instead: instead, isWhole: !c.isAbsent && result == fixed,
		isAbsent: c.isAbsent, isForeign: c.isForeign, draws: c.drawn != nil,
		numbersRows: c.numbersRows, isBlind: c.hasReadBlind,
	}
	for i, a := range c.args {
		if isNumber(c.op, i, a) {
			q.numbers[i] = a.Scalar
		}
	}
	for i, t := range c.operands {
		if f := c.facts[i]; f.constant != nil {
			q.constants[i] = f.constant
		} else if f.role == fixed && !f.isAbsent && !q.isWhole {
			q.constants[i] = c.held.Alias(t)
		}
		q.shapes = append(q.shapes, t.Spec().Shape)
	}
	reduces := c.is(ref.Sum, ref.Mean) || parameterAt(c.op, "reduction") >= 0
	q.isVital = c.isAbsent && (result == summed || reduces || q.draws)
	return q
}

func isNumber(o *autograd.Op, i int, a bridge.Arg) bool {
	return i < len(o.Params) && a.IsScalar() &&
		slices.Contains([]bridge.Kind{bridge.KindOperand, bridge.KindScalar, bridge.KindFloat}, o.Params[i].Kind)
}

func optionsOf(o *autograd.Op, args []bridge.Arg) string {
	var key []byte
	for i, a := range args {
		if _, isMesh := a.Object.(*dist.Mesh); isMesh || isNumber(o, i, a) {
			a = bridge.Pack("")
		}
		key = a.AppendKey(key)
	}
	return string(key)
}

// follow runs a micro-batch's call as the script says.
func (m *microbatch) follow(
	s *autograd.Scope, o *autograd.Op, args []bridge.Arg, target *autograd.Tensor,
) (results []*autograd.Tensor) {
	operands := tensorsIn(args)
	if passesOn(o, operands) {
		return m.passOn(s, o, args, operands[0], target)
	}
	at := callSite{o, settings.Site(&s.Settings)}
	q := m.cueAt(s, at)
	if q == nil {
		results = m.run(s, o, args, target)
		m.noteUnscripted(at, operands, results, target != nil)
		return results
	}
	steps := s.Nest()
	steps.Owning, steps.Recorder = true, nil
	defer steps.Close()
	made, axes := origin{cues: []*cue{q}}, []rowAxis(nil)
	m.hasDrawnAnew = false
	if !q.isWhole || q.isBlind {
		made.fault = q.inherited(m, operands)
	}
	if !q.isWhole {
		var refusal *fault.Error
		if errors.As(fault.Try(func() { args, axes = q.apply(m, steps, o, args) }), &refusal) {
			if refusal.Kind != fault.Value {
				panic(refusal)
			}
			made.fault = cmp.Or(made.fault, refusal)
		}
	}
	if q.instead == nil || made.fault != nil {
		results = m.run(s, o, args, target)
	} else {
		q.hasDiffered, steps.Autocast = true, 0
		results = aliases(s, q.instead(m, steps, args))
	}
	if m.hasDrawnAnew && !q.isWhole {
		made.fault = cmp.Or(made.fault, diverged("drew other random numbers in "+q.mixer.String()))
	}
	for i, t := range results {
		if i < len(axes) {
			made.rows = &axes[i]
		}
		m.note(t, made)
	}
	return results
}

// cueAt returns the cue of the next call at a place, or nil.
func (m *microbatch) cueAt(s *autograd.Scope, at callSite) *cue {
	cues := m.step.script.cues[at]
	if !m.isInBackward || m.isRepeating {
		m.calls[at]++
		if m.calls[at] <= len(cues) {
			return cues[m.calls[at]-1]
		}
		return nil
	}
	// Only another library's backward gets here.
	// It may be running a forward call again, unless this is a formula of its own.
	i := slices.IndexFunc(cues, func(q *cue) bool { return q != nil && q.hasDiffered })
	switch {
	case i < 0 || s.NoGrad && at.site == m.step.site:
		return nil
	case len(cues) > 1:
		m.failure = fault.New(fault.Value,
			"%v depends on the whole batch, and is called more than once, so it cannot be computed again "+
				"in backward; move it out of the checkpoint", cues[i].mixer)
		return nil
	}
	return cues[0]
}

// inherited returns what is wrong with the operands that the micro-batch has computed for itself, if anything.
func (q *cue) inherited(m *microbatch, operands []*autograd.Tensor) *fault.Error {
	if len(operands) != len(q.facts) {
		return q.gave("other operands")
	}
	for i, t := range operands {
		switch from := m.originOf(t); {
		case q.constants[i] != nil && !q.isBlind:
		case from.fault != nil:
			return from.fault
		case !from.isFrom(q.facts[i].cue):
			return q.gave("the result of another call")
		}
	}
	return nil
}

func (q *cue) gave(what string) *fault.Error {
	return diverged("gave " + q.mixer.String() + " " + what)
}

// apply returns a call's arguments with the whole batch's numbers, and its own rows of the whole batch's constants.
// If the rehearsal took the results for fixed and they follow the rows, it also returns where they have those.
func (q *cue) apply(m *microbatch, s *autograd.Scope, o *autograd.Op, args []bridge.Arg) ([]bridge.Arg, []rowAxis) {
	operands := tensorsIn(args)
	if len(operands) != len(q.shapes) {
		return args, nil
	}
	facts, hasMoreRows := slices.Clone(q.facts), false
	for i, t := range operands {
		switch shape := t.Spec().Shape; {
		case facts[i].role != fixed:
			if q.isVital && !q.fits(m, i, shape) {
				panic(q.gave("rows of another kind"))
			}
		case !shape.Equal(q.shapes[i]):
			facts[i], hasMoreRows = fact{role: byRow, rowAxis: q.rowsIn(m, i, t)}, true
		}
	}
	// Only a call that makes a tensor of the batch's size has a reason to be given other options.
	if optionsOf(o, args) != q.options &&
		(q.result != fixed || hasMoreRows || o != ref.Tile && o != ref.Repeat) {
		panic(q.gave("other arguments"))
	}
	var axes []rowAxis
	if hasMoreRows {
		axes = q.keepsApart(m, s, o, args, facts)
	}
	args = mapTensors(args, func(i int, t *autograd.Tensor) *autograd.Tensor {
		if q.numbersRows && i == 1 {
			requireRange(s, t, q.mixer)
		} else if whole := q.constants[i]; whole != nil {
			return q.constant(m, s, t, whole, facts[i])
		}
		return t
	})
	for i, whole := range q.numbers {
		if args[i].Scalar == whole {
			continue
		}
		if q.isBlind || q.isForeign && q.isAbsent {
			panic(q.gave("another number"))
		}
		args[i].Scalar, q.hasDiffered = whole, true
	}
	return args, axes
}

// fits reports whether an operand has the shape of the micro-batch's part of the whole batch's.
func (q *cue) fits(m *microbatch, operand int, shape tensor.Shape) bool {
	f, want := q.facts[operand], q.shapes[operand]
	switch {
	case f.role != byRow || len(shape) != len(want):
	case f.isPicked:
		want = want.With(f.axis, shape[f.axis])
	default:
		want = want.With(f.axis, want[f.axis]/m.step.rows*m.rows)
	}
	return shape.Equal(want)
}

// rowsIn returns where the rows are in an operand that the rehearsal took for fixed,
// but whose shape follows the batch's.
func (q *cue) rowsIn(m *microbatch, operand int, t *autograd.Tensor) rowAxis {
	whole, own, rows := q.shapes[operand], t.Spec().Shape, rowAxis{groups: 1, count: m.step.rows}
	rows.axis = slices.IndexFunc(autograd.Sequence(len(whole)), func(axis int) bool {
		return whole[axis]%rows.count == 0 && whole.With(axis, whole[axis]/rows.count*m.rows).Equal(own)
	})
	if known := m.originOf(t).rows; known != nil && known.axis == rows.axis {
		return *known
	}
	if i := slices.IndexFunc(q.facts, func(f fact) bool { return f.role == byRow }); i >= 0 {
		rows.groups, rows.isPicked = q.facts[i].groups, q.facts[i].isPicked
	}
	if rows.axis < 0 || rows.isPicked || whole[rows.axis]%(rows.groups*rows.count) != 0 {
		panic(q.gave("a tensor of another kind"))
	}
	return rows
}

// keepsApart judges a call again, now that more of its operands are known to have rows.
func (q *cue) keepsApart(
	m *microbatch, s *autograd.Scope, o *autograd.Op, args []bridge.Arg, facts []fact,
) (axes []rowAxis) {
	steps := silenced(s)
	defer steps.Close()
	c := m.step.script.imagined(steps, o, args, q.shapes, facts)
	isRight := false
	switch reduction, _ := c.argument("reduction").Object.(string); {
	case c.has(summed) || q.draws && q.result == fixed:
	case q.numbersRows:
		isRight = !slices.ContainsFunc(facts, func(f fact) bool {
			return f.role == byRow && f.rowAxis != facts[0].rowAxis
		})
	case c.mask() != nil:
		isRight = q.result == byRow && facts[0].rowAxis == facts[1].rowAxis
	case q.result != summed:
		axes = c.rowAxes(steps, c.args)
		isRight = axes != nil
	case reduction != "":
		isRight = c.probe(steps, withArgument(o, c.args, "reduction", "none")).axes != nil
	default:
		isRight = c.probe(steps, c.args).sumsRows
	}
	if !isRight && q.result == fixed {
		panic(fault.New(fault.Value,
			"%v works across the rows of a tensor that has the batch's size but does not come from the batch; "+
				"put what that is made from in the batch, or %s", q.mixer, inexactAdvice))
	}
	if !isRight {
		panic(q.mixer.mixes())
	}
	if q.result != fixed {
		return nil
	}
	return axes
}

// constant returns what stands for a real operand that is not known to follow the rows.
func (q *cue) constant(m *microbatch, s *autograd.Scope, own, whole *autograd.Tensor, f fact) *autograd.Tensor {
	if tape.Identity(own) == tape.Identity(whole) {
		return own
	}
	steps := untracked(s)
	defer steps.Close()
	want := own.Spec().Shape
	if f.role == byRow {
		whole = m.partOf(steps, whole, f.rowAxis)
	}
	if own.RequiresGrad() || own.Spec().DType != whole.Spec().DType {
		panic(q.gave("a tensor of another kind"))
	}
	// Another library has saved the micro-batch's own for backward.
	if !q.isBlind && (m.step.Backward == nil || want.Size() == 1 && !q.isForeign) {
		q.hasDiffered = true
		return s.Alias(whole)
	}
	requireAll(steps, op.LogicalOr(steps, op.Equal(steps, own, whole), op.NotEqual(steps, own, own)), q.mixer)
	return own
}

// partOf returns the micro-batch's own rows of a tensor.
func (m *microbatch) partOf(s *autograd.Scope, whole *autograd.Tensor, rows rowAxis) *autograd.Tensor {
	shape := whole.Spec().Shape
	run := shape[rows.axis] / rows.groups / rows.count
	if rows.groups == 1 {
		return op.Narrow(s, whole, rows.axis, run*m.first, run*m.rows)
	}
	grouped := op.Reshape(s, whole,
		slices.Concat(shape[:rows.axis], []int{rows.groups, run * rows.count}, shape[rows.axis+1:]))
	return op.Reshape(s, op.Narrow(s, grouped, rows.axis+1, run*m.first, run*m.rows),
		shape.With(rows.axis, rows.groups*run*m.rows))
}

// requireRange raises an error unless an index is 0, 1, 2 and so on.
func requireRange(outer *autograd.Scope, index *autograd.Tensor, blamed *mixer) {
	s := untracked(outer)
	defer s.Close()
	s.Device = index.Device()
	requireAll(s, op.Equal(s, op.Reshape(s, index, []int{-1}), op.Arange(s, index.Spec().Shape.Size())), blamed)
}

// requireAll is an op, so that each replay of a compiled step checks too.
func requireAll(s *autograd.Scope, holds *autograd.Tensor, blamed *mixer) {
	s.Apply(nil, requireSame, bridge.PackAll([]any{op.All(s, holds), blamed.String()}))
}

var requireSame = &autograd.Op{
	Name: "require_same", Params: []bridge.Param{{Name: "same"}, {Name: "call", Kind: bridge.KindString}},
	Effects: autograd.MayRaise.Always,
	Define: func(d *autograd.Def) {
		blamed := d.Attr("call").Object.(string)
		failure := func(int64) *fault.Error {
			return fault.New(fault.Value,
				"%s has an operand that depends on other rows of the batch, on a number read from a tensor, or on PyTorch's own draws, "+
					"so micro-batches would change the answer; %s", blamed, inexactAdvice)
		}
		d.Out(tensor.Bool, tensor.Shape{})
		d.Kernel(func(l *dist.Local) {
			l.Out[0] = l.In[0]
			if l.In[0].Item().Bits() == 0 {
				panic(failure(0))
			}
		})
		form.SetOne(d, func(l form.Local) *prim.Node {
			l.Check(l.Node(0), prim.Map(prim.Not, l.Node(0)), failure)
			return l.Node(0)
		})
	},
}
