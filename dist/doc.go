// Package dist spreads values over a mesh of ranks.
//
// A [Spec] is a value's global layout, and a [Value] is a Spec with its shards.
// One controller drives all the ranks of a process: a collective takes every
// local shard in one call, so ranks cannot deadlock. Replicas share a buffer.
//
// An op states its [Rule] for one mesh dim. [Solve] combines that across the
// mesh into the cheapest [Plan], [Reshard] moves the inputs to where the plan
// wants them, and a [Runner] runs the op's kernel on each rank's shards.
package dist
