//go:build !unix

package durable

// Lock does nothing on this system.
func Lock(string, bool, func()) (unlock func()) { return func() {} }
