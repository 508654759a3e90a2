package autograd

import (
	"slices"

	"github.com/meshcast/meshcast/dist"
)

// Planned has revise called once the planner has chosen layouts on a mesh. It may set another kernel, or an exchange.
func (d *Def) Planned(revise func(p *dist.Plan)) { d.revise = revise }

// Exchange sets a step that moves elements between ranks, in place of putting the
// operands where the plan wants them. If it adds the result, no kernel runs.
func (d *Def) Exchange(step func(r *dist.Runner)) { d.work.Exchange = step }

// Price states the bytes of the op's exchange for each choice of layouts, and 0 where it makes none.
// With direct set, the exchange takes the operands as they are Arriving, and they are not moved first.
func (machinery) Price(d *Def, of func(in, out []*dist.Spec) (bytes int, direct bool)) { d.price = of }

// AllowRagged lets the op's kernel make results whose number of rows depends on the data. See dist/ragged.go.
func (machinery) AllowRagged(d *Def) { d.ragged = true }

// Arriving returns the layout in which an exchange finds an operand.
func (machinery) Arriving(d *Def, operand int) *dist.Spec { return d.arriving[operand] }

func (d *Def) fixLayouts(results []*dist.Spec) {
	for _, spec := range results {
		d.Out(spec.DType, spec.Shape)
	}
	if d.Mesh == nil {
		return
	}
	operands := make([]*dist.Spec, d.Operands())
	for i := range operands {
		if !d.IsScalar(i) {
			operands[i] = d.In(i)
		}
	}
	along := func(specs []*dist.Spec, dim int) dist.Placements {
		placements := make(dist.Placements, len(specs))
		for i, spec := range specs {
			if spec != nil {
				placements[i] = spec.Placements[dim]
			}
		}
		return placements
	}
	for dim := range d.Mesh.NDim() {
		d.Rule.Signatures = append(d.Rule.Signatures, dist.Signature{
			In: along(operands, dim), Out: along(results, dim),
		})
	}
	d.Rule.Legal = func(in, out []*dist.Spec) bool {
		return slices.EqualFunc(slices.Concat(in, out), slices.Concat(operands, results), func(a, b *dist.Spec) bool {
			return a == nil || b == nil || a.SameLayout(b)
		})
	}
}
