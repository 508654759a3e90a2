// Package durable writes files that outlast a crash. Failures raise OS errors.
package durable

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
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
		failure := fault.New(fault.OS, "cannot write %s: %v", path, Reason(err))
		failure.Cause = err
		panic(failure)
	}
}

// Token returns 16 hex digits that no other call returns.
func Token() string {
	var word [8]byte
	_, _ = rand.Read(word[:]) // It never fails.
	return hex.EncodeToString(word[:])
}

// File is a new file, which goroutines may write at once.
type File struct {
	file *os.File
	// path is where the file is headed.
	path string
	kept bool
}

// Create makes a file that must not exist yet.
func Create(path string) *File { return create(path, path) }

// Replacement makes a file that takes the place and the permissions of path at Commit.
func Replacement(path string) *File {
	return ReplacementAt(filepath.Join(filepath.Dir(path), ".meshcast-"+Token()+".tmp"), path)
}

// ReplacementAt is Replacement with a given temporary path.
func ReplacementAt(temporary, path string) *File {
	old, err := os.Stat(path)
	if err == nil && !old.Mode().IsRegular() {
		Check(path, errors.New("it exists and is not an ordinary file"))
	}
	f := create(temporary, path)
	if err == nil {
		_ = f.file.Chmod(old.Mode().Perm()) // Some file systems have no permissions.
	}
	return f
}

func create(at, path string) *File {
	file, err := os.OpenFile(at, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	Check(path, err)
	return &File{file: file, path: path}
}

// Write puts data at an offset.
func (f *File) Write(data []byte, offset int) {
	_, err := f.file.WriteAt(data, int64(offset))
	Check(f.path, err)
	startWriteback(f.file, offset, len(data))
}

// Sync returns once the contents are on the disk, and closes the file.
func (f *File) Sync() {
	Check(f.path, f.file.Sync())
	Check(f.path, f.file.Close())
}

// Commit gives a synced file its name, and keeps it. The name lasts once the folder is synced.
func (f *File) Commit() {
	if f.file.Name() != f.path {
		Check(f.path, os.Rename(f.file.Name(), f.path))
	}
	f.kept = true
}

// Discard removes the file, unless it was committed. A nil file is none.
func (f *File) Discard() {
	if f != nil && !f.kept {
		_ = f.file.Close()
		_ = os.Remove(f.file.Name())
	}
}

// Finish writes a whole small file and commits it.
func (f *File) Finish(contents []byte) {
	defer f.Discard()
	f.Write(contents, 0)
	f.Sync()
	f.Commit()
}

// SyncFolder returns once the folder's names are on the disk.
func SyncFolder(path string) {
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
		Check(path, errors.New("it is a file, and a folder is needed"))
	}
	if parent := filepath.Dir(path); parent != path {
		MakeFolder(parent)
		if err := os.Mkdir(path, 0o777); !errors.Is(err, fs.ErrExist) {
			Check(path, err)
		}
		SyncFolder(parent)
	}
}
