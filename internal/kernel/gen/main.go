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
		for _, s := range []stored{float32s, float16s, bfloat16s} {
			w.dots(s)
			w.transpose(s)
		}
		w.copyRows()
		w.widenRows(float16s)
		w.widenRows(bfloat16s)
		w.binary("add", short, w.add)
		w.binary("subtract", short, w.subtract)
		w.binary("multiply", short, w.multiply)
		w.binary("divide", short, w.divide)
		w.binary("maximum", short, w.maximum)
		w.binary("minimum", short, w.minimum)
		w.unary("negative", short, w.negative)
		w.unary("abs", short, w.abs)
		w.unary("sqrt", short, w.sqrt)
		w.unary("exp", short, w.exp)
		w.unary("log", short, w.log)
		w.unary("tanh", long, w.tanh)
		w.unary("sigmoid", short, w.sigmoid)
		w.unary("erf", long, w.erf)
		w.unary("relu", short, w.relu)
		w.unary("gelu", long, w.gelu)
		w.chain("geluGrad", w.geluSlope)
		w.unary("geluTanh", long, w.geluTanh)
		w.chain("geluTanhGrad", w.geluTanhSlope)
		w.unary("silu", long, w.silu)
		w.chain("siluGrad", w.siluSlope)
		w.binary("reluGrad", short, w.reluGrad)
		w.unary("sin", short, w.sin)
		w.unary("cos", short, w.cos)
		w.binary("tanhGrad", short, w.tanhGrad)
		w.rows()
		w.fill()
		w.sum()
		w.extreme("max", signBit)
		w.extreme("min", 0)
	}
	avx2.tile("doubleTile", double)
	casts()
	blocks()
	updates()
	build.Generate()
}
