package handles

import (
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

func headerConstants(t *testing.T) map[string]int {
	source, err := os.ReadFile("../../include/meshcast.h")
	require.NoError(t, err)
	// The generator numbers the rest.
	byHand, _, _ := strings.Cut(string(source), "/* ========")
	text, found := regexp.MustCompile(`(?s)/\*.*?\*/`).ReplaceAllString(byHand, ""), map[string]int{}
	for _, body := range regexp.MustCompile(`(?s)enum \{.*?\}|#define MC_MAX_[^\n]*`).FindAllString(text, -1) {
		value := -1
		for _, entry := range regexp.MustCompile(`MC_(\w+)[ =]*(\d*)`).FindAllStringSubmatch(body, -1) {
			if value++; entry[2] != "" {
				value, _ = strconv.Atoi(entry[2])
			}
			found[entry[1]] = value
		}
	}
	return found
}

func TestTheHeadersConstantsAreGos(t *testing.T) {
	want := map[string]int{
		"OK": 0, "MAX_DIMS": tensor.MaxDims, "MAX_MESH_DIMS": dist.MaxMeshDims, "RETAIN_GRAPH": 1, "CREATE_GRAPH": 2, "ALLOW_UNUSED": 4,
		"ERROR_NOTHING_SAVED": 100,
	}
	for kind := fault.Type; kind.Error() != "unknown error"; kind++ {
		want["ERROR_"+strings.ToUpper(strings.TrimSuffix(kind.Error(), " error"))] = int(kind)
	}
	for dtype := tensor.Bool; dtype.Valid(); dtype++ {
		want[strings.ToUpper(dtype.String())] = int(dtype)
	}
	for name, kind := range map[string]Kind{
		"NONE": KindNone, "BOOL": KindBool, "INT": KindInt, "UINT": KindUint, "FLOAT": KindFloat, "STRING": KindString,
		"DTYPE": KindDType, "HANDLE": KindHandle, "REPLICATE": KindReplicate, "SHARD": KindShard, "PARTIAL": KindPartial,
		"LIST": KindList, "DICT": KindDict, "SLICE": KindSlice, "ELLIPSIS": KindEllipsis, "DEFAULT": KindDefault, "FOREIGN": KindForeign,
	} {
		want["KIND_"+name] = int(kind)
	}
	require.Equal(t, want, headerConstants(t))
}
