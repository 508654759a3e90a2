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
		w.dots()
		w.copyRows()
		w.transpose()
		w.binary("add", w.add)
		w.binary("subtract", w.subtract)
		w.binary("multiply", w.multiply)
		w.binary("divide", w.divide)
		w.binary("maximum", w.maximum)
		w.binary("minimum", w.minimum)
		w.unary("negative", w.negative)
		w.unary("abs", w.abs)
		w.unary("sqrt", w.sqrt)
		w.unary("exp", w.exp)
		w.unary("log", w.log)
		w.unary("tanh", w.tanh)
		w.unary("sigmoid", w.sigmoid)
		w.unary("erf", w.erf)
		w.unary("relu", w.relu)
		w.unary("gelu", w.gelu)
		w.chain("geluGrad", w.geluSlope)
		w.unary("geluTanh", w.geluTanh)
		w.chain("geluTanhGrad", w.geluTanhSlope)
		w.unary("silu", w.silu)
		w.chain("siluGrad", w.siluSlope)
		w.binary("reluGrad", w.reluGrad)
		w.unary("sin", w.sin)
		w.unary("cos", w.cos)
		w.rows()
		w.fill()
		w.sum()
		w.extreme("max", signBit)
		w.extreme("min", 0)
	}
	avx2.tile("doubleTile", double)
	casts()
	updates()
	build.Generate()
}
