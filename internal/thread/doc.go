// Package thread identifies the caller, for state that must reach calls which carry no scope.
package thread
