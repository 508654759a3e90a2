package pool

import (
	"testing"
	"testing/fstest"
)

func TestCgroupRoom(t *testing.T) {
	for name, c := range map[string]struct {
		files map[string]string
		want  int
	}{
		"no cgroups": {nil, unlimited},
		"no limit":   {map[string]string{"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"}, unlimited},
		"an ancestor's limit, less cached files": {map[string]string{
			"proc/self/cgroup":                 "0::/a/b\n",
			"sys/fs/cgroup/a/b/memory.max":     "5000\n",
			"sys/fs/cgroup/a/b/memory.current": "100\n",
			"sys/fs/cgroup/a/memory.max":       "1000\n",
			"sys/fs/cgroup/a/memory.current":   "900\n",
			"sys/fs/cgroup/a/memory.stat":      "anon 600\nactive_file 100\ninactive_file 200\n",
		}, 400},
		"version 1 in a container": {map[string]string{
			"proc/self/cgroup":                           "5:cpu:/\n4:memory:/docker/abc\n0::/\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
			"sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
			"sys/fs/cgroup/memory/memory.stat":           "inactive_file 1\ntotal_inactive_file 50\n",
		}, 350},
		"reclaimable slab is free": {map[string]string{
			"proc/self/cgroup":             "0::/\n",
			"sys/fs/cgroup/memory.max":     "1000\n",
			"sys/fs/cgroup/memory.current": "900\n",
			"sys/fs/cgroup/memory.stat":    "anon 100\nslab 800\nslab_reclaimable 700\nslab_unreclaimable 100\n",
		}, 800},
		"version 1, mounted with another controller": {map[string]string{
			"proc/self/cgroup": "4:cpu,memory:/job\n",
			"sys/fs/cgroup/cpu,memory/job/memory.limit_in_bytes": "1000\n",
			"sys/fs/cgroup/cpu,memory/job/memory.usage_in_bytes": "700\n",
		}, 300},
		"version 1, mounted elsewhere and from a subgroup": {map[string]string{
			"proc/self/cgroup": "4:memory,cpu:/pod/job\n3:pids:/pod/job\n",
			"proc/self/mountinfo": "30 1 0:1 /pod /groups/both rw shared:2 - cgroup cgroup rw,cpu,memory\n" +
				"31 1 0:2 /po /groups/other rw - cgroup cgroup rw,cpu,memory\n" +
				"32 1 0:3 / /groups/pids rw - cgroup cgroup rw,pids\n",
			"groups/both/job/memory.limit_in_bytes": "1000\n",
			"groups/both/job/memory.usage_in_bytes": "400\n",
		}, 600},
		"version 2 beside version 1": {map[string]string{
			"proc/self/cgroup":                       "1:cpu:/\n0::/a\n",
			"proc/self/mountinfo":                    "30 1 0:1 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n",
			"sys/fs/cgroup/unified/a/memory.max":     "1000\n",
			"sys/fs/cgroup/unified/a/memory.current": "100\n",
		}, 900},
	} {
		root := fstest.MapFS{}
		for path, text := range c.files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := cgroupRoom(root); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}
