// Command gen writes the kernel package's assembly. From the repository's root:
//
//	go -C internal/kernel/gen run .
package main

import (
	"flag"
	"log"

	"github.com/mmcloughlin/avo/build"
)

func main() {
	for name, value := range map[string]string{"out": "../vector_amd64.s", "stubs": "../vector_amd64.go", "pkg": "kernel"} {
		if err := flag.Set(name, value); err != nil {
			log.Fatal(err)
		}
	}
	for _, w := range []width{avx2, avx512} {
		w.tile()
		w.dots()
		w.copyRows()
		w.transpose()
	}
	build.Generate()
}
