// Package durable writes files that outlast a crash. Failures raise OS errors.
package durable

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"syscall"

	"github.com/meshcast/meshcast/internal/fault"
)

// Reason returns the system's error without the operation and the path.
func Reason(err error) error {
	var errno syscall.Errno
	if errors.As(err, &errno) {
		return errno
	}
	return err
}

// Check raises an error that names path, unless err is nil.
func Check(path string, err error) {
	if err != nil {
		refuse(path, err, Reason(err).Error())
	}
}

func refuse(path string, cause error, reason string) {
	failure := fault.New(fault.OS, "cannot write %s: %s", path, reason)
	failure.Cause = cause
	panic(failure)
}

// Token returns 16 hex digits that no other call returns.
func Token() string {
	var word [8]byte
	_, _ = rand.Read(word[:]) // It never fails.
	return hex.EncodeToString(word[:])
}

// SyncFolder returns once the folder's names are on the disk.
func SyncFolder(path string) { syncFolder(path, runtime.GOOS) }

func syncFolder(path, system string) {
	// Windows denies the sync of a folder, which can be opened only for reading. NTFS journals its names.
	if system == "windows" {
		return
	}
	folder, err := os.Open(path)
	Check(path, err)
	defer func() { _ = folder.Close() }()
	// Some file systems sync names by themselves, and refuse to be asked.
	if err := folder.Sync(); !errors.Is(err, syscall.EINVAL) && !errors.Is(err, errors.ErrUnsupported) {
		Check(path, err)
	}
}

// MakeFolder makes a folder and any that lead to it.
func MakeFolder(path string) {
	path = filepath.Clean(path)
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return
	} else if err == nil {
		refuse(path, syscall.ENOTDIR, "it is a file, and a folder is needed")
	}
	if parent := filepath.Dir(path); parent != path {
		MakeFolder(parent)
		if err := os.Mkdir(path, 0o777); !errors.Is(err, fs.ErrExist) {
			Check(path, err)
		}
		SyncFolder(parent)
	}
}
