package autograd

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// recordStep returns tensors for new values, whose holds it takes over,
// with one formula for the gradients of all the inputs.
func (s *Scope) recordStep(inputs []*Tensor, made []*dist.Value, formula func(c *Call) []*Tensor) []*Tensor {
	var n *node
	if !s.NoGrad && slices.ContainsFunc(inputs, (*Tensor).RequiresGrad) {
		n = newNode(s.within, &gradient{joint: formula})
		defer n.release()
		for _, t := range inputs {
			st := t.acquire()
			n.inputs = append(n.inputs, input{edge: st.edge, spec: st.value.Spec, pinned: st.pinned})
			st.value.Release()
		}
	}
	results := make([]*Tensor, len(made))
	for slot, v := range made {
		result := state{value: v}
		if n != nil {
			n.outputs, n.device = append(n.outputs, v.Spec), v.Device()
			if v.Spec.DType.IsFloat() {
				result.edge = edge{n.retain(), slot}
			}
		}
		results[slot] = s.handle(result)
	}
	return results
}

// takeApart returns the dense piece of t, which is no pending sum, at each local position. The anchor is an
// empty tensor for putTogether: it leads every process's backward here, whatever that process did with its pieces.
func (s *Scope) takeApart(t *Tensor) (pieces []*Tensor, anchor *Tensor) {
	v := t.Value()
	defer v.Release()
	spec := v.Spec
	tap.Refuse("local_map runs on each rank's piece")
	var made []*dist.Value
	for _, position := range spec.Mesh.LocalPositions() {
		made = append(made, values.Piece(v, position))
	}
	count := len(made)
	made = append(made, values.Uniform(dist.DenseSpec(spec.DType, tensor.Shape{0}), tensor.IntScalar(0), v.Device()))
	results := s.recordStep([]*Tensor{t}, made, func(c *Call) []*Tensor {
		// Each replica has given its own part of the gradient.
		placements := slices.Clone(spec.Placements)
		for dim, p := range placements {
			if p.IsReplicate() {
				placements[dim] = dist.Partial()
			}
		}
		return []*Tensor{c.putTogether(spec.On(spec.Mesh, placements), c.Grads[:count], c.Grads[count:])}
	})
	return results[:count], results[count]
}

// putTogether returns the tensor that has a dense piece at each local position.
func (s *Scope) putTogether(spec *dist.Spec, pieces, anchors []*Tensor) *Tensor {
	context := s.Context("")
	defer context.Stream.Close()
	context.Stream.Device = deviceOfPieces(slices.Concat(pieces, anchors))
	v := context.FromPieces(spec, holdPieces(context, pieces))
	return s.recordStep(slices.Concat(pieces, anchors), []*dist.Value{v}, func(c *Call) []*Tensor {
		grads, anchor := c.takeApart(c.MoveLike(c.Grad, reduced(spec)))
		for i, position := range spec.Mesh.LocalPositions() {
			// The replicas are one value, which must get its gradient once.
			if !spec.IsOriginal(position) {
				grads[i] = nil
			}
		}
		for i := len(grads); i < len(c.specs); i++ {
			if c.specs[i].Equal(anchor.Spec()) {
				grads = append(grads, anchor)
			} else {
				grads = append(grads, c.Like(i))
			}
		}
		return grads
	})[0]
}

// deviceOfPieces returns the device of those that are not on the CPU.
func deviceOfPieces(pieces []*Tensor) (device tensor.Device) {
	for _, t := range pieces {
		if t != nil && t.Device() != tensor.CPU {
			if device != tensor.CPU && device != t.Device() {
				fault.Raise(fault.Device, "the pieces are on both %v and %v", device, t.Device())
			}
			device = t.Device()
		}
	}
	return device
}

// holdPieces returns the data of dense tensors, or of none for nil, until the context's stream closes.
func holdPieces(c *dist.Context, pieces []*Tensor) []tensor.Dense {
	data := make([]tensor.Dense, len(pieces))
	for i, t := range pieces {
		if t != nil {
			v := t.Value()
			data[i] = c.Stream.Hold(v.Shard(0))
			v.Release()
		}
	}
	return data
}

