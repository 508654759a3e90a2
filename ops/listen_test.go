package ops_test

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// step is one op that ran.
type step struct {
	*tap.Call
	op       *autograd.Op
	operands []*dist.Spec
}

// stepsOf returns the ops that work runs, without those that only expand.
func stepsOf(work func()) []step {
	l := &stepListener{}
	defer tap.Listen(l)()
	work()
	return l.steps
}

type stepListener struct {
	tap.Listener
	steps []step
}

func (l *stepListener) Ran(call *tap.Call, operands, _ []*dist.Value) {
	s := step{Call: call, op: call.Op.(*autograd.Op)}
	for _, v := range operands {
		s.operands = append(s.operands, v.Spec)
	}
	l.steps = append(l.steps, s)
}

func (*stepListener) Drew(_ *random.Generator, draw random.Draw) (seed, number *dist.Value) {
	word := func(bits uint64) *dist.Value {
		return dist.Uniform(dist.DenseSpec(tensor.Int64, tensor.Shape{}), tensor.IntScalar(int64(bits)))
	}
	return word(draw.Seed), word(draw.Number)
}

func (*stepListener) Touched(any)                               {}
func (*stepListener) Kept(any)                                  {}
func (*stepListener) IsNew(any) bool                            { return true }
func (*stepListener) UsedGrad(any, bool)                        {}
func (*stepListener) Made(*dist.Value, any, func() *dist.Value) {}
func (*stepListener) RanBackward()                              {}
func (*stepListener) Refuse(string)                             {}
