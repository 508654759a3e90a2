// Package op calls the built-in ops as typed functions, so that a wrong name, arity or type fails to compile.
//
//	op.Sum(c, op.Multiply(c, x, 2), op.WithAxis(-1), op.WithKeepDims(true))
//
// Required parameters go by position, and the others are options. The functions are generated from the records,
// which package ops defines, so a program that calls one must import that too.
package op

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/tensor"
)

type (
	// Caller is an *autograd.Scope, or the *autograd.Call of an expansion or a gradient formula.
	Caller interface {
		Apply(dst []*Tensor, op *autograd.Op, args []bridge.Arg) []*Tensor
	}
	// Tensor is nil for None.
	Tensor = autograd.Tensor
	// Operand is a *Tensor, a tensor.Scalar, a bool, a number or nil.
	Operand = any
	// Number keeps integers apart from floats, as some ops do.
	Number interface {
		int | int64 | float64 | tensor.Scalar
	}
)

// setting is an option's argument, and the name of its parameter.
type setting struct {
	name  string
	value bridge.Arg
}

func (s setting) get() setting { return s }

type option interface{ get() setting }

// run applies an op, given its required arguments in order.
func run[O option](c Caller, record *autograd.Op, options []O, required ...any) []*Tensor {
	args := make([]bridge.Arg, len(record.Params))
	for i := range record.Params {
		if p := &record.Params[i]; p.Optional {
			args[i] = p.Default
		} else {
			args[i], required = bridge.Pack(required[0]), required[1:]
		}
	}
	signature := record.Signature()
	for _, o := range options {
		s := o.get()
		args[signature.Find(s.name)] = s.value
	}
	return c.Apply(nil, record, args)
}
