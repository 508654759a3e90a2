package durable

import (
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
)

const claimSuffix = ".writing"

// A claim's name has a token and its machine. Its temporary files add a number to that.
var claimedName = regexp.MustCompile(`^(\.meshcast-[0-9a-f]{16}-[0-9a-f]{8})(\.writing|-[0-9]+\.tmp)$`)

// Claim owns temporary files in a folder. Its own file is locked for as long as its writer
// lives, which is how Sweep tells what a killed writer left from what another is still writing.
type Claim struct {
	file *os.File
	// stem is the path with which those of all its files begin.
	stem   string
	made   int
	listed bool
}

func machine() string {
	name, _ := os.Hostname()
	return fmt.Sprintf("-%08x", crc32.ChecksumIEEE([]byte(name)))
}

// NewClaim makes a claim in a folder. An error names the path that is to be written.
func NewClaim(folder, path string) *Claim {
	for {
		stem := filepath.Join(folder, ".meshcast-"+Token()+machine())
		file, err := os.OpenFile(stem+claimSuffix, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o666)
		Check(path, err)
		// A sweep may get to the file before it is locked, and then removes it.
		if _, busy := tryLock(file, true); !busy && isPresent(file.Name()) {
			return &Claim{file: file, stem: stem}
		}
		_ = file.Close()
	}
}

func isPresent(path string) bool {
	_, err := os.Lstat(path)
	return !os.IsNotExist(err)
}

// Replacement makes a file that takes the place and the permissions of path at Commit.
func (c *Claim) Replacement(path string) *File {
	c.made++
	return ReplacementAt(fmt.Sprintf("%s-%d.tmp", c.stem, c.made), path)
}

// List records files with lasting names, which may be left unused if the writer stops before Done.
func (c *Claim) List(names []string) {
	_, err := c.file.WriteString(strings.Join(names, "\n") + "\n")
	Check(c.file.Name(), err)
	c.listed = true
}

// Done says that no listed file is left unused.
func (c *Claim) Done() { c.listed = false }

// Release ends a claim whose temporary files are gone. If it still lists any, a sweep will find it.
func (c *Claim) Release() {
	if c == nil {
		return
	}
	unlockAndClose(c.file)
	if !c.listed {
		_ = os.Remove(c.file.Name())
	}
}

// Sweep removes what killed writers left in a folder. tidy gets the names
// that one had listed, and reports whether it has dealt with them.
func Sweep(folder string, tidy func(listed []string) bool) {
	opened, err := os.Open(folder)
	if err != nil {
		return
	}
	names, _ := opened.Readdirnames(0)
	_ = opened.Close()
	byStem := map[string][]string{}
	for _, name := range names {
		if match := claimedName.FindStringSubmatch(name); match != nil {
			stem := filepath.Join(folder, match[1])
			byStem[stem] = append(byStem[stem], filepath.Join(folder, name))
		}
	}
	for stem, paths := range byStem {
		// Some shared file systems keep each machine's locks apart.
		if strings.HasSuffix(stem, machine()) || !slices.ContainsFunc(paths, isRecent) {
			sweepClaim(stem+claimSuffix, paths, tidy)
		}
	}
}

func isRecent(path string) bool {
	info, err := os.Lstat(path)
	return err != nil || time.Since(info.ModTime()) < time.Hour
}

func sweepClaim(claim string, paths []string, tidy func([]string) bool) {
	if info, err := os.Lstat(claim); err != nil || !info.Mode().IsRegular() {
		return
	}
	file, err := os.OpenFile(claim, os.O_RDWR, 0)
	if err != nil {
		return
	}
	defer unlockAndClose(file)
	if held, _ := tryLock(file, true); !held {
		return
	}
	for _, path := range paths {
		if path != claim && os.Remove(path) != nil && isPresent(path) {
			return
		}
	}
	const mostListBytes = 64 << 20
	text, err := io.ReadAll(io.LimitReader(file, mostListBytes))
	if err == nil && (len(text) == 0 || tidy(strings.Fields(string(text)))) {
		_ = os.Remove(claim)
	}
}
