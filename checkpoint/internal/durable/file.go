package durable

import (
	"io/fs"
	"os"
	"syscall"
)

// MostOpen is how many files one save or load keeps open. Any others are opened for each use,
// since a job may have more ranks than a process may have open files.
const MostOpen = 16

// File is a new file, which goroutines may write at once.
type File struct {
	// open is nil if the file is opened for each use.
	open *os.File
	// at is where the file is, and path is where it is headed.
	at, path string
	// replaced is the file whose permissions it takes, or nil.
	replaced fs.FileInfo
	kept     bool
}

// Create makes a file that must not exist yet.
func Create(path string) *File { return create(path, path) }

// ReplacementAt makes a temporary file that takes the place and the permissions of path at Commit.
func ReplacementAt(temporary, path string) *File {
	old, err := os.Stat(path)
	if err == nil && !old.Mode().IsRegular() {
		refuse(path, syscall.EEXIST, "it exists and is not an ordinary file")
	}
	f := create(temporary, path)
	if err == nil {
		const ownerWrites = 0o200
		f.replaced = old
		_ = f.open.Chmod(old.Mode().Perm() | ownerWrites) // Some file systems have no permissions.
	}
	return f
}

func create(at, path string) *File {
	file, err := os.OpenFile(at, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	Check(path, err)
	return &File{open: file, at: at, path: path}
}

// use closes the file afterwards, unless it is kept open.
func (f *File) use(work func(*os.File) error) {
	if f.open != nil {
		Check(f.path, work(f.open))
		return
	}
	file, err := os.OpenFile(f.at, os.O_WRONLY, 0)
	Check(f.path, err)
	err = work(file)
	closing := file.Close()
	Check(f.path, err)
	Check(f.path, closing)
}

func (f *File) close() (err error) {
	if f.open != nil {
		err, f.open = f.open.Close(), nil
	}
	return err
}

// Write puts data at an offset.
func (f *File) Write(data []byte, offset int) {
	f.use(func(file *os.File) error {
		_, err := file.WriteAt(data, int64(offset))
		startWriteback(file, offset, len(data))
		return err
	})
}

// Sync returns once the contents are on the disk, and closes the file.
func (f *File) Sync() {
	f.use(func(file *os.File) error {
		if f.replaced != nil {
			_ = file.Chmod(f.replaced.Mode().Perm())
		}
		return file.Sync()
	})
	Check(f.path, f.close())
}

// Commit gives a synced file its name, and keeps it. The name lasts once the folder is synced.
func (f *File) Commit() {
	if f.at != f.path {
		Check(f.path, os.Rename(f.at, f.path))
	}
	f.kept = true
}

// Discard removes the file, unless it was committed.
func (f *File) Discard() {
	if !f.kept {
		_ = f.close()
		_ = os.Remove(f.at)
	}
}

// Finish writes a whole small file and commits it.
func (f *File) Finish(contents []byte) {
	defer f.Discard()
	f.Write(contents, 0)
	f.Sync()
	f.Commit()
}

// Files are the new files of one save.
type Files []*File

// Add takes a file that nothing is writing yet, and returns it.
func (files *Files) Add(f *File) *File {
	*files = append(*files, f)
	if len(*files) > MostOpen {
		Check(f.path, f.close())
	}
	return f
}

// Commit commits each file.
func (files Files) Commit() {
	for _, f := range files {
		f.Commit()
	}
}

// Discard discards each file.
func (files Files) Discard() {
	for _, f := range files {
		f.Discard()
	}
}
