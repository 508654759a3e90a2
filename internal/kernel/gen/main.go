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
		w.tile("tile", single)
		w.fetchingTile()
		w.wholeTile()
		for _, s := range []stored{float32s, float16s, bfloat16s} {
			w.dots(s)
			w.transpose(s)
		}
		w.copyRows()
		w.widenRows(float16s)
		w.widenRows(bfloat16s)
		w.formulas().elementwise()
		w.formulas().rows()
		w.fill()
		w.sum()
		w.extreme("max", signBit)
		w.extreme("min", 0)
	}
	avx2.tile("doubleTile", double)
	copyEveryOther()
	casts()
	blocks()
	// Memory limits these, so wider vectors would gain nothing.
	avx2.formulas().updates()
	build.Generate()
	if err := writeNEON("../vector_arm64"); err != nil {
		log.Fatal(err)
	}
}
