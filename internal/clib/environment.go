package clib

import (
	"math"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
)

// In a shared library, Go's copy of the environment is the one that the process started with.
// It misses what the host program changed before it loaded meshcast.
func init() {
	hosts := variables(environ())
	if len(hosts) == 0 {
		return
	}
	for name := range variables(os.Environ()) {
		if _, kept := hosts[name]; !kept {
			_ = os.Unsetenv(name)
			tellRuntime(name, "")
		}
	}
	for name, value := range hosts {
		if known, ok := os.LookupEnv(name); !ok || known != value {
			_ = os.Setenv(name, value)
			tellRuntime(name, value)
		}
	}
}

// variables keeps the first value of each name, as getenv does.
func variables(entries []string) map[string]string {
	all := map[string]string{}
	for _, entry := range entries {
		name, value, _ := strings.Cut(entry, "=")
		if _, seen := all[name]; !seen {
			all[name] = value
		}
	}
	return all
}

// tellRuntime applies a variable that the Go runtime has read already.
// A value that it would not take gives the default.
func tellRuntime(name, value string) {
	switch name {
	case "GOMAXPROCS":
		if n, err := strconv.ParseInt(value, 10, 32); err == nil && n > 0 {
			runtime.GOMAXPROCS(int(n))
		} else {
			runtime.SetDefaultGOMAXPROCS()
		}
	case "GOGC":
		debug.SetGCPercent(gcPercent(value))
	case "GOMEMLIMIT":
		debug.SetMemoryLimit(memoryLimit(value))
	}
}

func gcPercent(text string) int {
	if text == "off" {
		return -1
	}
	if percent, err := strconv.ParseInt(text, 10, 32); err == nil {
		return int(percent)
	}
	return 100
}

func memoryLimit(text string) int64 {
	digits := strings.TrimRight(text, "KMGTiB")
	shift, known := map[string]int{"": 0, "B": 0, "KiB": 10, "MiB": 20, "GiB": 30, "TiB": 40}[text[len(digits):]]
	n, err := strconv.ParseInt(digits, 10, 64)
	if err != nil || !known || n < 0 || n > math.MaxInt64>>shift {
		return math.MaxInt64
	}
	return n << shift
}