// fromUsersPieces is putTogether for pieces that have yet to be checked.
func (s *Scope) fromUsersPieces(
	name string, mesh *dist.Mesh, placements bridge.Arg, shape tensor.Shape, pieces, anchors []*Tensor,
) *Tensor {
	for _, t := range pieces {
		if t != nil && t.Spec().IsDist() {
			fault.Raise(fault.Type, "%s must be dense on each rank, got a tensor on mesh %v", name, t.Spec().Mesh)
		}
	}
	context := s.Context("")
	defer context.Stream.Close()
	resolve := func(shape tensor.Shape) dist.Placements { return placements.Placements(mesh, shape) }
	spec := context.Agree(dist.Pieces{
		Name: name, Mesh: mesh, Local: holdPieces(context, pieces), Placements: resolve, Shape: shape,
	})
	return s.putTogether(spec, pieces, anchors)
}

// FromLocal returns the tensor whose pieces are the given ones, by rank; this process uses those of its own
// ranks. A nil shape is worked out from the pieces. Of replicas, the one at coordinate 0 gets the gradient.
func (s *Scope) FromLocal(shards map[int]*Tensor, meshArg, placements bridge.Arg, shape tensor.Shape) *Tensor {
	defer fault.Name("dtensor_from_local")
	meshParam.Check(meshArg)
	placementsParam.Check(placements)
	mesh := meshArg.Object.(*dist.Mesh)
	ranks := mesh.Ranks()
	inner := s.Inner("dtensor_from_local")
	defer inner.Close()
	var pieces, anchors []*Tensor
	for _, position := range mesh.LocalPositions() {
		pieces = append(pieces, inner.Alias(shards[ranks[position]]))
	}
	for rank, t := range shards {
		if !slices.Contains(ranks, rank) {
			fault.Raise(fault.Value, "shards has a piece for rank %d, which is not in mesh %v", rank, mesh)
		}
		// A process outside the mesh still has to know whether the result requires a gradient.
		if pieces == nil && t != nil {
			anchors = append(anchors, t)
		}
	}
	return s.Alias(inner.fromUsersPieces("shards", mesh, placements, shape, pieces, anchors))
}

// FromFunction returns a new leaf with the value that create returns, on a mesh. With
// direct set, create is one of the built-in creators, and makes only this process's shards.
func (s *Scope) FromFunction(create Callback, direct bool, meshArg, placements bridge.Arg) *Tensor {
	defer fault.Name("dtensor_from_fn")
	meshParam.Check(meshArg)
	placementsParam.Check(placements)
	mesh := meshArg.Object.(*dist.Mesh)
	inner := s.Inner("dtensor_from_fn")
	defer inner.Close()
	if direct {
		inner.Creation = &bridge.Creation{Draw: s.Creation.Next, Layout: func(dense *dist.Spec) *dist.Spec {
			// What cannot be placed so may be a step on the way, and the result is checked below.
			_ = fault.Try(func() { dense = dense.On(mesh, placements.Placements(mesh, dense.Shape)) })
			return dense
		}}
	}
	made := inner.CallUser(create)
	if len(made) != 1 || made[0] == nil {
		fault.Raise(fault.Type, "fn must return one tensor")
	}
	inner.NoGrad, inner.Creation = true, s.Creation
	how := shardOp
	if made[0].Spec().IsDist() {
		how = reshardOp
	}
	leaf := s.Wrap(inner.run(how, made[0], mesh, placements).Value())
	leaf.SetRequiresGrad(made[0].RequiresGrad())
	return leaf
}

// LocalMap is a user's function on each rank's dense pieces.
type LocalMap struct {
	Fn Callback
	// Inputs names each input, for traces and errors.
	Inputs []string
	// In is empty, or has placements or None for each input. Out has placements for each result.
	In, Out []bridge.Arg
}

