package optim

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/tensor"
)

// The places of the options in the vector that carries them. Whether there are moments shows in the operands.
const (
	atLR = iota
	atWeightDecay
	atMaximize
	atMomentum
	atDampening
	atNesterov
	atBeta1
	atBeta2
	atEps
	atDecoupled
	optionCount
)

func (o *Options) asValue(a Algorithm) *dist.Value {
	flag := map[bool]float64{true: 1}
	numbers := []float64{
		o.LR, o.WeightDecay, flag[o.Maximize], o.Momentum, o.Dampening, flag[o.Nesterov],
		o.Betas[0], o.Betas[1], o.Eps, flag[a.ruleFor(o) == AdamW],
	}
	var s tensor.Stream
	defer s.Close()
	return dist.FromDense(tensor.FromSlice(&s, numbers, tensor.Shape{optionCount}))
}

func optionsFrom(n []float64, amsGrad bool) *Options {
	decayAs := Adam
	if n[atDecoupled] != 0 {
		decayAs = AdamW
	}
	return &Options{
		LR: n[atLR], WeightDecay: n[atWeightDecay], Maximize: n[atMaximize] != 0,
		Momentum: n[atMomentum], Dampening: n[atDampening], Nesterov: n[atNesterov] != 0,
		Betas: [2]float64{n[atBeta1], n[atBeta2]}, Eps: n[atEps], AMSGrad: amsGrad, DecayAs: decayAs,
	}
}

// updateWeights returns the next weights and their next state: the moments, and for 16 bits last the master weights.
var updateWeights = &autograd.Op{
	Name: "update_weights", Results: autograd.ListResult,
	Params: []bridge.Param{
		{Name: "weights"}, {Name: "state", Kind: bridge.KindTensorList},
		{Name: "grad"}, {Name: "step"}, {Name: "options"},
		{Name: "algorithm", Kind: bridge.KindString}, {Name: "first", Kind: bridge.KindBool},
	},
	Define: defineUpdate,
}

// rule is one kind of update.
type rule struct {
	Algorithm
	// results counts the weights and their state. The gradient, the step and the options follow those.
	results, moments int
}

func defineUpdate(d *autograd.Def) {
	u := rule{Algorithm(d.Attr("algorithm").Object.(string)), d.Operands() - 3, d.Operands() - 4}
	if d.In(0).DType.IsHalf() {
		u.moments--
	}
	for i := range u.results {
		d.Out(d.In(i).DType, d.In(i).Shape)
	}
	labels := slices.Repeat([][]int{autograd.Sequence(d.In(0).NDim())}, u.results+1)
	d.Labels(append(labels, nil, nil), labels[1:]...)
	if !d.Bool("first") {
		tape.Continues(d)
	}
	d.Kernel(u.kernel)
	tape.SetFLOPs(d, u.flopsForEach()*float64(d.In(0).Shape.Size()))
	tape.SetForm(d, func(l *dist.Local) {
		form.Of(u.form)(l)
		form.Replace(l, u.results)
	})
}

// flopsForEach is about the arithmetic for one weight: its decay and its step, and the same again for each moment.
func (u rule) flopsForEach() float64 { return 4 * float64(1+u.moments) }

func (u rule) kernel(l *dist.Local) {
	for i := range l.Out {
		l.Out[i] = l.In[i]
		if !l.Writable {
			l.Out[i] = l.Clone(l.In[i])
		}
	}
	grad, step, options := l.In[u.results], l.In[u.results+1], l.In[u.results+2]
	u.updateShard(l.Stream, optionsFrom(tensor.Data[float64](options), u.moments == 3), step.Item().Int(), grad, l.Out)
}
