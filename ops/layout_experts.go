package ops

import (
	"slices"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// On each mesh dim, a layer of experts cuts the tokens, the experts, both or neither. Where it cuts both, rows travel.
// Where it cuts only the experts, each rank takes the rows that are for its own, and the result is a pending sum.

var values = dist.Internal(friend.Key{})

// The cuts of counts and of ragged rows.
var byExpert, byTeam, bySender = dist.Shard(0), dist.Shard(1), dist.Shard(2)

// tokenCuts returns the placements of x that cut its tokens.
func tokenCuts(x *dist.Spec) dist.Placements {
	return mapShards(x.Placements.Reduced(), func(axis int) dist.Placement {
		if axis == x.NDim()-1 {
			return dist.Replicate()
		}
		return dist.Shard(axis)
	})
}

// placedAs leaves a parameter that is stored in parts as it is, if ops see it with the placements.
func placedAs(c *call, t *handle, placements dist.Placements) *handle {
	if seen := t.SeenSpec(); !slices.Equal(seen.Placements, placements) {
		return op.Reshard(c, t, seen.Mesh, placements)
	}
	return t
}

// arrangedExperts moves a layer's operands to such a layout. If rows travel on one dim of experts, they do on all.
func arrangedExperts(c *call, in []*handle) []*handle {
	x := in[expertsInput].SeenSpec()
	if !x.IsDist() {
		return in
	}
	tokens, stacks, travels := tokenCuts(x), make(dist.Placements, x.Mesh.NDim()), false
	for dim := range stacks {
		if in[expertsGateUp].SeenSpec().Placements[dim] == byExpert ||
			in[expertsDown].SeenSpec().Placements[dim] == byExpert {
			stacks[dim], travels = byExpert, travels || tokens[dim].IsShard()
		}
	}
	for dim, p := range stacks {
		if travels && p.IsShard() && !tokens[dim].IsShard() {
			tokens[dim] = dist.Shard(x.NDim() - 2)
		}
	}
	arranged := make([]*handle, expertsOperands)
	for i, placements := range []dist.Placements{tokens, tokens, tokens, expertsGateUp: stacks, expertsDown: stacks} {
		arranged[i] = placedAs(c, in[i], placements)
	}
	return arranged
}

// cutLikeTokens cuts a result wherever the tokens of x are cut, and nowhere else. A pending sum stays so.
func cutLikeTokens(c *call, result, x *handle) *handle {
	spec := result.Spec()
	if !spec.IsDist() {
		return result
	}
	placements := tokenCuts(x.SeenSpec())
	for dim, p := range spec.Placements {
		if p.IsPartial() {
			placements[dim] = p
		}
	}
	return placedAs(c, result, placements)
}

// blankCounts returns zeros of shape (experts, teams, senders), in the layout in which ranks count their rows.
func blankCounts(c *call, ids, stack *handle) *handle {
	tokens, stacks := ids.SeenSpec(), stack.SeenSpec()
	shape, placements := tensor.Shape{stacks.Shape[0], 1, 1}, slices.Clone(stacks.Placements)
	for dim, p := range tokens.Placements {
		if p.IsShard() {
			placements[dim] = byTeam
			if stacks.Placements[dim].IsShard() {
				placements[dim] = bySender
			}
			shape[placements[dim].Axis()] *= tokens.Mesh.Shape()[dim]
		}
	}
	return c.Uniform(dist.DenseSpec(tensor.Int64, shape).On(tokens.Mesh, placements), 0)
}

// tokensTravel reports whether a mesh dim cuts both some tokens and a stack of experts.
func tokensTravel(tokens, stack *handle) bool {
	return !slices.Equal(wholeForExperts(tokens, stack), tokens.SeenSpec().Placements)
}

// wholeForExperts returns the placements of some tokens, less their cuts on the dims that cut a stack.
func wholeForExperts(tokens, stack *handle) dist.Placements {
	placements := slices.Clone(tokens.SeenSpec().Placements)
	for dim, p := range stack.SeenSpec().Placements {
		if p.IsShard() {
			placements[dim] = dist.Replicate()
		}
	}
	return placements
}

func gatheredForExperts(c *call, tokens, stack *handle) *handle {
	return placedAs(c, tokens, wholeForExperts(tokens, stack))
}

// replacing returns placements with one in the place of another.
func replacing(placements dist.Placements, old, with dist.Placement) dist.Placements {
	return mapShards(placements, func(axis int) dist.Placement {
		if axis == old.Axis() {
			return with
		}
		return dist.Shard(axis)
	})
}

// cutByExpert gives each rank those of the shared counts that are for its experts. It moves nothing.
func cutByExpert(c *call, shared, counts *handle) *handle {
	return placedAs(c, shared, replacing(counts.Spec().Placements, bySender, byExpert))
}

// exchangesTo is for a step that is nothing but an exchange, and runs only on a mesh.
func exchangesTo(
	d *def, placements func(from dist.Placements) dist.Placements,
	exchange func(r *dist.Runner, to *dist.Spec) *dist.Value,
) {
	onlyCopies(d)
	onMesh(d, func(d *def) {
		to := d.In(0).On(d.Mesh, placements(d.In(0).Placements))
		d.Exchange(func(r *dist.Runner) { r.Out = append(r.Out, exchange(r, to)) })
	})
}

func defineShareCounts(d *def) {
	whole := func(from dist.Placements) dist.Placements { return make(dist.Placements, len(from)) }
	exchangesTo(d, whole, func(r *dist.Runner, _ *dist.Spec) *dist.Value {
		return values.ShareCounts(&r.Context, r.In[0])
	})
}

func defineRegroupRows(d *def) {
	old, with := byExpert, bySender
	if d.Bool("to_experts") {
		old, with = with, old
	}
	swapped := func(from dist.Placements) dist.Placements { return replacing(from, old, with) }
	exchangesTo(d, swapped, func(r *dist.Runner, to *dist.Spec) *dist.Value {
		return values.Regroup(&r.Context, r.In[0], to, r.In[1])
	})
}

// passFirstOn makes the first operand the result.
// Unlike handOver, it does not gather a parameter that is stored in parts.
func passFirstOn(d *def) {
	d.Work(0)
	d.Exchange(func(r *dist.Runner) { r.Out = append(r.Out, r.In[0].Retain()) })
}

// raggedLike states ragged results that are placed as an operand is.
func raggedLike(d *def, operand int, dtype tensor.DType, shapes ...tensor.Shape) {
	raggedAndStacks(d, operand, dtype, shapes, nil)
}

// raggedAndStacks is raggedLike with more results, which have a matrix for each expert and add up over the teams.
func raggedAndStacks(d *def, operand int, dtype tensor.DType, ragged, stacks []tensor.Shape) {
	tape.AllowRagged(d)
	if !tape.IsOnMesh(d) {
		for _, shape := range slices.Concat(ragged, stacks) {
			d.Out(dtype, shape)
		}
	}
	onMesh(d, func(d *def) {
		var results []*dist.Spec
		for i, shape := range slices.Concat(ragged, stacks) {
			placements := d.In(operand).Placements
			if i >= len(ragged) {
				placements = replacing(placements, byTeam, dist.Partial())
			}
			results = append(results, dist.DenseSpec(dtype, shape).On(d.Mesh, placements))
		}
		tape.FixLayouts(d, results...)
	})
}

// sumOverExperts places a result as the indices are, and pending wherever another operand is cut by expert.
func sumOverExperts(d *def, dtype tensor.DType, shape tensor.Shape, indices int, other *dist.Spec) {
	placements := slices.Clone(d.In(indices).Placements)
	for dim, p := range other.Placements {
		if p == byExpert {
			placements[dim] = dist.Partial()
		}
	}
	tape.FixLayouts(d, dist.DenseSpec(dtype, shape).On(d.Mesh, placements))
}

// sumOverTokens places the result of slabContract as the weight is, and pending wherever the indices are cut.
func sumOverTokens(dtype tensor.DType, shape tensor.Shape) adaptation {
	return func(d *def) {
		placements := slices.Clone(d.In(1).Placements)
		for dim, p := range d.In(2).Placements {
			if p.IsShard() {
				placements[dim] = dist.Partial()
			}
		}
		tape.FixLayouts(d, dist.DenseSpec(dtype, shape).On(d.Mesh, placements))
	}
}

func afterAnAxis(placements dist.Placements) dist.Placements {
	return mapShards(placements, func(axis int) dist.Placement { return dist.Shard(axis + 1) })
}

// slabsBeside takes all the slabs of each token to the rank that has it.
func slabsBeside(c *call, slabs, tokens *handle) *handle {
	return placedAs(c, slabs, afterAnAxis(tokens.SeenSpec().Placements))
}

// sentInSlabs is the reverse, with x in every slab.
func sentInSlabs(c *call, x, stack, ids *handle) *handle {
	placements, count := slabCuts(stack.SeenSpec(), ids.SeenSpec())
	return placedAs(c, op.BroadcastTo(c, x, slices.Concat(tensor.Shape{count}, x.Spec().Shape)), placements)
}

// slabCuts returns the placements of slabs, and how many there are.
func slabCuts(weight, ids *dist.Spec) (placements dist.Placements, count int) {
	placements, count = afterAnAxis(ids.Placements), 1
	for dim, p := range weight.Placements {
		if p.IsShard() {
			placements[dim], count = dist.Shard(0), count*weight.Mesh.Shape()[dim]
		}
	}
	return placements, count
}

// cutIntoSlabs places the result of slabProduct, which has slabs of a shape.
func cutIntoSlabs(d *def, dtype tensor.DType, shape tensor.Shape) {
	placements, count := slabCuts(d.In(1), d.In(2))
	tape.FixLayouts(d, dist.DenseSpec(dtype, slices.Concat(tensor.Shape{count}, shape)).On(d.Mesh, placements))
}

// besideIndices moves rows, which may be in slabs, to where arranged operands have their indices and experts.
func besideIndices(c *call, rows, weight, ids *handle, areSlabs bool) *handle {
	placements := ids.SeenSpec().Placements
	if areSlabs {
		placements, _ = slabCuts(weight.SeenSpec(), ids.SeenSpec())
	}
	return placedAs(c, rows, placements)
}