// ApplyLocalMap runs m.Fn once for each of this process's ranks, or once if every input is dense.
func (s *Scope) ApplyLocalMap(m LocalMap, inputs []*Tensor) []*Tensor {
	defer fault.Name("local_map")
	m.check(len(inputs))
	if d := idleDirection(); d != nil && !slices.Contains(inputs, nil) {
		defer d.busy(true)()
		return d.Opaque(s, "local_map", inputs, func(placed []*Tensor) []*Tensor { return s.ApplyLocalMap(m, placed) })
	}
	inner := s.Inner("local_map")
	defer inner.Close()
	inputs = inner.ConvertAll(&s.Settings, "local_map", m.Inputs, inputs)
	if len(inputs) == 0 || !inputs[0].Spec().IsDist() {
		return s.aliases(inner.runOnPieces(m, inner.recordIdentities(inputs)))
	}
	mesh := inputs[0].Spec().Mesh
	pieces, anchors := make([][]*Tensor, len(inputs)), make([]*Tensor, len(inputs))
	for i, t := range inputs {
		pieces[i], anchors[i] = inner.takeApart(inner.MoveLike(t, m.layoutOf(i, t.Spec())))
	}
	results := make([][]*Tensor, len(m.Out))
	for rank := range mesh.LocalPositions() {
		own := make([]*Tensor, len(inputs))
		for i := range own {
			own[i] = pieces[i][rank]
		}
		for slot, t := range inner.runOnPieces(m, own) {
			results[slot] = append(results[slot], t)
		}
	}
	whole := make([]*Tensor, len(results))
	for slot, own := range results {
		whole[slot] = inner.fromUsersPieces(fmt.Sprintf("result %d", slot), mesh, m.Out[slot], nil, own, anchors)
	}
	return s.aliases(whole)
}

func (m LocalMap) check(inputs int) {
	if len(m.In) > 0 && len(m.In) != inputs {
		fault.Raise(fault.Value, "in_placements must have an entry for each of the tensor arguments %q, got %d",
			m.Inputs, len(m.In))
	}
	for _, placements := range m.In {
		(&bridge.Param{Name: "each of in_placements", Kind: bridge.KindPlacements, Nullable: true}).Check(placements)
	}
	for _, placements := range m.Out {
		(&bridge.Param{Name: "each of out_placements", Kind: bridge.KindPlacements}).Check(placements)
	}
}

func (m LocalMap) layoutOf(i int, spec *dist.Spec) *dist.Spec {
	if len(m.In) == 0 || m.In[i].IsNone() {
		return reduced(spec)
	}
	wanted := spec.On(spec.Mesh, m.In[i].Placements(spec.Mesh, spec.Shape))
	if wanted.IsPartial() {
		fault.Raise(fault.Value,
			"in_placements must not hold Partial(), since pending sums are reduced first, got %v for %s",
			wanted.Placements, m.Inputs[i])
	}
	return wanted
}

// recordIdentities gives each tensor a node of its own, which tells an argument from the same tensor in a closure.
func (s *Scope) recordIdentities(tensors []*Tensor) []*Tensor {
	own := make([]*Tensor, len(tensors))
	for i, t := range tensors {
		own[i] = s.recordStep([]*Tensor{t}, []*dist.Value{t.Value()}, func(c *Call) []*Tensor { return c.Grads })[0]
	}
	return own
}

func refuseDefaultGenerator() {
	fault.Raise(fault.Value,
		"fn draws from the default generator, so its result would depend on the layout; draw outside and pass the tensor in, or pass generator=")
}

// runOnPieces calls the function, and refuses what would make its result depend on which process runs it.
func (s *Scope) runOnPieces(m LocalMap, pieces []*Tensor) []*Tensor {
	outer, start, before := s.Creation, nodeCount.Load(), random.Default.Peek()
	defer func() { s.Creation = outer }()
	s.Creation = &bridge.Creation{Draw: func(generator *random.Generator) random.Draw {
		if generator == random.Default {
			defer fault.Name("local_map")
			refuseDefaultGenerator()
		}
		return outer.Next(generator)
	}}
	results := s.CallUser(m.Fn, pieces...)
	// In Go, a creator has no argument to carry the scope.
	if s.Host == nil && random.Default.Peek() != before {
		refuseDefaultGenerator()
	}
	if len(results) != len(m.Out) || slices.Contains(results, nil) {
		fault.Raise(fault.Value, "fn must return a tensor for each of the %d entries of out_placements, got %d values",
			len(m.Out), len(results))
	}
	_, older := recordedSince(start, results)
	for _, n := range older {
		if !s.NoGrad && !slices.ContainsFunc(pieces, func(t *Tensor) bool { return t.peek().node == n }) {
			fault.Raise(fault.Autograd,
				"fn closes over a tensor that requires a gradient; pass it as an argument, so that the ranks' gradients are summed")
		}
	}
	return results
}
