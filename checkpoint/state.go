package checkpoint

import (
	"errors"
	"strconv"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint/internal/index"
	"github.com/meshcast/meshcast/checkpoint/internal/safetensors"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/random"
)

// Node is one value of a state, as docs/checkpoint-format.md defines it.
type Node = index.Node

// The types of a Node.
const (
	None      = index.None
	Bool      = index.Bool
	Int       = index.Int
	Float     = index.Float
	String    = index.String
	Bytes     = index.Bytes
	List      = index.List
	Tuple     = index.Tuple
	Dict      = index.Dict
	Tensor    = index.Tensor
	Generator = index.Generator
	// Refused stands for a value that cannot be saved, and its Value says why.
	// It lets one process's mistake be reported by all.
	Refused = "refused"
)

// Whole is the Value of a Dict that loads only if the checkpoint has just the same keys, as a module's does.
const Whole = "whole"

// State is a tree of values to save, or to load into. The Value of a Tensor or
// a Generator node is a position in one of the lists.
type State struct {
	Root       *Node
	Tensors    []*autograd.Tensor
	Generators []*random.Generator
}

func (st *State) check() {
	if st.Root == nil || st.Root.Type != Dict && st.Root.Type != Refused {
		fault.Raise(fault.Type, "state must be a dict, a module or an optimizer")
	}
	err := st.Root.Check(nil, func(n *Node) error {
		i, err := strconv.Atoi(n.Value)
		if err == nil && i >= 0 &&
			(n.Type == Tensor && i < len(st.Tensors) || n.Type == Generator && i < len(st.Generators)) {
			return nil
		}
		return errors.New(n.Value)
	})
	if err != nil {
		fault.Raise(fault.Type, "%v", err)
	}
}

func listed[T any](list []T, n *Node) T {
	i, _ := strconv.Atoi(n.Value)
	return list[i]
}

// names hands out names that differ.
type names map[string]bool

func (taken names) claim(wanted string) string {
	name := wanted
	for i := 2; taken[name] || name == safetensors.MetadataKey; i++ {
		name = wanted + "#" + strconv.Itoa(i)
	}
	taken[name] = true
	return name
}
