package meshcast

import (
	"cmp"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/nn"
)

// NewParameter returns a leaf with the value and layout of data, which requires a gradient and is in no scope.
// Where an op could move either a parameter or another operand, it moves the other.
func NewParameter(data *Tensor) *Tensor {
	return (*Tensor)(data.inner().Scope().NewParameter(data.inner(), true))
}

// FillNormal gives t values from a normal distribution, in place and without gradients, and returns t.
func (t *Tensor) FillNormal(mean, std float64) *Tensor {
	nn.FillNormal(t.inner().Scope(), t.inner(), mean, std)
	return t
}

// FillUniform is FillNormal for values between a and b.
func (t *Tensor) FillUniform(a, b float64) *Tensor {
	nn.FillUniform(t.inner().Scope(), t.inner(), a, b)
	return t
}

// planned is what a sequence-parallel plan has asked of a layer.
type planned struct {
	duty    nn.Duty
	mesh    *Mesh
	meshDim string
}

func (p *planned) follow(plan planned) { *p = plan }

// perform moves x if the layer has that duty.
func (p *planned) perform(x *Tensor, duty nn.Duty) *Tensor {
	if p.duty != duty {
		return x
	}
	move := nn.CutSequence
	if duty == nn.GatherInput {
		move = nn.GatherSequence
	}
	return (*Tensor)(move(x.inner().Scope(), x.inner(), p.mesh, p.meshDim))
}

// Linear computes x @ Weight.T + Bias. Bias may be nil.
type Linear struct {
	Weight, Bias *Tensor
	planned
}

// NewLinear returns a float32 layer whose weight, of shape (out, in), and bias start uniform within 1/sqrt(in).
func NewLinear(in, out int, withBias bool) *Linear {
	weight, bias := nn.LinearWeights(autograd.Default, in, out, withBias, Float32)
	return &Linear{Weight: (*Tensor)(weight), Bias: (*Tensor)(bias)}
}

// Forward maps the last axis of x.
func (l *Linear) Forward(x *Tensor) *Tensor {
	x = l.perform(l.perform(x, nn.CutInput), nn.GatherInput)
	if l.duty != nn.CutProduct {
		return x.Linear(l.Weight, WithBias(l.Bias))
	}
	product := l.perform(x.Linear(l.Weight), nn.CutProduct)
	if l.Bias == nil {
		return product
	}
	return product.Add(l.Bias)
}

// Embedding looks up rows of a table.
type Embedding struct{ Weight *Tensor }

// NewEmbedding returns a float32 table from the standard normal distribution.
func NewEmbedding(rows, width int) *Embedding {
	return &Embedding{(*Tensor)(nn.EmbeddingWeight(autograd.Default, rows, width, Float32))}
}

// Forward returns a row for each id.
func (e *Embedding) Forward(ids *Tensor) *Tensor { return ids.Embedding(e.Weight) }

// With an Eps of 0, a row of zeros would give NaN.
const layerNormEps, rmsNormEps = 1e-5, 0x1p-23

func normWeight(layer string, shape []int, value float64) *Tensor {
	return (*Tensor)(nn.NormWeight(autograd.Default, layer, shape, value, Float32))
}

// LayerNorm gives the last axes mean 0 and variance 1, and then a gain and a bias. Bias may be nil.
// An Eps that is left out is that of NewLayerNorm.
type LayerNorm struct {
	Weight, Bias *Tensor
	Eps          float64
	planned
}

// NewLayerNorm returns a float32 norm over last axes of the given shape, with an Eps of 1e-5.
func NewLayerNorm(shape ...int) *LayerNorm {
	return &LayerNorm{Weight: normWeight("LayerNorm", shape, 1), Bias: normWeight("LayerNorm", shape, 0), Eps: layerNormEps}
}

// Forward normalises x.
func (n *LayerNorm) Forward(x *Tensor) *Tensor {
	eps := WithEps(cmp.Or(n.Eps, layerNormEps))
	return n.perform(x, nn.CutInput).LayerNorm(n.Weight.Shape(), WithWeight(n.Weight), WithBias(n.Bias), eps)
}

// RMSNorm divides the last axes by their root mean square, and then gives them a gain.
// An Eps that is left out is that of NewRMSNorm.
type RMSNorm struct {
	Weight *Tensor
	Eps    float64
	planned
}

// NewRMSNorm returns a float32 norm over last axes of the given shape, whose Eps is float32's epsilon.
func NewRMSNorm(shape ...int) *RMSNorm {
	return &RMSNorm{Weight: normWeight("RMSNorm", shape, 1), Eps: rmsNormEps}
}

// Forward normalises x.
func (n *RMSNorm) Forward(x *Tensor) *Tensor {
	return n.perform(x, nn.CutInput).RMSNorm(n.Weight.Shape(), WithWeight(n.Weight), WithEps(cmp.Or(n.Eps, rmsNormEps)))
}

// Dropout, in training, zeroes each element with probability P and scales up the rest. It starts in training.
type Dropout struct {
	P   float64
	off bool
	planned
}

// SetTraining turns the layer on or off.
func (d *Dropout) SetTraining(on bool) {
	if d.off == on {
		d.off = !on
		modeChanges.Add(1)
	}
}

// Forward draws a mask, which is the same on every layout.
func (d *Dropout) Forward(x *Tensor) *Tensor {
	return d.perform(x, nn.CutInput).Dropout(WithP(d.P), WithTraining(!d.off))
}
