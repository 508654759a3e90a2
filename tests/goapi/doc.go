// Package goapi tests the package at the module root from outside, as its users call it.
package goapi
