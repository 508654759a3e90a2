//go:build !unix

package durable

import "os"

func tryLock(*os.File, bool) (held, busy bool) { return false, false }

func unlockAndClose(file *os.File) { _ = file.Close() }
