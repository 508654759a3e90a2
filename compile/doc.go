// Package compile captures the ops of a call into a program, optimises it, and replays it.
//
// A capture runs the function as usual and records its ops as a dataflow graph.
// Tensors that the function did not get as arguments, such as weights, are
// externals: a replay reads their current values. Passes rewrite the graph with
// the patterns of pattern.go. Whatever depends on externals alone is computed
// once and kept until one of them changes. A replay applies ordinary ops, so
// arguments are validated and converted as in any other call.
//
// What an op draws, writes or may raise is read from its record. The fused ops
// are in internal/fused, and the key-value cache is in internal/kvcache.
package compile
