package meshcast

import (
	"reflect"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/gomodel"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/nn"
	"github.com/meshcast/meshcast/optim"
)

// Module is a pointer to a struct of yours, or to a layer. Its exported *Tensor fields are
// its parameters, and it has children wherever exported fields lead to other structs,
// through pointers, interfaces, slices and maps with string keys.
//
// A field's name in a state dict is its name in snake case, unless a tag such as
// `mc:"c_fc"` gives another. `mc:",buffer"` marks a tensor that is not trained, and `mc:"-"` a field to skip.
// An unexported field is always skipped, with a warning if it has a layer or a parameter and lacks that tag.
// So is a map whose keys are not strings, with a warning if the type of its values holds a built-in layer.
type Module = any

var walker = gomodel.Walker{
	Tensor: reflect.TypeFor[*Tensor](),
	Layers: []reflect.Type{
		reflect.TypeFor[Linear](), reflect.TypeFor[Embedding](), reflect.TypeFor[PaddedEmbedding](),
		reflect.TypeFor[LayerNorm](), reflect.TypeFor[RMSNorm](),
		reflect.TypeFor[BatchNorm](), reflect.TypeFor[GroupNorm](),
		reflect.TypeFor[Conv](), reflect.TypeFor[ConvTranspose](),
		reflect.TypeFor[Dropout](), reflect.TypeFor[MoE](), reflect.TypeFor[Experts](),
	},
}

// NamedTensor is a tensor with its dotted name.
type NamedTensor struct {
	Name   string
	Tensor *Tensor
}

// NamedParameters returns the model's parameters in field order, and a tied one under its first name.
// The parameters remember these names, by which stage 3 of an optimizer finds the model's blocks.
func NamedParameters(model Module) (parameters []NamedTensor) {
	var all []nn.Named
	seen := map[*autograd.Tensor]bool{}
	for _, m := range walker.Members(model) {
		if !m.IsParameter() {
			continue
		}
		all = append(all, nn.Named{Name: m.Name, Tensor: m.Tensor})
		if !seen[m.Tensor] {
			seen[m.Tensor] = true
			parameters = append(parameters, NamedTensor{m.Name, (*Tensor)(m.Tensor)})
		}
	}
	optim.Internal(friend.Key{}).NoteModel(all)
	return parameters
}

// Parameters returns each of the model's parameters once.
func Parameters(model Module) (parameters []*Tensor) {
	for _, p := range NamedParameters(model) {
		parameters = append(parameters, p.Tensor)
	}
	return parameters
}

// StateDict returns the model's live parameters and buffers, a tied one under each name.
// Two different tensors with one name are an error.
func StateDict(model Module) map[string]*Tensor {
	state := map[string]*Tensor{}
	for _, entry := range walker.State(model) {
		state[entry.Name] = (*Tensor)(entry.Tensor)
	}
	return state
}

func toNamed(state map[string]*Tensor) (named []nn.Named) {
	for name, t := range state {
		named = append(named, nn.Named{Name: name, Tensor: t.inner()})
	}
	slices.SortFunc(named, func(a, b nn.Named) int { return strings.Compare(a.Name, b.Name) })
	return named
}

// LoadStateDict gives the model values of any layout, and keeps its own layouts, dtypes
// and ties. The names and shapes must match. A failed load changes nothing.
// Other goroutines may be calling the model: they see each tensor whole, but perhaps some old and some new.
func LoadStateDict(model Module, state map[string]*Tensor) error {
	return Try(func() { nn.Load(autograd.Default, walker.State(model), toNamed(state), true) })
}

// CastModule gives the model's floating-point parameters and buffers another dtype, in place.
func CastModule(model Module, dtype DType) { nn.Cast(autograd.Default, walker.Tensors(model), dtype) }

// SetTraining calls SetTraining on each struct in the model that has that method, as Dropout does.
func SetTraining(model Module, on bool) {
	defer modeChanges.Add(1)
	tap.Refuse("the call sets a training mode")
	for _, m := range walker.Members(model) {
		if layer, ok := m.Pointer().(interface{ SetTraining(bool) }); ok {
			layer.SetTraining(on)
		}
	}
}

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

// MoveModule takes the model's parameters, their gradients and its buffers to a device, in place.
func MoveModule(model Module, device Device) {
	nn.Move(autograd.Default, walker.Tensors(model), device)
}

// Materialize builds the parameters and buffers of a model that was made on Meta, each in its present layout, with
// the values that they would have had on the CPU. A process makes only its own shards.
func Materialize(model Module, device Device) {
	nn.Materialize(autograd.Default, walker.Named(model), device)
}
