// Command ending ends its process 1 in the way that its argument names.
package main

import (
	"fmt"
	"os"
	"time"

	mc "github.com/meshcast/meshcast"
)

func main() {
	if os.Args[1] == "bare" {
		mc.NewMesh([]int{2})
		mc.Exit(0)
	}
	mc.Main(func() {
		if mc.ProcessIndex() == 1 {
			switch os.Args[1] {
			case "panic":
				panic("process 1 gives up")
			case "exit":
				mc.Exit(3)
			}
			time.Sleep(300 * time.Millisecond)
		}
		fmt.Println(mc.ProcessIndex(), "is done")
	})
}
