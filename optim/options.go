package optim

import (
	"cmp"
	"math"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
)

// Algorithm is an optimizer's update rule.
type Algorithm string

// The algorithms, which follow PyTorch's.
const (
	SGD   Algorithm = "SGD"
	Adam  Algorithm = "Adam"
	AdamW Algorithm = "AdamW"
)

// Options are the settings of one group of parameters. Start from Defaults: a field that is left out is 0,
// except that Eps then takes its default.
type Options struct {
	LR          float64 `json:"lr"`
	WeightDecay float64 `json:"weight_decay"`
	Maximize    bool    `json:"maximize"`

	// These serve SGD.
	Momentum  float64 `json:"momentum"`
	Dampening float64 `json:"dampening"`
	Nesterov  bool    `json:"nesterov"`

	// These serve Adam and AdamW.
	Betas   [2]float64 `json:"betas"`
	Eps     float64    `json:"eps"`
	AMSGrad bool       `json:"amsgrad"`
	// DecayAs, if it is set, has the weights decay as in Adam or as in AdamW, whichever the optimizer is.
	DecayAs Algorithm `json:"decay_as"`
}

// Defaults returns PyTorch's settings for the algorithm.
func (a Algorithm) Defaults() Options {
	o := Options{LR: 1e-3}
	if a != SGD {
		o.Betas, o.Eps = [2]float64{0.9, 0.999}, 1e-8
	}
	if a == AdamW {
		o.WeightDecay = 0.01
	}
	return o
}

func checkRange(name string, value, below float64) {
	switch {
	case value >= 0 && value < below:
	case math.IsInf(below, 1):
		fault.Raise(fault.Value, "%s must be finite and at least 0, got %v", name, value)
	default:
		fault.Raise(fault.Value, "%s must be in [0, %v), got %v", name, below, value)
	}
}

func (o *Options) check() {
	unbounded := math.Inf(1)
	checkRange("lr", o.LR, unbounded)
	checkRange("weight_decay", o.WeightDecay, unbounded)
	checkRange("momentum", o.Momentum, unbounded)
	checkRange("dampening", o.Dampening, unbounded)
	checkRange("eps", o.Eps, unbounded)
	checkRange("betas[0]", o.Betas[0], 1)
	checkRange("betas[1]", o.Betas[1], 1)
	if o.Nesterov && (o.Momentum == 0 || o.Dampening != 0) {
		fault.Raise(fault.Value, "nesterov needs a momentum above 0 and no dampening, got %v and %v",
			o.Momentum, o.Dampening)
	}
	if o.DecayAs != "" && o.DecayAs != Adam && o.DecayAs != AdamW {
		fault.Raise(fault.Value, "DecayAs must be empty, %s or %s, got %q", Adam, AdamW, o.DecayAs)
	}
}

// ruleFor returns the algorithm that updates a group.
func (a Algorithm) ruleFor(o *Options) Algorithm {
	if a == SGD {
		return a
	}
	return cmp.Or(o.DecayAs, a)
}

// likelyMistake describes options that are legal but hardly meant, or else is empty.
func (a Algorithm) likelyMistake(o *Options) string {
	hasBetas := o.Betas != [2]float64{}
	switch {
	case a == own:
	case a == SGD && (hasBetas || o.Eps != 0 || o.AMSGrad || o.DecayAs != ""):
		return "betas, eps, amsgrad and the kind of decay serve only Adam and AdamW, and are ignored"
	case a != SGD && (o.Momentum != 0 || o.Dampening != 0 || o.Nesterov):
		return "momentum, dampening and nesterov serve only SGD, and are ignored"
	case a != SGD && !hasBetas && o.Eps == 0:
		return "the betas and eps are 0, as if they were left out; start from the algorithm's defaults"
	}
	return ""
}

// accepted returns the options that a group is to have, and warns of a mistake that those before did not have.
func (a Algorithm) accepted(s *autograd.Scope, given, before Options) Options {
	if mistake := a.likelyMistake(&given); mistake != "" && mistake != a.likelyMistake(&before) {
		s.Warn(string(a) + ": " + mistake)
	}
	// In Go this 0 is a field that was left out, and would make NaN of a weight whose gradient is 0.
	if s.Host == nil && given.Eps == 0 {
		given.Eps = a.Defaults().Eps
	}
	return given
}

// moments names the state that the update reads and writes beside the weights, in the order of its loop.
func (a Algorithm) moments(o *Options) []string {
	switch {
	case a != SGD && o.AMSGrad:
		return []string{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}
	case a != SGD:
		return []string{"exp_avg", "exp_avg_sq"}
	case o.Momentum != 0:
		return []string{velocityKey}
	default:
		return nil
	}
}
