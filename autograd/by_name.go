package autograd

import "github.com/meshcast/meshcast/bridge"

// These find an op by its name, for users. The module's own packages use internal/op, which the compiler checks.

// Lookup returns the built-in op with the given name, or nil.
func Lookup(name string) *Op { return builtins[name] }

// OpAll runs the built-in op with the given name, and returns all its results.
func (s *Scope) OpAll(name string, args ...any) []*Tensor {
	op := Lookup(name)
	if op == nil {
		panic("autograd: no op is named " + name)
	}
	return s.Apply(nil, op, bridge.PackAll(args))
}

// Op runs the built-in op with the given name, and returns its first result.
func (s *Scope) Op(name string, args ...any) *Tensor { return s.OpAll(name, args...)[0] }

// Overwrite is the last step of an expansion. It runs an op whose first argument
// is operand 0, and which may write over that if the expanded op was applied in place.
func (c *Call) Overwrite(name string, args ...any) *Tensor { return c.overwrite(Lookup(name), args...) }
