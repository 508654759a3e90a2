package job

import (
	"iter"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

var (
	launcherName  = regexp.MustCompile(`^(hydra_pmi_proxy|mpiexec.*|mpirun.*|prte|prted|prterun|orted|orterun)$`)
	parentLine    = regexp.MustCompile(`PPid:\s*(\d+)`)
	sharedMapping = regexp.MustCompile(`(?m)^\S+ rw-s `)
)

// ancestors yields the ids of this process's ancestors, nearest first.
func ancestors() iter.Seq[string] {
	return func(yield func(string) bool) {
		for pid := strconv.Itoa(os.Getppid()); yield(pid); {
			status, _ := os.ReadFile("/proc/" + pid + "/status")
			parent := parentLine.FindSubmatch(status)
			if parent == nil {
				return
			}
			pid = string(parent[1])
		}
	}
}

// launcherProgram returns a process's program, if that is a launcher.
func launcherProgram(pid string) string {
	program, err := os.Readlink("/proc/" + pid + "/exe")
	if err == nil && launcherName.MatchString(filepath.Base(program)) {
		return program
	}
	return ""
}

// launcherPrograms lists the launchers among this process's ancestors, nearest first.
func launcherPrograms() (programs []string) {
	for pid := range ancestors() {
		if program := launcherProgram(pid); program != "" {
			programs = append(programs, program)
		}
	}
	return programs
}

// ancestorInJob returns the id of an ancestor that has taken this process's place in the job, if one has.
// A wrapper, such as a shell, has the same variables but has not started MPI.
func ancestorInJob() string {
	mine := membership(os.Getenv)
	for pid := range ancestors() {
		if launcherProgram(pid) != "" || membership(environmentOf(pid)) != mine {
			break
		}
		// A library that is only loaded shares no memory with the other processes yet.
		if maps, _ := os.ReadFile("/proc/" + pid + "/maps"); mappedLibrary.Match(maps) && sharedMapping.Match(maps) {
			return pid
		}
	}
	return ""
}

// environmentOf returns the getenv that a process started with.
func environmentOf(pid string) func(string) string {
	entries, _ := os.ReadFile("/proc/" + pid + "/environ")
	return func(name string) string {
		_, rest, _ := strings.Cut("\x00"+string(entries), "\x00"+name+"=")
		value, _, _ := strings.Cut(rest, "\x00")
		return value
	}
}
