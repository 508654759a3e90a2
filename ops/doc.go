// Package ops registers the built-in ops, one file for each family. It exports
// nothing: find an op with autograd.Lookup, or call it through the meshcast package.
//
// To add an op, add its record to a family and run "make generate".
package ops
