// Package form has what the local forms of ops share. A form is a kernel that uses only views, the stream's
// methods and primitives, so every device but the CPU can run it.
package form

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

var (
	tensors = tensor.Internal(friend.Key{})
	values  = dist.Internal(friend.Key{})
	tape    = autograd.Internal(friend.Key{})
)

// Portable sets a kernel that is its own form.
func Portable(d *autograd.Def, kernel dist.Kernel) {
	d.Kernel(kernel)
	tape.SetForm(d, kernel)
}

// Deferrable is Portable for a kernel that may queue its work on the CPU.
func Deferrable(d *autograd.Def, kernel dist.Kernel) {
	d.DeferrableKernel(kernel)
	tape.SetForm(d, kernel)
}

// Local is one rank's share of an op, in primitives.
type Local struct{ *dist.Local }

// Of returns a form, given a function for its results. They are cast and broadcast to fit.
func Of(results func(l Local) []*prim.Node) dist.Kernel {
	return func(l *dist.Local) {
		for i, n := range results(Local{l})[:len(l.Out)] {
			box := l.OutBox(i)
			l.Out[i] = tensors.FromNode(l.Stream, n.As(prim.DType(box.DType())).BroadcastTo(box.Shape()))
		}
	}
}

// Set gives the op, whose kernel has been set, the form Of a function.
func Set(d *autograd.Def, results func(l Local) []*prim.Node) { tape.SetForm(d, Of(results)) }

// SetUnplanned is Set for an op that states no results, because their shapes come from a Count.
func SetUnplanned(d *autograd.Def, results func(l Local) []*prim.Node) {
	tape.SetForm(d, func(l *dist.Local) {
		for _, n := range results(Local{l}) {
			l.Out = append(l.Out, tensors.FromNode(l.Stream, n))
		}
	})
}

// SetOne is Set for an op with one result.
func SetOne(d *autograd.Def, result func(l Local) *prim.Node) {
	Set(d, func(l Local) []*prim.Node { return []*prim.Node{result(l)} })
}

// Node returns an operand, or nil for None.
func (l Local) Node(operand int) *prim.Node {
	if !l.In[operand].Valid() {
		return nil
	}
	return tensors.Node(l.Stream, l.In[operand])
}

// As returns an operand, cast, or nil for None.
func (l Local) As(operand int, dtype tensor.DType) *prim.Node {
	if !l.In[operand].Valid() {
		return nil
	}
	return l.Node(operand).As(prim.DType(dtype))
}

// Number returns a number as an operand of the program, so that another needs no new compilation.
func Number[T tensor.Element](l Local, v T) *prim.Node {
	var host tensor.Stream
	defer host.Close()
	return tensors.Node(l.Stream, tensor.FromSlice(&host, []T{v}, tensor.Shape{}))
}

// Check has the next read or sync raise an error if any of the values is wrong. The results are then spoiled.
func (l Local) Check(suspects, wrong *prim.Node, fail func(culprit int64) *fault.Error) {
	size := suspects.Size()
	values.Check(l.Local, suspects.As(prim.Int64).Reshape(size), wrong.Reshape(size), fail)
}

// Spare keeps the results good if a Check so far fails. That is for a form that then changes nothing.
func (l Local) Spare() { values.Spare(l.Local) }

// Count waits for the device, and returns one int64 element. The device keeps the other nodes, which are
// replaced by their results, so that what does not depend on the count is not compiled again for each.
func (l Local) Count(count *prim.Node, kept ...**prim.Node) int {
	held := make([]tensor.Dense, len(kept))
	for i, n := range kept {
		held[i] = tensors.FromNode(l.Stream, *n)
	}
	found := values.ReadCount(l.Local, count)
	for i, n := range kept {
		*n = tensors.Node(l.Stream, held[i])
	}
	return found
}

// Replace lets each of the first results take the memory of the operand with its index.
func Replace(l *dist.Local, count int) {
	for i := range count {
		tensors.Replaces(l.Out[i], l.In[i])
	}
}

// EndToEnd returns a vector of the pieces' elements, on any device.
func EndToEnd(s *tensor.Stream, pieces []tensor.Dense, dtype tensor.DType) tensor.Dense {
	pieces, size := slices.DeleteFunc(pieces, func(d tensor.Dense) bool { return d.Size() == 0 }), 0
	var vectors []*prim.Node
	for _, d := range pieces {
		size += d.Size()
		if s.Device != tensor.CPU {
			vectors = append(vectors, tensors.Node(s, d).Reshape(d.Size()))
		}
	}
	if vectors != nil {
		return tensors.FromNode(s, prim.Join(0, vectors...))
	}
	out, at := s.New(dtype, tensor.Shape{size}), 0
	for _, d := range pieces {
		s.Copy(s.Reshape(out.Slice(0, at, d.Size(), 1), d.Shape()), d)
		at += d.Size()
	}
	return out
}
