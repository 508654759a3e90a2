// Package clib loads and calls C libraries at run time, without cgo.
package clib
