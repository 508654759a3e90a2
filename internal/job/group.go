package job

import (
	"fmt"
	"hash/crc64"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/meshcast/meshcast/internal/mpi"
)

// Group is a set of processes that take steps together.
type Group struct {
	// Processes is in ascending order.
	Processes []int
	id        uint64
	comm      *mpi.Comm
}

var groups sync.Map

// GroupOf returns the group of the listed processes, which may repeat.
func GroupOf(processes []int) *Group {
	processes = slices.Compact(slices.Sorted(slices.Values(processes)))
	key := fmt.Sprint(processes)
	g, _ := groups.LoadOrStore(key, &Group{Processes: processes, id: Hash(key)})
	return g.(*Group)
}

// Everyone returns the group of all processes.
var Everyone = sync.OnceValue(func() *Group {
	all := make([]int, Here.Count)
	for process := range all {
		all[process] = process
	}
	return GroupOf(all)
})

// Involves reports whether this process is in g with some other.
func (g *Group) Involves() bool {
	return len(g.Processes) > 1 && slices.Contains(g.Processes, Here.Index)
}

// Up to this many processes, one round of direct messages is as quick as any tree or ring.
const directLimit = 4

// Native reports whether g should use the library's collectives in place of direct messages.
func (g *Group) Native() bool {
	return collectives == "native" || collectives != "direct" && len(g.Processes) > directLimit
}

var hashTable = sync.OnceValue(func() *crc64.Table { return crc64.MakeTable(crc64.ECMA) })

// Hash gives the same number for the same text in every process.
func Hash(text string) uint64 { return crc64.Checksum([]byte(text), hashTable()) }

// Names spells out a list of processes, in ascending order.
func Names(processes []int) string {
	if len(processes) == 1 {
		return "process " + strconv.Itoa(processes[0])
	}
	var parts []string
	for i := 0; i < len(processes); i++ {
		last := i
		for last+1 < len(processes) && processes[last+1] == processes[last]+1 {
			last++
		}
		parts = append(parts, strconv.Itoa(processes[i]))
		if last-i > 3 {
			parts[len(parts)-1] += " to " + strconv.Itoa(processes[last])
			i = last
		}
	}
	if len(parts) == 1 {
		return "processes " + parts[0]
	}
	return "processes " + strings.Join(parts[:len(parts)-1], ", ") + " and " + parts[len(parts)-1]
}

// Table gives one line to each distinct text, with the processes that it is true of. It leaves out empty texts.
func Table(processes []int, textOf func(process int) string) string {
	var order []string
	holders := map[string][]int{}
	for _, process := range processes {
		text := textOf(process)
		if holders[text] == nil && text != "" {
			order = append(order, text)
		}
		holders[text] = append(holders[text], process)
	}
	var table strings.Builder
	for _, text := range order {
		table.WriteString("\n  " + Names(holders[text]) + ": " + text)
	}
	return table.String()
}
