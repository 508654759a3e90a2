package index

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/checkpoint/internal/strictjson"
)

const small = `{"format":"meshcast-checkpoint","version":1,"random":"1:2",
"state":{"type":"dict","items":[{"key":{"type":"int","value":"0"},"type":"tensor","value":"x"}]},
"files":{"f":{"bytes":9,"header_checksum":"00000000"}},"tensors":{"x":{"dtype":"U8","shape":[2,3],"chunks":[
{"file":"f","entry":"a","corner":[0,0],"shape":[2,1],"checksums":"00000000"},
{"file":"f","entry":"b","corner":[0,1],"shape":[2,2],"checksums":"00000000"}]}}}`

// signed gives a text the checksum that fits it, so that a mutation can be accepted.
func signed(t *testing.T, text []byte) []byte {
	document, _ := strictjson.Parse(text)
	members, ok := document.(map[string]any)
	if !ok {
		return text
	}
	members["checksum"] = contentSum(members)
	text, err := json.Marshal(members)
	require.NoError(t, err)
	return text
}

// requireCovered counts the chunks that hold each element of a small tensor.
func requireCovered(t *testing.T, stored Stored) {
	if stored.Shape.Size() > 1000 {
		return
	}
	for element := range stored.Shape.Size() {
		holders := slices.DeleteFunc(slices.Clone(stored.Chunks), func(c Chunk) bool {
			rest := element
			for axis, length := range stored.Shape {
				if at := rest%length - c.Corner[axis]; at < 0 || at >= c.Shape[axis] {
					return true
				}
				rest /= length
			}
			return false
		})
		require.Len(t, holders, 1)
	}
}

func TestTheSmallSeedIsAcceptedOnlyWithItsChecksum(t *testing.T) {
	_, err := Parse([]byte(small))
	require.ErrorContains(t, err, "checksum")
	_, err = Parse(signed(t, []byte(small)))
	require.NoError(t, err)
}

func FuzzParse(f *testing.F) {
	fixture, err := os.ReadFile(filepath.Join("..", "..", "testdata", "version-1", Name))
	require.NoError(f, err)
	f.Add(fixture)
	f.Add([]byte(small))
	for _, edit := range [][2]string{
		{`"f"`, `"../f"`},
		{`"version":1`, `"version":2`},
		{`[0,1]`, `[0,0]`},
		{`[0,1]`, `[0,9223372036854775807]`},
		{`[2,3]`, `[4294967296,4294967296]`},
		{`"items":[`, `"items":[null,`},
		{`"value":"x"`, `"value":"y"`},
		{"\n", "\r\n"},
	} {
		f.Add([]byte(strings.ReplaceAll(small, edit[0], edit[1])))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		_, _ = Parse(text)
		x, err := Parse(signed(t, text))
		if err != nil {
			return
		}
		for _, stored := range x.Tensors {
			requireCovered(t, stored)
			for _, c := range stored.Chunks {
				require.True(t, filepath.IsLocal(c.File) && filepath.Base(c.File) == c.File, c.File)
			}
		}
		x.State.Walk(nil, func(_ Path, n *Node) {
			if n.Type == Tensor {
				require.Contains(t, x.Tensors, n.Value)
			}
		})
		encoded, err := x.Encode()
		require.NoError(t, err)
		_, err = Parse(encoded)
		require.NoError(t, err)
	})
}
