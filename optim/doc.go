// Package optim holds the optimizers, their schedule and their sharding.
//
// All state is ordinary tensors with their parameter's global shape. A sharded
// optimizer cuts each along one axis, and fuses only their collectives, so whatever
// reads or writes tensors can read or write its state, on any mesh and with any buckets.
package optim
