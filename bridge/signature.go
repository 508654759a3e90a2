package bridge

import (
	"slices"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/tensor"
)

// Kind is the type of a parameter.
type Kind uint8

// The kinds of parameter. The first three are operands, which take part in
// conversion; the rest are attributes.
const (
	KindTensor Kind = iota
	// KindOperand is a tensor, a bool or a number.
	KindOperand
	KindTensorList
	KindBool
	KindInt
	// KindInts is an integer or a list of them.
	KindInts
	KindFloat
	// KindScalar is a bool or a number.
	KindScalar
	KindString
	KindDType
	KindMesh
	// KindPlacements is a list of placements, or a dict of them by mesh dim name.
	KindPlacements
	KindGenerator
	KindPayload
	// KindIndex is a NumPy index: one entry or a list of them. Its tensors and integers are operands.
	KindIndex
	// KindIntPairs is an integer, a list of them, or a list of such lists.
	KindIntPairs
	// KindFloats is a number or a list of them.
	KindFloats
	// KindPadding is as KindInts, or a string.
	KindPadding
)

var kinds = [...]struct {
	expected string
	accepts  func(Arg) bool
}{
	KindTensor:     {"a tensor", is[Tensor]},
	KindOperand:    {"a tensor or a number", func(a Arg) bool { return a.IsScalar() || is[Tensor](a) }},
	KindTensorList: {"a list of tensors", is[List]},
	KindBool:       {"a bool", func(a Arg) bool { return a.Scalar.DType() == tensor.Bool }},
	KindInt:        {"an integer", Arg.IsInt},
	KindInts:       {"an integer or a tuple of integers", isInts},
	KindFloat:      {"a number", isNumber},
	KindScalar:     {"a bool or a number", Arg.IsScalar},
	KindString:     {"a string", is[string]},
	KindDType:      {"a dtype", func(a Arg) bool { dtype, _ := a.Object.(tensor.DType); return dtype.Valid() }},
	KindMesh:       {"a mesh", is[*dist.Mesh]},
	KindPlacements: {"a list of placements, or a dict of them by mesh dim name", isPlacements},
	KindGenerator:  {"a Generator", is[*random.Generator]},
	KindPayload:    {"a callback", is[Payload]},
	KindIndex:      {"an index", checkIndex},
	KindIntPairs:   {"an integer, a pair of integers, or a pair for each axis", isIntPairs},
	KindFloats:     {"a number or a tuple of numbers", func(a Arg) bool { return isNumber(a) || listOf(a, isNumber) }},
	KindPadding: {
		"an integer, a tuple of integers or a string", func(a Arg) bool { return isInts(a) || is[string](a) },
	},
}

func isNumber(a Arg) bool { return a.IsScalar() && a.Scalar.DType() != tensor.Bool }

func isInts(a Arg) bool { return a.IsInt() || listOf(a, Arg.IsInt) }

func is[T any](a Arg) bool {
	_, ok := a.Object.(T)
	return ok
}

func listOf(a Arg, accepts func(Arg) bool) bool {
	items, ok := a.Object.(List)
	return ok && !slices.ContainsFunc(items, func(item Arg) bool { return !accepts(item) })
}

func isPlacements(a Arg) bool {
	entries, isDict := a.Object.(Dict)
	for entry := range slices.Chunk(entries, 2) {
		if len(entry) < 2 || !is[string](entry[0]) || !is[dist.Placement](entry[1]) {
			return false
		}
	}
	return isDict || listOf(a, is[dist.Placement])
}

// Placements returns an argument of KindPlacements, checked against a mesh and a shape.
func (a Arg) Placements(mesh *dist.Mesh, shape tensor.Shape) dist.Placements {
	var placements dist.Placements
	if entries, ok := a.Object.(Dict); ok {
		placements = make(dist.Placements, mesh.NDim())
		for entry := range slices.Chunk(entries, 2) {
			dim := slices.Index(mesh.DimNames(), entry[0].Object.(string))
			if dim < 0 {
				fault.Raise(fault.Value, "placements names mesh dim %v, but the mesh has %q", entry[0], mesh.DimNames())
			}
			placements[dim] = entry[1].Object.(dist.Placement)
		}
	} else {
		for _, item := range a.Object.(List) {
			placements = append(placements, item.Object.(dist.Placement))
		}
	}
	return placements.Resolve(mesh, shape)
}

// Param is one parameter of an op.
type Param struct {
	Name string
	Kind Kind
	// Optional parameters may be left out, and then take Default.
	Optional bool
	Default  Arg
	// Nullable parameters accept None.
	Nullable bool
	// KeywordOnly applies to the generated Python function.
	KeywordOnly bool
}

// Or returns p with a default. A nil default also makes it accept None.
func (p Param) Or(value any) Param {
	p.Optional, p.Default, p.Nullable = true, Pack(value), p.Nullable || value == nil
	return p
}

// Keyword returns p as a keyword-only parameter.
func (p Param) Keyword() Param {
	p.KeywordOnly = true
	return p
}

// Check raises an error unless a has the parameter's type.
func (p *Param) Check(a Arg) {
	if !kinds[p.Kind].accepts(a) && (!p.Nullable || !a.IsNone()) {
		refuse(p.Name, p.Kind, a)
	}
}

func refuse(name string, kind Kind, a Arg) {
	remedy := ""
	if kind <= KindOperand && (a.IsScalar() || is[List](a)) {
		remedy = "; make one with asarray"
	}
	fault.Raise(fault.Type, "%s must be %s, got %v%s", name, kinds[kind].expected, a, remedy)
}

// Signature is an op's name and parameters.
type Signature struct {
	Name   string
	Params []Param
}

// Find returns the position of the named parameter, or -1.
func (s *Signature) Find(name string) int {
	return slices.IndexFunc(s.Params, func(p Param) bool { return p.Name == name })
}
