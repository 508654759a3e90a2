package pool

import (
	"io/fs"
	"path"
	"slices"
	"strings"
)

// cgroupVersion names what differs between the two versions of cgroups.
type cgroupVersion struct {
	fileSystem, limit, usage string
	// reclaimable lists the parts of the usage that the kernel frees before it ends a process.
	reclaimable []string
}

var (
	cgroupV1 = cgroupVersion{
		"cgroup", "memory.limit_in_bytes", "memory.usage_in_bytes",
		[]string{"total_inactive_file", "total_active_file"},
	}
	cgroupV2 = cgroupVersion{
		"cgroup2", "memory.max", "memory.current", []string{"inactive_file", "active_file", "slab_reclaimable"},
	}
)

func hasMemory(controllers string) bool {
	return slices.Contains(strings.Split(controllers, ","), "memory")
}

func cgroupRoom(root fs.FS) int {
	room := unlimited
	groups, _ := fs.ReadFile(root, "proc/self/cgroup")
	mounts, _ := fs.ReadFile(root, "proc/self/mountinfo")
	for line := range strings.Lines(string(groups)) {
		_, line, _ = strings.Cut(strings.TrimSpace(line), ":")
		controllers, group, _ := strings.Cut(line, ":")
		version, usual := cgroupV2, []string{"sys/fs/cgroup"}
		if hasMemory(controllers) {
			version, usual = cgroupV1, slices.Compact([]string{"sys/fs/cgroup/memory", "sys/fs/cgroup/" + controllers})
		} else if controllers != "" {
			continue
		}
		if mount, inside, found := version.mountOf(string(mounts), group); found {
			usual, group = []string{mount}, inside
		}
		for _, mount := range usual {
			// Every ancestor's limit holds too, and a container sees its own group as the root.
			for folder := path.Join(mount, group); strings.HasPrefix(folder, mount); folder = path.Dir(folder) {
				room = min(room, version.room(root, folder))
			}
		}
	}
	return room
}

// mountOf finds the last mount in a mountinfo file that shows a group, and the group's path inside it.
func (v cgroupVersion) mountOf(mounts, group string) (mount, inside string, found bool) {
	for line := range strings.Lines(mounts) {
		before, after, ours := strings.Cut(line, " - "+v.fileSystem+" ")
		if !ours {
			continue
		}
		place, options := strings.Fields(before), strings.Fields(after)
		if len(place) < 5 || len(options) == 0 ||
			v.fileSystem == cgroupV1.fileSystem && !hasMemory(options[len(options)-1]) {
			continue
		}
		shown, folder := strings.TrimSuffix(place[3], "/"), strings.Trim(place[4], "/")
		if rest, shows := strings.CutPrefix(group+"/", shown+"/"); shows && len(folder) > 1 {
			mount, inside, found = folder, rest, true
		}
	}
	return mount, inside, found
}

func (v cgroupVersion) room(root fs.FS, folder string) int {
	limit, limited := counts(root, path.Join(folder, v.limit))[""]
	if !limited || limit >= unlimited {
		return unlimited
	}
	used, stat := counts(root, path.Join(folder, v.usage))[""], counts(root, path.Join(folder, "memory.stat"))
	for _, name := range v.reclaimable {
		used -= stat[name]
	}
	return limit - max(used, 0)
}
