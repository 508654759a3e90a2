// Causes prints what errors.Is says of three failures.
package main

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"syscall"

	mc "github.com/meshcast/meshcast"
)

func main() {
	mc.Main(func() {
		state := mc.State{"step": 1}
		// Only process 0 makes the folder.
		refused := errors.Is(mc.SaveState(state, strings.Repeat("long", 100)), syscall.ENAMETOOLONG)
		absent := errors.Is(mc.LoadState(state, "run"), fs.ErrNotExist)
		if err := mc.SaveState(state, "run0"); err != nil {
			panic(err)
		}
		absentInOne := errors.Is(mc.LoadState(state, fmt.Sprint("run", mc.ProcessIndex())), fs.ErrNotExist)
		fmt.Println(refused, absent, absentInOne)
	})
}
