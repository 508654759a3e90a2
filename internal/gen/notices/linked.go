package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// listed is a package as go list describes it.
type listed struct {
	Dir, Root string
	Module    *struct {
		Path, Version, Dir string
		Main               bool
	}
	GoFiles, CgoFiles, CFiles, HFiles, SFiles []string
}

// component is a module, or Go itself, with those of its packages that are linked.
type component struct {
	name, root string
	packages   []listed
}

func goOutput(folder string, args ...string) ([]byte, error) {
	var complaint bytes.Buffer
	command := exec.Command("go", args...)
	command.Dir, command.Env, command.Stderr = folder, append(os.Environ(), "CGO_ENABLED=1"), &complaint
	printed, err := command.Output()
	if err != nil {
		return nil, fmt.Errorf("go %s: %w\n%s", args[0], err, &complaint)
	}
	return printed, nil
}

// linkedComponents returns Go first, and then the modules by name. It leaves out the main module.
func linkedComponents(folder, tags, target string) ([]*component, error) {
	version, err := goOutput(folder, "env", "GOVERSION")
	if err != nil {
		return nil, err
	}
	printed, err := goOutput(folder, "list", "-deps", "-tags="+tags,
		"-json=Dir,Root,Module,GoFiles,CgoFiles,CFiles,HFiles,SFiles", target)
	if err != nil {
		return nil, err
	}
	all := []*component{{name: "Go's runtime and standard library " + strings.TrimSpace(string(version))}}
	for decoder := json.NewDecoder(bytes.NewReader(printed)); decoder.More(); {
		var p listed
		if err := decoder.Decode(&p); err != nil {
			return nil, err
		}
		switch {
		case p.Module == nil:
			all[0].root = p.Root
			all[0].packages = append(all[0].packages, p)
		case !p.Module.Main:
			name := p.Module.Path + " " + p.Module.Version
			i := slices.IndexFunc(all, func(c *component) bool { return c.name == name })
			if i < 0 {
				i = len(all)
				all = append(all, &component{
					name: name, root: cmp.Or(p.Module.Dir, filepath.Join(folder, "vendor", p.Module.Path)),
				})
			}
			all[i].packages = append(all[i].packages, p)
		}
	}
	slices.SortFunc(all[1:], func(a, b *component) int { return strings.Compare(a.name, b.name) })
	return all, nil
}

var (
	licenceName = regexp.MustCompile(`(?i)^((un)?licen[cs]e|copying)`)
	noticeName  = regexp.MustCompile(`(?i)^((un)?licen[cs]e|copying|copyright|notice|patents)([-_.][\w.-]*)?$`)
)

func noticeFiles(folder string) (paths []string) {
	entries, _ := os.ReadDir(folder)
	for _, entry := range entries {
		if name := entry.Name(); !entry.IsDir() && noticeName.MatchString(name) && filepath.Ext(name) != ".go" {
			paths = append(paths, filepath.Join(folder, name))
		}
	}
	return paths
}

func isLicence(path string) bool { return licenceName.MatchString(filepath.Base(path)) }

// innerFiles returns the notices in the folders between the root and each package, such as those of vendored code.
func (c *component) innerFiles() (paths []string) {
	for _, p := range c.packages {
		for folder := p.Dir; len(folder) > len(c.root); folder = filepath.Dir(folder) {
			paths = append(paths, noticeFiles(folder)...)
		}
	}
	slices.Sort(paths)
	return slices.Compact(paths)
}

func (c *component) nameOf(path string) string {
	if name, isInside := strings.CutPrefix(path, c.root+string(filepath.Separator)); isInside {
		return filepath.ToSlash(name)
	}
	return filepath.Base(path)
}

func wholeFile(owner, path string) (notice, error) {
	text, err := os.ReadFile(path)
	if err == nil && len(bytes.TrimSpace(text)) == 0 {
		err = fmt.Errorf("%s is empty", path)
	}
	return notice{owner, filepath.Base(path), string(text)}, err
}

// linkedNotices returns the notices of all that a package links, when it is built in a folder with cgo.
func linkedNotices(folder, tags, target string) (notices []notice, err error) {
	all, err := linkedComponents(folder, tags, target)
	if err != nil {
		return nil, err
	}
	for _, c := range all {
		files := noticeFiles(c.root)
		if c == all[0] && !slices.ContainsFunc(files, isLicence) {
			// Distributions move Go's licence out of GOROOT. The Go project's module x/sys has the same files.
			i := slices.IndexFunc(all, func(m *component) bool {
				return strings.HasPrefix(m.name, "golang.org/x/sys ")
			})
			if i >= 0 {
				files = noticeFiles(all[i].root)
			}
		}
		if !slices.ContainsFunc(files, isLicence) {
			return nil, fmt.Errorf("%s is linked, but has no licence in %s", c.name, c.root)
		}
		for _, path := range append(files, c.innerFiles()...) {
			n, err := wholeFile(c.name, path)
			if err != nil {
				return nil, err
			}
			n.source = c.nameOf(path)
			notices = append(notices, n)
		}
		inSources, err := c.sourceNotices()
		if err != nil {
			return nil, err
		}
		notices = append(notices, inSources...)
	}
	return notices, nil
}
