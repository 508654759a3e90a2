// Package goapi is the conversion audit of the Go API; ../__init__.py says what it checks.
//
// An op record is covered by its Samples. Any other exported function or method that
// takes tensors fails the audit until a file here adds a case for it:
//
//	func init() {
//		add(entry{family: assignment, covers: "Tensor.CopyFrom", writes: true, tensors: shapes{{5, 7}, {7}},
//			call: func(t tensors) tensors { return tensors{t[0].CopyFrom(t[1])} }})
//	}
package goapi
