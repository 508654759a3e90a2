package xla

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/meshcast/meshcast/internal/clib"
)

// A cache file has this line, the program's key, the SHA-256 of the rest, and the plugin's serialized executable.
const cacheHeader = "meshcast executable 1\n"

// diskCache keeps executables between runs. It only saves time, so whatever goes wrong with it is ignored.
type diskCache struct {
	// folder is empty if there is no cache.
	folder    string
	mostBytes int64
	// room is what this process may still write before it trims the folder.
	room atomic.Int64
}

func defaultDiskCache() *diskCache {
	c := &diskCache{mostBytes: 2 << 30}
	if root := CacheRoot(); root != "" {
		c.folder = filepath.Join(root, "xla")
	}
	return c
}

// CacheRoot returns the folder for all that meshcast keeps between runs, or nothing if there is none.
func CacheRoot() string {
	if root := clib.Setting("MESHCAST_CACHE_DIR"); root != "" {
		return root
	}
	if root := clib.Setting("XDG_CACHE_HOME"); filepath.IsAbs(root) {
		return filepath.Join(root, "meshcast")
	}
	if root, err := os.UserCacheDir(); err == nil {
		return filepath.Join(root, "meshcast")
	}
	return ""
}

// ownFile matches cache files and the parts that a killed writer leaves. Nothing else is ever removed.
var ownFile = regexp.MustCompile(`^[0-9a-f]{64}\.pjrt(\.\d+)?$`)

func (c *diskCache) path(key [sha256.Size]byte) string {
	return filepath.Join(c.folder, hex.EncodeToString(key[:])+".pjrt")
}

func encode(key [sha256.Size]byte, executable []byte) []byte {
	sum := sha256.Sum256(executable)
	return slices.Concat([]byte(cacheHeader), key[:], sum[:], executable)
}

// read returns nil unless the file is whole, and for this key. A plugin may crash on anything else.
func (c *diskCache) read(key [sha256.Size]byte) []byte {
	if info, err := os.Stat(c.path(key)); c.folder == "" || err != nil ||
		!info.Mode().IsRegular() || info.Size() > c.mostBytes {
		return nil
	}
	const start = len(cacheHeader) + 2*sha256.Size
	file, err := os.ReadFile(c.path(key))
	if err != nil || len(file) <= start || !bytes.Equal(file, encode(key, file[start:])) {
		return nil
	}
	_ = os.Chtimes(c.path(key), time.Time{}, time.Now())
	return file[start:]
}

func (c *diskCache) write(key [sha256.Size]byte, executable []byte) {
	// The files are machine code that will be run, so other users may not write here.
	if c.folder == "" || os.MkdirAll(c.folder, 0o700) != nil {
		return
	}
	part, err := os.CreateTemp(c.folder, filepath.Base(c.path(key))+".*")
	if err != nil {
		return
	}
	written, err := part.Write(encode(key, executable))
	if closing := part.Close(); err != nil || closing != nil || os.Rename(part.Name(), c.path(key)) != nil {
		_ = os.Remove(part.Name())
	}
	// Listing thousands of files takes longer than compiling a small program, so a trim leaves room for many.
	if c.room.Add(-int64(written)) < 0 {
		room := c.mostBytes / 64
		c.room.Store(room)
		c.trim(c.mostBytes - room)
	}
}

// trim removes the files that were used longest ago, until the rest fit.
func (c *diskCache) trim(bytes int64) {
	entries, _ := os.ReadDir(c.folder)
	var files []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && ownFile.MatchString(entry.Name()) {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	var total int64
	for _, file := range files {
		total += file.Size()
		if total > bytes {
			_ = os.Remove(filepath.Join(c.folder, file.Name()))
		}
	}
}
