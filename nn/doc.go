// Package nn holds what layers share in Go and Python: their first weights,
// loading, clipping, and the plans that place their parameters on a mesh. Each
// language walks its own tree of modules and passes the result as a list.
package nn
