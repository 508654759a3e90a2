package checkpoint

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/checkpoint/internal/durable"
	"github.com/meshcast/meshcast/checkpoint/internal/index"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

var (
	journalName  = regexp.MustCompile(`^\.meshcast-[0-9a-f]{16}\.saving$`)
	rankFileName = regexp.MustCompile(`^rank-[0-9]+-([0-9a-f]{16})\.safetensors$`)
	ownName      = regexp.MustCompile(`^(rank-[0-9]+-[0-9a-f]{16}\.safetensors|\.meshcast-[0-9a-f]{16}\.tmp)$`)
)

func rankFile(rank int, token string) string {
	return fmt.Sprintf("rank-%05d-%s.safetensors", rank, token)
}

func journalOf(token string) string { return ".meshcast-" + token + ".saving" }

// replacement is the leader's part in putting a new checkpoint in a folder.
//
// Each save first writes a journal of the files that it will make and those that
// it will replace. Only a file in a journal is ever deleted, and only while the
// index does not name it, so a save that was killed is tidied up by the next.
type replacement struct {
	folder, token string
	made          []string
	unlock        func()
	committed     bool
}

func (r *replacement) path(name string) string { return filepath.Join(r.folder, name) }

func (r *replacement) temporaryIndex() string { return ".meshcast-" + r.token + ".tmp" }

func (r *replacement) journal() string { return r.path(journalOf(r.token)) }

func (r *replacement) begin(s *tensor.Stream, folder string, ranks []int) {
	durable.MakeFolder(folder)
	r.folder, r.token = folder, durable.Token()
	r.unlock = durable.Lock(folder, true, s.CheckInterrupt)
	var old map[string]index.File
	// An index that cannot be read could name any file, so then nothing goes before it does.
	if !exists(r.path(index.Name)) || fault.Try(func() { old = readIndex(folder).Files }) == nil {
		r.sweep(old)
	}
	r.made = []string{r.temporaryIndex()}
	for _, rank := range ranks {
		r.made = append(r.made, rankFile(rank, r.token))
	}
	names := slices.AppendSeq(slices.Clone(r.made), maps.Keys(old))
	durable.Create(r.journal()).Finish([]byte(strings.Join(names, "\n")))
}

// commit makes x the checkpoint, once its files are synced.
func (r *replacement) commit(x *index.Index) {
	for name, file := range x.Files {
		if info, err := os.Stat(r.path(name)); err != nil || int(info.Size()) != file.Bytes {
			fault.Raise(fault.OS,
				"process 0 cannot see all of %s; every process must name the same folder, on a file system that they share", r.path(name))
		}
	}
	text, err := x.Encode()
	durable.Check(r.path(index.Name), err)
	if len(text) > index.MaxBytes {
		fault.Raise(fault.Value,
			"the state needs an index of %d bytes, and no load reads over %d; keep large data in tensors",
			len(text), index.MaxBytes)
	}
	durable.SyncFolder(r.folder)
	durable.ReplacementAt(r.path(r.temporaryIndex()), r.path(index.Name)).Finish(text)
	r.committed = true
	r.sweep(x.Files)
}

// end removes what an unfinished save has made.
func (r *replacement) end() {
	if r.unlock == nil {
		return
	}
	defer r.unlock()
	if !r.committed {
		r.remove(r.made, r.journal())
	}
}

// sweep removes the journals, and their files apart from those in use.
func (r *replacement) sweep(inUse map[string]index.File) {
	// The index that lets the files go must be on the disk first.
	durable.SyncFolder(r.folder)
	entries, _ := os.ReadDir(r.folder)
	for _, entry := range entries {
		if !journalName.MatchString(entry.Name()) || !entry.Type().IsRegular() {
			continue
		}
		if text, err := os.ReadFile(r.path(entry.Name())); err == nil {
			r.remove(slices.DeleteFunc(strings.Split(string(text), "\n"), func(name string) bool {
				_, used := inUse[name]
				return used || !ownName.MatchString(name)
			}), r.path(entry.Name()))
		}
	}
}

// remove keeps the journal if any file stays, so that the next save tries again.
func (r *replacement) remove(names []string, journal string) {
	for _, name := range names {
		if os.Remove(r.path(name)) != nil && exists(r.path(name)) {
			return
		}
	}
	_ = os.Remove(journal)
}
