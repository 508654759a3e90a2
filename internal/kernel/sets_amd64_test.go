package kernel

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/cpu"
)

// The generator lists the extensions that each kernel's instructions need.
var requirements = regexp.MustCompile(`// Requires: (.*)\nTEXT ·(\w+)\(`)

func TestNoSetIsOfferedWithoutAnExtensionThatItsKernelsUse(t *testing.T) {
	actual := cpu.X86
	defer func() { cpu.X86 = actual }()
	x86 := &cpu.X86
	flags := map[string]*bool{
		"AVX": &x86.HasAVX, "AVX2": &x86.HasAVX2, "FMA3": &x86.HasFMA, "F16C": &x86.HasF16C,
		"AVX512F": &x86.HasAVX512F, "AVX512DQ": &x86.HasAVX512DQ, "AVX512BW": &x86.HasAVX512BW, "AVX512VL": &x86.HasAVX512VL,
		"AVX512VNNI": &x86.HasAVX512VNNI,
	}
	onEveryAMD64 := []string{"CMOV", "MMX+", "SSE", "SSE2"}
	offeredWithout := func(missing string) (names []string) {
		for name, flag := range flags {
			*flag = name != missing
		}
		for _, set := range vectorSets() {
			names = append(names, set.Name)
		}
		return names
	}
	require.Equal(t, []string{"avx2", "avx512", "avx512_vnni"}, offeredWithout(""))

	assembly, err := os.ReadFile("vector_amd64.s")
	require.NoError(t, err)
	kernels := requirements.FindAllStringSubmatch(string(assembly), -1)
	require.Len(t, kernels, strings.Count(string(assembly), "\nTEXT "))
	for _, kernel := range kernels {
		// The wider set borrows kernels from the narrower.
		users := []string{"avx2", "avx512", "avx512_vnni"}
		if strings.HasSuffix(kernel[2], "AVX512") {
			users = users[1:]
		} else if strings.HasSuffix(kernel[2], "VNNI") {
			users = users[2:]
		}
		for extension := range strings.SplitSeq(kernel[1], ", ") {
			if slices.Contains(onEveryAMD64, extension) {
				continue
			}
			require.Contains(t, flags, extension, kernel[2])
			for _, set := range users {
				require.NotContains(t, offeredWithout(extension), set, "%s needs %s", kernel[2], extension)
			}
		}
	}
}

func TestVNNIIsUsedWhereItIsOffered(t *testing.T) {
	for _, set := range vectorSets() {
		require.Equal(t, set.Name == "avx512_vnni", set.Int8.panel == widestPanel && set.Int4.panel == widestPanel, set.Name)
		require.True(t, set.Int8.agreesWith(avx2Set().Int8) && set.Int4.agreesWith(avx2Set().Int4))
	}
}
