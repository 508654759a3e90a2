package meshcast

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/nn"
	"github.com/meshcast/meshcast/optim"
)

// Algorithm is an optimizer's update rule. Defaults gives PyTorch's options for it.
//
// Methods:
//
//	Defaults() Options
type Algorithm = optim.Algorithm

// OptimizerOptions are the settings of one group of parameters.
//
// Fields:
//
//	LR float64
//	WeightDecay float64
//	Maximize bool
//	Momentum float64
//	Dampening float64
//	Nesterov bool
//	Betas [2]float64
//	Eps float64
//	AMSGrad bool
//	DecayAs Algorithm
type OptimizerOptions = optim.Options

// WarmupCosine is a schedule, whose Factor at a step multiplies the learning rate.
//
// Fields:
//
//	WarmupSteps, TotalSteps int
//	MinRatio float64
//
// Methods:
//
//	Factor(step int) float64
type WarmupCosine = optim.WarmupCosine

// ShardingStage says how an optimizer shares its work among the ranks of one mesh dim.
//
// Fields:
//
//	Level int
//	Mesh *dist.Mesh
//	MeshDim string
//	TensorFusion bool
//	BucketMB float64
//	BalancedSaveLoad bool
//
// Methods:
//
//	Check()
type ShardingStage = optim.Stage

// The algorithms.
const (
	SGD   = optim.SGD
	Adam  = optim.Adam
	AdamW = optim.AdamW
)

// NewShardingStage returns stage 1, 2 or 3, with tensor fusion in buckets of 64 MiB.
func NewShardingStage(level int, mesh *Mesh, meshDim string) ShardingStage {
	return optim.NewStage(level, mesh, meshDim)
}

// Optimizer updates parameters from their gradients, and follows them when they are placed anew.
// A 16-bit parameter is updated through a float32 copy.
type Optimizer optim.Optimizer

// NewOptimizer returns an optimizer with one group of parameters.
func NewOptimizer(algorithm Algorithm, parameters []*Tensor, options OptimizerOptions) *Optimizer {
	o := (*Optimizer)(optim.New(algorithm))
	o.AddGroup(parameters, options)
	return o
}

func (o *Optimizer) inner() *optim.Optimizer { return (*optim.Optimizer)(o) }

// AddGroup adds parameters with options of their own.
func (o *Optimizer) AddGroup(parameters []*Tensor, options OptimizerOptions) {
	o.inner().AddGroup(autograd.Default, toInner(parameters), options)
}

// Options returns a copy of each group's options.
func (o *Optimizer) Options() []OptimizerOptions { return o.inner().Options() }

// SetOptions replaces each group's options.
func (o *Optimizer) SetOptions(groups []OptimizerOptions) {
	o.inner().SetOptions(autograd.Default, groups)
}

// SetLR gives every group the same learning rate.
func (o *Optimizer) SetLR(rate float64) {
	groups := o.Options()
	for i := range groups {
		groups[i].LR = rate
	}
	o.SetOptions(groups)
}

// Step updates each parameter that has a gradient. The options, such as Traced, apply to this call.
func (o *Optimizer) Step(options ...ScopeOption) { o.inner().Step(NewScope(options...).inner()) }

// ZeroGrad forgets the parameters' gradients.
func (o *Optimizer) ZeroGrad() { o.inner().ZeroGrad(autograd.Default, false) }

// Shard has the optimizer follow a stage from now on. Dense parameters are placed on its mesh.
func (o *Optimizer) Shard(stage ShardingStage) { o.inner().Shard(autograd.Default, stage) }

// NoSync runs fn, in which backward only accumulates. The next backward, clip or step reduces the sum.
func (o *Optimizer) NoSync(fn func()) {
	o.inner().PauseSync(autograd.Default, true)
	defer o.inner().PauseSync(autograd.Default, false)
	fn()
}

// StateDict returns the live state, under names such as "state.0.exp_avg" that count the
// parameters through all the groups. Step counts and still unused moments are included.
func (o *Optimizer) StateDict() map[string]*Tensor {
	state := map[string]*Tensor{}
	for _, e := range o.inner().State(autograd.Default) {
		state[e.Name()] = (*Tensor)(e.Tensor)
	}
	return state
}

// LoadStateDict takes each group's options, and state of any layout. A failed load changes nothing.
func (o *Optimizer) LoadStateDict(groups []OptimizerOptions, state map[string]*Tensor) error {
	return Try(func() { o.inner().Load(autograd.Default, groups, toNamed(state)) })
}

// ClipGradNorm scales the parameters' gradients so that the 2-norm of them all is at most
// maxNorm, and returns the norm that they had. They may have any layouts, on any meshes.
func ClipGradNorm(parameters []*Tensor, maxNorm float64, options ...ScopeOption) float64 {
	return ClipGradNormOfOrder(parameters, maxNorm, 2, options...)
}

// ClipGrads is ClipGradNorm that returns the norm as a 0-d tensor. It reads no value, so it
// waits for no device, and [CompileStep] can capture it.
func ClipGrads(parameters []*Tensor, maxNorm float64, options ...ScopeOption) *Tensor {
	s := NewScope(options...).inner()
	s.Owning = false
	return (*Tensor)(nn.ClipGrads(s, toInner(parameters), maxNorm, 2, false))
}

// ClipGradNormOfOrder is ClipGradNorm for a norm of any order above 0, infinity included.
func ClipGradNormOfOrder(parameters []*Tensor, maxNorm, order float64, options ...ScopeOption) float64 {
	return nn.ClipGradNorm(NewScope(options...).inner(), toInner(parameters), maxNorm, order, false)
}
