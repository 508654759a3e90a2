// Package draw shows which rank holds which block of a tensor.
package draw
