package kernel

import "golang.org/x/sys/cpu"

// vectorSets lists the sets that this processor can run, slowest first.
func vectorSets() []Float32Set {
	switch x86 := &cpu.X86; {
	case !x86.HasAVX2 || !x86.HasFMA:
		return nil
	case !x86.HasAVX512F || !x86.HasAVX512DQ || !x86.HasAVX512BW || !x86.HasAVX512VL:
		return []Float32Set{avx2Set()}
	default:
		return []Float32Set{avx2Set(), avx512Set()}
	}
}

func avx2Set() Float32Set {
	set := portableSet()
	set.Name = "avx2"
	set.Matrices = &MatrixSet[float32]{
		lanes: 8, panel: 16, tile: tileAVX2, dots: dotsAVX2, copyRows: copyRowsAVX2, transpose: transposeAVX2,
		scratch: new(scratchPool[float32]),
	}
	return set
}

func avx512Set() Float32Set {
	set := portableSet()
	set.Name = "avx512"
	set.Matrices = &MatrixSet[float32]{
		lanes: 16, panel: 64, tile: tileAVX512, dots: dotsAVX512, copyRows: copyRowsAVX512, transpose: transposeAVX512,
		scratch: new(scratchPool[float32]),
	}
	return set
}
